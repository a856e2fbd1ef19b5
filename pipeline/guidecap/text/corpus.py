"""The decoder's vocabulary, and captions encoded as token ids."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from tokenizers.decoders import ByteLevel

from guidecap.base.errors import Parameter, UserError
from guidecap.base.files import read_json, write_json
from guidecap.text.constraints import END as END
from guidecap.text.constraints import STORED_CONSTRAINT_KEYS, DecodingConstraints
from guidecap.text.prefixes import encode_prefix, find_trigger_ids

OUTLIER_LENGTH_FACTOR = 2.5  # relative to the 95th percentile of the caption lengths
# Shorter outliers are trained on. A much longer one can make an RNN's gradients explode.
MIN_OUTLIER_TOKEN_COUNT = 60
# The fields of `Vocabulary` whose key in vocabulary.json differs.
STORED_VOCABULARY_KEYS = {"tokens": "words", "max_length": "longest", "constraints": "phrasing"}


@dataclass(frozen=True)
class Vocabulary:
    """The tokens, and the statistics of the training captions that decoding uses."""

    tokens: list[str]  # tokens[END] is a placeholder for the end token
    length_mean: float  # including the end token, and excluding outliers
    length_deviation: float
    separator: str = " "  # between tokens; subwords include their spaces
    max_length: int = 24  # in tokens, excluding the end token
    constraints: DecodingConstraints | None = None
    byte_level: bool = False  # whether each character of a token represents one UTF-8 byte
    trigger_ids: list[int] = field(default_factory=list)  # the words that start every training caption
    context_columns: list[str] = field(default_factory=list)  # the dataset's columns that the prompt includes
    starts_with_space: bool = True  # whether the tokens of a caption spell a space before its first word

    @classmethod
    def fit_captions(
        cls, captions: list[list[str]], image_indices: Iterable[int], separator: str
    ) -> tuple[Self, EncodedCaptions]:
        """Return the vocabulary of the tokens in `captions`, and the captions encoded in it."""
        captions, outlier_length = _drop_long_outliers(captions)
        tokens = ["<end>", *sort_by_frequency(Counter(itertools.chain.from_iterable(captions)))]
        encoded_captions = encode_captions(captions, image_indices, tokens)
        mean, deviation, max_length = _measure_lengths(encoded_captions, outlier_length)
        constraints = DecodingConstraints.fit_captions(
            encoded_captions.token_ids, encoded_captions.lengths, tokens
        )
        vocabulary = cls(tokens, mean, deviation, separator, max_length, constraints)
        return vocabulary._fit_trigger(encoded_captions), encoded_captions

    @classmethod
    def fit_byte_level(
        cls, captions: list[list[str]], image_indices: Iterable[int], tokens: list[str]
    ) -> tuple[Self, EncodedCaptions]:
        """Fit like `fit_captions`, with the fixed byte-level `tokens` of a pretrained language model.

        That model generates valid phrases that `captions` lack, so only loops are banned. The length
        statistics have lower bounds: with a few captions of equal length, decoding would truncate or pad.
        """
        captions, outlier_length = _drop_long_outliers(captions)
        tokens = ["<end>", *tokens]
        encoded_captions = encode_captions(captions, image_indices, tokens)
        mean, deviation, max_length = _measure_lengths(encoded_captions, outlier_length)
        deviation = max(deviation, mean / 4)
        max_length = max(max_length, round(2 * (mean - 1)))
        constraints = DecodingConstraints.fit_loops_only(
            encoded_captions.token_ids, encoded_captions.lengths, len(tokens)
        )
        vocabulary = cls(tokens, mean, deviation, "", max_length, constraints, byte_level=True)
        return vocabulary._fit_trigger(encoded_captions), encoded_captions

    def _fit_trigger(self, captions: EncodedCaptions) -> Self:
        sequences = [ids[:-1].tolist() for ids in np.split(captions.token_ids, captions.starts[1:])]
        return replace(self, trigger_ids=find_trigger_ids(sequences, self.decode_tokens))

    def encode_prefix(self, prefix: str, starts_caption: bool) -> list[int]:
        """Return token ids that spell `prefix`, which either starts a caption or follows a word."""
        has_leading_space = self.starts_with_space or not starts_caption
        return encode_prefix(prefix, self.tokens, self.separator, self.byte_level, has_leading_space)

    def decode_tokens(self, token_ids: Iterable[int]) -> str:
        """Return the text of `token_ids`, with whitespace normalized."""
        return " ".join(self.join_tokens(token_ids).split())

    def join_tokens(self, token_ids: Iterable[int]) -> str:
        tokens = [self.tokens[token_id] for token_id in token_ids]
        return ByteLevel().decode(tokens) if self.byte_level else self.separator.join(tokens)

    def save(self, directory: Path) -> None:
        fields = asdict(self)
        if not self.context_columns:
            del fields["context_columns"]
        if self.starts_with_space:
            del fields["starts_with_space"]
        if self.constraints:
            fields["constraints"] = _convert_to_stored_keys(fields["constraints"], STORED_CONSTRAINT_KEYS)
        write_json(directory / "vocabulary.json", _convert_to_stored_keys(fields, STORED_VOCABULARY_KEYS))

    @classmethod
    def load(cls, directory: Path) -> Self:
        fields = _convert_to_field_names(read_json(directory / "vocabulary.json"), STORED_VOCABULARY_KEYS)
        constraints = None
        if record := fields.pop("constraints", None):
            constraints = DecodingConstraints(**_convert_to_field_names(record, STORED_CONSTRAINT_KEYS))
        return cls(**fields, constraints=constraints)


@dataclass(frozen=True)
class EncodedCaptions:
    token_ids: np.ndarray  # all captions concatenated, each terminated by END
    lengths: np.ndarray  # (caption_count,), including END
    image_indices: np.ndarray  # (caption_count,) row indices of the features

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        """The offset of each caption in `token_ids`."""
        return self.lengths.cumsum() - self.lengths

    @classmethod
    def pack_sequences(cls, sequences: Sequence[Sequence[int]], image_indices: Iterable[int]) -> Self:
        """Concatenate `sequences` of token ids, and append END to each."""
        token_ids = itertools.chain.from_iterable((*sequence, END) for sequence in sequences)
        lengths = (len(sequence) + 1 for sequence in sequences)
        return cls(
            np.fromiter(token_ids, np.int64),
            np.fromiter(lengths, np.int64),
            np.fromiter(image_indices, np.int64),
        )

    def save(self, file: Path) -> None:
        np.savez(file, words=self.token_ids, lengths=self.lengths, images=self.image_indices)

    @classmethod
    def load(cls, file: Path) -> Self:
        with np.load(file) as arrays:
            return cls(arrays["words"], arrays["lengths"], arrays["images"])


def sort_by_frequency(token_counts: Counter[str]) -> list[str]:
    """Sort by descending count. Ties are sorted lexicographically, so the caption order has no effect."""
    return sorted(token_counts, key=lambda token: (-token_counts[token], token))


def encode_captions(
    captions: Iterable[list[str]], image_indices: Iterable[int], tokens: list[str]
) -> EncodedCaptions:
    """Drop out-of-vocabulary tokens, so that no unknown token is generated, and then drop empty captions."""
    id_by_token = {token: token_id for token_id, token in enumerate(tokens)}
    sequences = [[id_by_token[token] for token in caption if token in id_by_token] for caption in captions]
    if not any(sequences):
        raise UserError(
            "No validation caption has a word of the vocabulary", hint=t"Lower {Parameter('text.min_count')}."
        )
    nonempty_sequences = list(filter(None, sequences))
    return EncodedCaptions.pack_sequences(nonempty_sequences, itertools.compress(image_indices, sequences))


def _drop_long_outliers(captions: list[list[str]]) -> tuple[list[list[str]], float]:
    """Empty the captions that are too long to train on. Also return the length threshold for outliers."""
    lengths = [len(caption) + 1 for caption in captions if caption]
    outlier_length = OUTLIER_LENGTH_FACTOR * np.quantile(lengths, 0.95, method="lower")
    length_limit = max(outlier_length, MIN_OUTLIER_TOKEN_COUNT)
    return [caption if len(caption) < length_limit else [] for caption in captions], outlier_length


def _measure_lengths(captions: EncodedCaptions, outlier_length: float) -> tuple[float, float, int]:
    """Return the mean and deviation of the lengths without outliers, and the maximum without END."""
    lengths = captions.lengths[captions.lengths <= outlier_length]
    return round(np.mean(lengths), 6), round(np.std(lengths), 6), int(captions.lengths.max()) - 1


def _convert_to_stored_keys(fields: Mapping[str, Any], stored_keys: Mapping[str, str]) -> dict[str, Any]:
    return {stored_keys.get(name, name): value for name, value in fields.items()}


def _convert_to_field_names(record: Mapping[str, Any], stored_keys: Mapping[str, str]) -> dict[str, Any]:
    field_names = {key: name for name, key in stored_keys.items()}
    return {field_names.get(key, key): value for key, value in record.items()}
