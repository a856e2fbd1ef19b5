"""Select the decoder and the language of a new project from its dataset."""

import os
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from guidecap.base.errors import UserError
from guidecap.datasets.file_listing import list_files
from guidecap.datasets.names import get_suffix, is_image
from guidecap.datasets.params import DatasetParams
from guidecap.text.function_words import FUNCTION_WORDS
from guidecap.text.tokens import tokenize_words

# From this size, the decoders that train from scratch generate grammatical captions, and are much faster.
MIN_FROM_SCRATCH_IMAGE_COUNT = 2000
SECONDS_PER_IMAGE = 3  # for the whole pipeline with smolvlm, on two cores with AVX2
MAX_BYTES_TO_READ = 1 << 30  # of tables and shards that must be opened to count their images

DEFAULT_LANGUAGE = "english"
MAX_LANGUAGE_SAMPLE_SIZE = 2000  # captions
MIN_FUNCTION_WORD_SHARE = 0.05  # of all words; sentences have more, and tags fewer
MIN_RATIO_TO_DEFAULT = 2


@dataclass
class InitialParams:
    overrides: dict[str, str] = field(default_factory=dict)  # by dotted key
    messages: dict[str, str] = field(default_factory=dict)  # for the user, by subject
    needs_captions: bool = False  # whether the dataset has too few to train

    def set_parameter(self, dotted_key: str, value: str, message: str) -> None:
        self.overrides[dotted_key] = value
        self.messages[dotted_key] = message

    def set_checkpoint(self, checkpoint: str) -> None:
        self.set_parameter("decoder", "huggingface", f"The decoder is huggingface, which tunes {checkpoint}.")
        self.overrides["decoders.huggingface.checkpoint"] = checkpoint


def select_initial_params(params: DatasetParams) -> InitialParams:
    """Return the defaults if reading the dataset would exceed `MAX_BYTES_TO_READ`."""
    from guidecap.datasets.loading import read_annotations
    from guidecap.datasets.readers.formats import BINARY_READERS
    from guidecap.datasets.splits import MIN_REFERENCE_COUNT

    initial_params = InitialParams()
    files = []
    try:
        files = list_files(params.path)
        binary_files = [file for file in files if get_suffix(file) in BINARY_READERS]
        if sum(map(os.path.getsize, binary_files)) > MAX_BYTES_TO_READ:
            return initial_params
        with tempfile.TemporaryDirectory() as temporary_directory:
            annotations, resolver = read_annotations(
                params.path, files, params, Path(temporary_directory), allow_uncaptioned=True
            )
    except UserError, OSError:  # the dataset stage reports the error
        _select_decoder(initial_params, sum(map(is_image, files)))  # an upper bound
        return initial_params

    captioned_count = len(annotations.images)
    if annotations.errors or annotations.missing_image_errors:
        _select_decoder(initial_params, len(resolver.images))
    elif captioned_count < MIN_REFERENCE_COUNT:
        initial_params.needs_captions = True
        initial_params.messages["dataset"] = (
            f"{captioned_count} of the {len(resolver.images):,} images have captions, and training needs "
            f"{MIN_REFERENCE_COUNT}."
        )
        message = "The decoder is smolvlm, which can draft captions before any training. It downloads 2 GB."
        initial_params.set_parameter("decoder", "smolvlm", message)
    else:
        _select_decoder(initial_params, captioned_count)
    captions = [caption for image in annotations.images for caption in image.captions]
    if (language := detect_language(captions)) != DEFAULT_LANGUAGE:
        message = f"The captions seem to be in {language.title()}, so bow.language is {language}."
        initial_params.set_parameter("bow.language", language, message)
    return initial_params


def detect_language(captions: list[str]) -> str:
    """Return the language with the most function words in `captions`, if it clearly exceeds the default."""
    stride = len(captions) // MAX_LANGUAGE_SAMPLE_SIZE + 1
    word_counts = Counter(tokenize_words(" ".join(captions[::stride])))
    function_words = {language: tokenize_words(words) for language, words in FUNCTION_WORDS.items()}
    counts = {
        language: sum(word_counts[word] for word in words) for language, words in function_words.items()
    }
    best_language = max(counts, key=counts.__getitem__)
    # In tags and product names, a single letter is more often a size or an initial.
    long_word_count = sum(word_counts[word] for word in function_words[best_language] if len(word) > 1)
    is_frequent = long_word_count > MIN_FUNCTION_WORD_SHARE * word_counts.total()
    is_clear = counts[best_language] > MIN_RATIO_TO_DEFAULT * counts[DEFAULT_LANGUAGE]
    return best_language if is_frequent and is_clear else DEFAULT_LANGUAGE


def _select_decoder(initial_params: InitialParams, image_count: int) -> None:
    if not 0 < image_count < MIN_FROM_SCRATCH_IMAGE_COUNT:
        return
    minutes = 4 + round(image_count * SECONDS_PER_IMAGE / 60)
    initial_params.set_parameter(
        "decoder",
        "smolvlm",
        f"{image_count:,} images are too few to train from scratch, so the decoder is smolvlm, which "
        f"is pretrained. It downloads 2 GB, and takes roughly {minutes} minutes on two laptop cores. "
        "For a faster, less accurate captioner, set `decoder: ret-glstm` in params.yaml.",
    )
