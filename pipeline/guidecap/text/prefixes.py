"""The forced first tokens of a caption: a user's prefix, or the words that start every training caption."""

import itertools
from collections.abc import Callable, Sequence

from tokenizers.pre_tokenizers import ByteLevel

from guidecap.base.errors import Parameter, UserError
from guidecap.text.function_words import FUNCTION_WORDS
from guidecap.text.tokens import tokenize_terms, tokenize_words

type Detokenizer = Callable[[Sequence[int]], str]

MIN_TRIGGER_CAPTION_COUNT = 5  # fewer captions may share their first word by chance


def continues_word(text: str, continuation: str) -> bool:
    """Return whether `continuation` extends the last word of `text`, or its last partial character."""
    if text.endswith("\N{REPLACEMENT CHARACTER}"):
        return True
    boundary = text[-1:] + continuation[:1]
    return len(boundary) == 2 and boundary.isalnum() and len(tokenize_terms(boundary)) == 1


def find_trigger_ids(sequences: list[list[int]], decode_tokens: Detokenizer) -> list[int]:
    """Return the token ids of the whole words that start all `sequences`."""
    if len(sequences) < MIN_TRIGGER_CAPTION_COUNT:
        return []
    common_columns = itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*sequences, strict=False))
    common_ids = [ids[0] for ids in common_columns]
    for length in range(len(common_ids), 0, -1):
        text = decode_tokens(common_ids[:length])
        extended_texts = map(decode_tokens, {tuple(sequence[: length + 1]) for sequence in sequences})
        if text and not any(continues_word(text, extended[len(text) :]) for extended in extended_texts):
            return common_ids[:length]
    return []


def should_precede_prefix(trigger: str, prefix: str) -> bool:
    """Return False if `prefix` has the trigger already, or replaces an opening such as "A photo of"."""
    first_words = tokenize_words(trigger)[:1]
    is_function_word = any(set(first_words) & set(words.split()) for words in FUNCTION_WORDS.values())
    return not is_function_word and tokenize_words(prefix)[:1] != first_words


def encode_prefix(
    prefix: str, tokens: list[str], separator: str, byte_level: bool, has_leading_space: bool = True
) -> list[int]:
    """Return the ids of the longest `tokens` that spell `prefix`, from left to right."""
    id_by_token = {token: token_id for token_id, token in enumerate(tokens) if token_id}
    if separator:
        id_by_token = {f" {word}": token_id for word, token_id in id_by_token.items()}
    words = tokenize_words(prefix) if separator else prefix.split()
    token_ids: list[int] = []
    for word in words:
        remainder = f" {word}" if token_ids or has_leading_space else word
        if byte_level:
            ((remainder, _),) = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(remainder)
        while remainder:
            starts = (remainder[:length] for length in range(len(remainder), 0, -1))
            token = next((start for start in starts if start in id_by_token), None)
            if token is None:
                raise UserError(
                    t'{Parameter("prefix")} has "{word}", which the decoder\'s vocabulary cannot spell',
                    hint="Use words of the training captions.",
                )
            token_ids.append(id_by_token[token])
            remainder = remainder[len(token) :]
    return token_ids
