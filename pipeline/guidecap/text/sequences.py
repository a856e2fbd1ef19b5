"""Hashes and repeats of token id sequences, for the decoding constraints.

vocabulary.json stores these hashes, so the hash functions are part of the captioner format.
"""

from collections.abc import Iterator
from functools import reduce

import numpy as np

HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# An n-gram of this length is a repeat at any distance. A shorter one is, if at most one token separates it
# from its previous occurrence.
REPEAT_NGRAM_LENGTH = 4


def extend_hashes(hashes: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
    """Return the hashes of the sequences with one token appended to each."""
    return (hashes + np.uint64(1)) * HASH_MULTIPLIER + token_ids.astype(np.uint64)


def hash_sequences(sequences: np.ndarray) -> np.ndarray:
    """Return one hash for each row of `sequences`, which has shape (row_count, length)."""
    return reduce(extend_hashes, sequences.T, np.zeros(len(sequences), np.uint64))


def hash_endings(previous_ids: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
    """Return the unigram hash and the bigram hash of each token, with shape (2, token_count)."""
    unigram_hashes = token_ids.astype(np.uint64)
    bigram_hashes = extend_hashes(previous_ids.astype(np.uint64), token_ids)
    return np.stack([unigram_hashes, bigram_hashes])


def find_repeats(history: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the tokens of `history`, of shape (row_count, length), that would complete a repeat if appended.

    Return the row and the position of each such token, and the hash of the repeat.
    """
    row_count, length = history.shape
    distances = length - np.arange(length)
    ngram_lengths = np.clip(distances - 1, 1, REPEAT_NGRAM_LENGTH)
    is_repeat = np.tile(np.arange(length) >= ngram_lengths - 1, (row_count, 1))
    for offset in range(1, min(REPEAT_NGRAM_LENGTH, length)):
        is_outside_ngram = ngram_lengths[offset:] <= offset
        is_repeat[:, offset:] &= is_outside_ngram | (history[:, :-offset] == history[:, -offset, None])
    rows, positions = is_repeat.nonzero()

    clipped_distances = np.minimum(distances[positions], REPEAT_NGRAM_LENGTH + 1).astype(np.uint64)
    hashes = clipped_distances * HASH_MULTIPLIER + history[rows, positions].astype(np.uint64)
    # The hash also covers the rest of the n-gram, or for a unigram the separating token ("side by side").
    hashed_lengths = np.minimum(distances[positions], np.maximum(ngram_lengths[positions], 2))
    for offset in range(1, min(REPEAT_NGRAM_LENGTH, length + 1)):
        extended_hashes = hashes * HASH_MULTIPLIER + history[rows, -offset].astype(np.uint64)
        hashes = np.where(offset < hashed_lengths, extended_hashes, hashes)
    return rows, positions, hashes


def iterate_prefixes(token_ids: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
    """For each length from 2, yield the concatenated captions' prefixes of that length, one in each row."""
    starts = lengths.cumsum() - lengths
    for length in range(2, lengths.max() + 1):
        yield token_ids[starts[lengths >= length, None] + np.arange(length)]
