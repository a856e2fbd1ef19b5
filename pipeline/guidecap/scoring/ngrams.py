"""The n-gram counts that BLEU and CIDEr-D share."""

from collections import Counter
from collections.abc import Sequence

type Tokens = Sequence[str]
type Ngram = tuple[str, ...]

MAX_ORDER = 4


def count_ngrams(tokens: Tokens) -> Counter[Ngram]:
    """Count the n-grams of `tokens`, of orders 1 to `MAX_ORDER`."""
    second_tokens = tokens[1:]
    third_tokens = tokens[2:]
    fourth_tokens = tokens[3:]
    return Counter(
        [
            *zip(tokens, strict=False),
            *zip(tokens, second_tokens, strict=False),
            *zip(tokens, second_tokens, third_tokens, strict=False),
            *zip(tokens, second_tokens, third_tokens, fourth_tokens, strict=False),
        ]
    )
