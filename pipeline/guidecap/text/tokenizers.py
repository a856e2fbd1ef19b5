"""One class per family of tokenizers: those fitted on the training captions, and a checkpoint's."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Protocol

from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from guidecap.base.errors import Parameter, UserError
from guidecap.pretrained.hub import Checkpoint
from guidecap.pretrained.model_spec import ModelSpec
from guidecap.pretrained.tokenizer import ChatTokenizer
from guidecap.text.corpus import EncodedCaptions, Vocabulary
from guidecap.text.params import TextParams
from guidecap.text.tokens import tokenize_words

type TokenizeFunction = Callable[[list[str]], list[list[str]]]


class CaptionTokenizer(Protocol):
    description: str  # of its tokens, for the log

    def __init__(self, spec: ModelSpec, params: TextParams, training_captions: list[str]) -> None: ...

    def tokenize_captions(self, captions: list[str]) -> list[list[str]]: ...

    def tokenize_continuations(self, texts: list[str]) -> list[list[str]]:
        """Tokenize each text as it follows a word, where a caption may start a line."""

    def fit_vocabulary(
        self, captions: list[list[str]], image_indices: Iterable[int]
    ) -> tuple[Vocabulary, EncodedCaptions]:
        """Return the vocabulary of the tokenized training `captions`, and those captions encoded in it."""


class FittedTokenizer:
    """Words or subwords, as `text.tokens` specifies."""

    def __init__(self, spec: ModelSpec, params: TextParams, training_captions: list[str]) -> None:
        self.description: str = params.tokens
        self.separator = " " if params.tokens == "words" else ""
        fit_tokenizer = fit_words if params.tokens == "words" else fit_subwords
        self.tokenize_function = fit_tokenizer(training_captions, params)

    def tokenize_captions(self, captions: list[str]) -> list[list[str]]:
        return self.tokenize_function(captions)

    def tokenize_continuations(self, texts: list[str]) -> list[list[str]]:
        return self.tokenize_captions(texts)

    def fit_vocabulary(
        self, captions: list[list[str]], image_indices: Iterable[int]
    ) -> tuple[Vocabulary, EncodedCaptions]:
        return Vocabulary.fit_captions(captions, image_indices, self.separator)


class SmolVlmTokenizer:
    """The byte-level tokens of a SmolVLM checkpoint. The `text.tokens` parameter does not apply."""

    def __init__(self, spec: ModelSpec, params: TextParams, training_captions: list[str]) -> None:
        assert spec.pinned_reference
        checkpoint = Checkpoint.resolve_reference(spec.pinned_reference)
        self.description = f"tokens of {checkpoint.name}"
        self.chat_tokenizer = ChatTokenizer(checkpoint)

    def tokenize_captions(self, captions: list[str]) -> list[list[str]]:
        return self.chat_tokenizer.tokenize_captions(captions)

    def tokenize_continuations(self, texts: list[str]) -> list[list[str]]:
        return self.tokenize_captions(texts)

    def fit_vocabulary(
        self, captions: list[list[str]], image_indices: Iterable[int]
    ) -> tuple[Vocabulary, EncodedCaptions]:
        return Vocabulary.fit_byte_level(captions, image_indices, self.chat_tokenizer.list_tokens())


class HuggingFaceTokenizer:
    """The tokens of any checkpoint, spelled as bytes. The `text.tokens` parameter does not apply."""

    def __init__(self, spec: ModelSpec, params: TextParams, training_captions: list[str]) -> None:
        from guidecap.pretrained.chat_processor import ChatProcessor  # imports torch

        assert spec.pinned_reference
        checkpoint = Checkpoint.resolve_reference(spec.pinned_reference)
        self.description = f"tokens of {checkpoint.name}"
        self.tokenizer = ChatProcessor(checkpoint).tokenizer

    def tokenize_captions(self, captions: list[str]) -> list[list[str]]:
        return self._spell_tokens(self.tokenizer.encode_answers(captions))

    def tokenize_continuations(self, texts: list[str]) -> list[list[str]]:
        return self._spell_tokens(self.tokenizer.encode_continuations(texts))

    def _spell_tokens(self, id_lists: list[list[int]]) -> list[list[str]]:
        return [[self.tokenizer.tokens[token_id - 1] for token_id in token_ids] for token_ids in id_lists]

    def fit_vocabulary(
        self, captions: list[list[str]], image_indices: Iterable[int]
    ) -> tuple[Vocabulary, EncodedCaptions]:
        vocabulary, encoded_captions = Vocabulary.fit_byte_level(
            captions, image_indices, self.tokenizer.tokens
        )
        return replace(vocabulary, starts_with_space=self.tokenizer.starts_with_space), encoded_captions


TOKENIZER_FAMILIES: dict[str, type[CaptionTokenizer]] = {
    "fitted": FittedTokenizer,
    "smolvlm": SmolVlmTokenizer,
    "huggingface": HuggingFaceTokenizer,
}


def fit_words(texts: list[str], params: TextParams) -> TokenizeFunction:
    """Fit the papers' tokenizer: lowercase words, without those that occur fewer than `min_count` times."""
    word_counts = Counter(itertools.chain.from_iterable(map(tokenize_words, texts)))
    min_count = params.min_count or min(5, 1 + len(texts) // 2500)
    if max(word_counts.values()) < min_count:
        raise UserError(
            f"No word occurs {min_count} times in the training captions",
            hint=t"Lower {Parameter('text.min_count')}.",
        )

    def tokenize_captions(captions: list[str]) -> list[list[str]]:
        return [
            [word for word in tokenize_words(text) if word_counts[word] >= min_count] for text in captions
        ]

    return tokenize_captions


def fit_subwords(texts: list[str], params: TextParams) -> TokenizeFunction:
    """Fit byte-pair encoding over characters. A token includes its leading space, so this is lossless."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?\w+| ?[^\w ]+"), "isolated")
    # The number of distinct words grows about as the square root of the text length (Heaps' law).
    character_count = sum(map(len, texts))
    merge_count = params.merges or max(1000, round(2.5 * math.sqrt(character_count)))
    alphabet = set(" ".join(texts)) | {" "}
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + merge_count, min_frequency=params.min_count or 1, show_progress=False
    )
    tokenizer.train_from_iterator((f" {text}" for text in texts), trainer)

    def tokenize_captions(captions: list[str]) -> list[list[str]]:
        encodings = tokenizer.encode_batch([f" {text}" for text in captions])
        return [encoding.tokens for encoding in encodings]

    return tokenize_captions
