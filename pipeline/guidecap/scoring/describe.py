"""Descriptive statistics of captions, in the scorer's tokens: length, diversity and novelty."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from guidecap.scoring.statistics import ScoredImage
from guidecap.scoring.tokens import TOKENIZERS, select_tokenizer_name


def normalize_captions(texts: Iterable[str], images: Sequence[ScoredImage]) -> set[str]:
    """Return the distinct `texts` as space-separated tokens, using the tokenizer that scored `images`."""
    tokenize = _select_tokenizer(images)
    return {" ".join(tokenize(text)) for text in texts}


def describe_captions(images: Sequence[ScoredImage], train_captions: set[str]) -> dict[str, float]:
    """Return the statistics, with fractions in [0, 1]. `train_captions` comes from `normalize_captions`."""
    tokenize = _select_tokenizer(images)
    tokenized_captions = [tokenize(image.caption) for image in images]
    lengths = [len(tokens) for tokens in tokenized_captions]
    texts = [" ".join(tokens) for tokens in tokenized_captions]
    return {
        "length_mean": round(float(np.mean(lengths)), 2),
        "length_sd": round(float(np.std(lengths)), 2),
        "distinct": round(len(set(texts)) / len(texts), 4),
        "novel": round(sum(text not in train_captions for text in texts) / len(texts), 4),
        "vocabulary": len(set().union(*tokenized_captions)),
    }


def compute_length_distribution(images: Sequence[ScoredImage]) -> list[tuple[int, float, float]]:
    """Return (length, fraction of captions, fraction of references) for each length, in ascending order."""
    tokenize = _select_tokenizer(images)
    caption_counts = Counter(len(tokenize(image.caption)) for image in images)
    reference_counts = Counter(len(tokenize(text)) for image in images for text in image.references)
    observed_lengths = caption_counts | reference_counts
    return [
        (
            length,
            round(caption_counts[length] / caption_counts.total(), 4),
            round(reference_counts[length] / reference_counts.total(), 4),
        )
        for length in range(min(observed_lengths), max(observed_lengths) + 1)
    ]


def _select_tokenizer(images: Sequence[ScoredImage]) -> Callable[[str], list[str]]:
    return TOKENIZERS[select_tokenizer_name(image.references for image in images)]
