"""Each image's context, such as `brand: Puma.`, as token ids of a pretrained decoder's caption vocabulary."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from guidecap.text.corpus import END

CONTEXT_FILE = "context.npy"  # in the output of the `text` stage, if the dataset has context columns


def pad_contexts(token_ids_by_image: Sequence[Sequence[int]]) -> np.ndarray:
    """Return an array of shape (image_count, max_token_count), padded with END."""
    max_token_count = max(map(len, token_ids_by_image))
    contexts = np.full((len(token_ids_by_image), max_token_count), END, np.int32)
    for row, token_ids in zip(contexts, token_ids_by_image, strict=True):
        row[: len(token_ids)] = token_ids
    return contexts


def load_contexts(text_directory: Path) -> np.ndarray | None:
    file = text_directory / CONTEXT_FILE
    return np.load(file) if file.exists() else None
