"""Decoding constraints that are fitted to the repeats and endings of the training captions.

A small decoder repeats words ("a white and white dog"), loops, and ends mid-phrase once a caption is long
enough. The constraints are language-independent: they ban only what is rare or absent in the training
captions, and never the next token of a training caption.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from guidecap.text.sequences import (
    REPEAT_NGRAM_LENGTH,
    extend_hashes,
    find_repeats,
    hash_endings,
    hash_sequences,
    iterate_prefixes,
)
from guidecap.text.tokens import tokenize_words

END = 0  # the id of the end-of-sequence token; as a decoder input, it starts a sequence
CAPTIONS_PER_TYPO = 10_000  # a pattern that occurs at most once per this many captions counts as a typo
# A unigram or bigram is an incomplete ending if it occurs at least MIN_NGRAM_COUNT times, and less than
# MIN_ENDING_RATE of those occurrences end a caption.
MIN_NGRAM_COUNT = 10
MIN_ENDING_RATE = 0.01
ANY_NUMBER = -1  # a placeholder id for every token that ends in a digit

# The key in vocabulary.json of each field of `DecodingConstraints`.
STORED_CONSTRAINT_KEYS = {
    "case_folded_ids": "folded",
    "allowed_repeat_hashes": "repeats",
    "incomplete_ending_hashes": "unfinished",
    "terminator_ids": "closers",
    "min_repeat_distance": "nearest",
    "inner_punctuation_hashes": "inner_punctuation",
    "exempt_prefix_hashes": "exempt_prefixes",
}


@dataclass(frozen=True)
class DecodingConstraints:
    case_folded_ids: list[int]  # for each token, the id of its most frequent case variant
    allowed_repeat_hashes: list[int]  # the repeats that the training captions contain
    incomplete_ending_hashes: list[int]  # the unigrams and bigrams that do not end training captions
    terminator_ids: list[int]  # END, and the punctuation that ends training captions
    min_repeat_distance: int = 1  # repeats at a smaller distance are allowed
    inner_punctuation_hashes: list[int] = field(default_factory=list)  # (token, terminator) inside a caption
    exempt_prefix_hashes: list[int] = field(default_factory=list)  # training prefixes that violate a rule

    @classmethod
    def fit_captions(cls, token_ids: np.ndarray, lengths: np.ndarray, tokens: list[str]) -> Self:
        """Fit to `token_ids`, the concatenated END-terminated captions. `tokens` is sorted by frequency."""
        id_by_lowercase: dict[str, int] = {}
        case_folded_ids = [
            id_by_lowercase.setdefault(token.lower(), index) for index, token in enumerate(tokens)
        ]
        token_ids = np.array(case_folded_ids)[token_ids]
        is_punctuation = np.array([not tokenize_words(token) for token in tokens])[token_ids]
        final_positions = lengths.cumsum() - 2  # before each END
        final_punctuation_ids = token_ids[final_positions][is_punctuation[final_positions]]
        terminator_ids = np.array([END, *np.unique(final_punctuation_ids)])
        is_final = _mark_final_tokens(token_ids, is_punctuation, terminator_ids)
        is_inner_terminator = np.isin(token_ids, terminator_ids[1:]) & ~is_final
        max_typo_count = len(lengths) // CAPTIONS_PER_TYPO
        constraints = cls(
            case_folded_ids,
            _hash_frequent_repeats(token_ids, lengths),
            _hash_incomplete_endings(token_ids, is_final),
            terminator_ids.tolist(),
            inner_punctuation_hashes=_hash_inner_punctuation(
                token_ids, is_inner_terminator, tokens, max_typo_count
            ),
        )
        return constraints._exempt_training_prefixes(token_ids, lengths)

    @classmethod
    def fit_loops_only(cls, token_ids: np.ndarray, lengths: np.ndarray, vocabulary_size: int) -> Self:
        """Ban only loops: a pretrained decoder may generate "2000" although no training caption has it."""
        constraints = cls(
            case_folded_ids=list(range(vocabulary_size)),
            allowed_repeat_hashes=_hash_frequent_repeats(token_ids, lengths),
            incomplete_ending_hashes=[],
            terminator_ids=[END],
            min_repeat_distance=REPEAT_NGRAM_LENGTH + 1,
        )
        return constraints._exempt_training_prefixes(token_ids, lengths)

    def _exempt_training_prefixes(self, token_ids: np.ndarray, lengths: np.ndarray) -> Self:
        """Make every training caption reachable.

        An exemption covers one exact prefix, so a typo in one caption does not disable a rule for the others.
        """
        prefix_hashes: set[int] = set()
        for prefixes in iterate_prefixes(token_ids, lengths):
            rows, banned_ids = self.find_banned_tokens(prefixes[:, :-1])
            banned_prefixes = prefixes[rows[banned_ids == prefixes[rows, -1]]]
            prefix_hashes.update(hash_sequences(banned_prefixes).tolist())
        return replace(self, exempt_prefix_hashes=sorted(prefix_hashes))

    def find_banned_tokens(self, history: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return rows of `history`, of shape (row_count, length), and the token ids banned after them."""
        history = self._case_folding_table[history]
        repeat_rows, repeat_ids = self._find_banned_repeats(history)
        ending_rows, ending_ids = self._find_banned_endings(history)
        rows = np.concatenate([repeat_rows, ending_rows])
        banned_ids = np.concatenate([repeat_ids, ending_ids])
        if not self.exempt_prefix_hashes:
            return rows, banned_ids
        prefix_hashes = extend_hashes(hash_sequences(history)[rows], banned_ids)
        is_exempt = np.isin(prefix_hashes, self._hash_arrays["exempt_prefix_hashes"])
        return rows[~is_exempt], banned_ids[~is_exempt]

    def _find_banned_repeats(self, history: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, positions, repeat_hashes = find_repeats(history)
        is_allowed = np.isin(repeat_hashes, self._hash_arrays["allowed_repeat_hashes"])
        is_banned = ~is_allowed & (history.shape[1] - positions >= self.min_repeat_distance)
        return rows[is_banned], history[rows, positions][is_banned]

    def _find_banned_endings(self, history: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Ban terminators after an incomplete ending, except inner punctuation such as the period of "2.5".

        The ending is still incomplete after that period, so a caption cannot end with "2.".
        """
        row_count, length = history.shape
        all_rows = np.arange(row_count)
        trailing_terminator_counts = np.isin(history[:, ::-1], self.terminator_ids).argmin(1)
        is_incomplete = np.zeros(row_count, bool)
        for positions in np.full(row_count, length - 1), length - 1 - trailing_terminator_counts:
            previous_ids = np.where(positions > 0, history[all_rows, positions - 1], END)
            ending_hashes = hash_endings(previous_ids, history[all_rows, positions])
            is_incomplete |= np.isin(ending_hashes, self._hash_arrays["incomplete_ending_hashes"]).any(0)
        rows = all_rows[is_incomplete].repeat(len(self.terminator_ids))
        banned_ids = np.tile(self.terminator_ids, is_incomplete.sum())
        pair_hashes = hash_sequences(np.column_stack([history[rows, -1], banned_ids]))
        is_inner = np.isin(pair_hashes, self._hash_arrays["inner_punctuation_hashes"])
        return rows[~is_inner], banned_ids[~is_inner]

    @cached_property
    def _case_folding_table(self) -> np.ndarray:
        return np.array(self.case_folded_ids)

    @cached_property
    def _hash_arrays(self) -> dict[str, np.ndarray]:
        field_names = (name for name in STORED_CONSTRAINT_KEYS if name.endswith("_hashes"))
        return {name: np.array(getattr(self, name), np.uint64) for name in field_names}


def _mark_final_tokens(
    token_ids: np.ndarray, is_punctuation: np.ndarray, terminator_ids: np.ndarray
) -> np.ndarray:
    """Mark the last word of each caption, and each punctuation token that a terminator follows."""
    word_positions = np.flatnonzero(~is_punctuation)  # END counts as a word
    last_word_positions = word_positions[:-1][token_ids[word_positions[1:]] == END]
    is_last_word = np.isin(np.arange(len(token_ids)), last_word_positions)
    precedes_terminator = np.isin(np.roll(token_ids, -1), terminator_ids)
    return is_last_word | (is_punctuation & precedes_terminator)


def _hash_incomplete_endings(token_ids: np.ndarray, is_final: np.ndarray) -> list[int]:
    ending_hashes = hash_endings(np.roll(token_ids, 1), token_ids)
    unique_hashes, inverse_indices, counts = np.unique(ending_hashes, return_inverse=True, return_counts=True)
    final_counts = np.bincount(inverse_indices.ravel(), np.tile(is_final, 2))
    is_incomplete = (counts >= MIN_NGRAM_COUNT) & (final_counts < MIN_ENDING_RATE * counts)
    return unique_hashes[is_incomplete].tolist()


def _hash_inner_punctuation(
    token_ids: np.ndarray, is_inner_terminator: np.ndarray, tokens: list[str], max_typo_count: int
) -> list[int]:
    """Hash the (token, terminator) pairs that occur inside a caption more than `max_typo_count` times.

    Tokens that end in a digit count as one token, so that "2.5" also allows "7.5".
    """
    number_ids = [token_id for token_id, token in enumerate(tokens) if token[-1:].isdigit()]
    previous_ids = np.roll(token_ids, 1)[is_inner_terminator]
    previous_ids[np.isin(previous_ids, number_ids)] = ANY_NUMBER
    pair_counts = Counter(zip(previous_ids.tolist(), token_ids[is_inner_terminator].tolist(), strict=True))
    pairs = [
        (token_id, terminator_id)
        for (previous_id, terminator_id), count in pair_counts.items()
        if count > max_typo_count
        for token_id in (number_ids if previous_id == ANY_NUMBER else [previous_id])
    ]
    return sorted(hash_sequences(np.array(pairs, np.int64).reshape(-1, 2)).tolist())


def _hash_frequent_repeats(token_ids: np.ndarray, lengths: np.ndarray) -> list[int]:
    """Hash the repeats that occur in the captions too often to be typos."""
    hashes_by_length = []
    for prefixes in iterate_prefixes(token_ids, lengths):
        rows, positions, repeat_hashes = find_repeats(prefixes[:, :-1])
        hashes_by_length.append(repeat_hashes[prefixes[rows, positions] == prefixes[rows, -1]])
    unique_hashes, counts = np.unique(np.concatenate(hashes_by_length), return_counts=True)
    return unique_hashes[counts > len(lengths) // CAPTIONS_PER_TYPO].tolist()
