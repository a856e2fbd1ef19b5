"""The parts of caption.py that no runtime affects: image decoding, greedy search and the command line."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

END = 0  # the end token's index in the caption vocabulary
HASH_MULTIPLIER = 0x9E3779B97F4A7C15
HASH_MODULUS = 1 << 64
REPEAT_NGRAM_LENGTH = 4

type Context = dict[str, str]  # a value for each of some context columns


def read_config(directory: Path) -> dict[str, Any]:
    return json.loads((directory / "caption_config.json").read_bytes())


def load_image(path: str | Path, size: list[int] | None, interpolation: str) -> Image.Image:
    """Return the RGB image as training saw it. `size` is (width, height), or None for the original size."""
    if Path(path).suffix.lower() in (".heic", ".heif"):
        import pillow_heif

        pillow_heif.register_heif_opener(thumbnails=False)
    with Image.open(path) as file:
        if size:
            file.draft(None, (max(size), max(size)))  # a large JPEG is decoded at a reduced scale
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # 8 to 16 significant bits, which `convert` would clip to white
        samples = np.asarray(image).astype(np.int64)
        samples -= min(int(samples.min()), 0)
        bit_depth = max(8, (int(samples.max()).bit_length() + 1) // 2 * 2)
        image = Image.fromarray((samples >> (bit_depth - 8)).astype(np.uint8))
    rgba_image = image.convert("RGBA")
    image = Image.new("RGB", image.size, "white")
    image.paste(rgba_image, mask=rgba_image)
    return image.resize((size[0], size[1]), Image.Resampling[interpolation.upper()]) if size else image


def format_context(config: dict[str, Any], context: Context | None) -> str:
    """Return `context` as the prompt has it: `brand: Puma. color: red.`"""
    columns = config["context_columns"]
    if (context is None and columns) or not set(context or ()) <= set(columns):
        raise ValueError(f"This model was trained with the context columns {columns}, but got {context}.")
    values = {column: " ".join(str((context or {}).get(column, "")).split()) for column in columns}
    return " ".join(f"{column}: {value.removesuffix('.')}." for column, value in values.items() if value)


def extend_instruction(config: dict[str, Any], parts: list[str]) -> str:
    """Return the instruction, followed by those `parts` that are not empty."""
    insertion = " ".join(filter(None, parts))
    return config["instruction"] + (insertion and f" {insertion}{config['insertion_end']}")


def decode_tokens(config: dict[str, Any], token_ids: list[int]) -> str:
    text = config["separator"].join(config["tokens"][token_id] for token_id in token_ids if token_id != END)
    if config["byte_level"]:  # each character represents one byte
        from tokenizers.decoders import ByteLevel

        text = ByteLevel().decode([text])
    return " ".join(text.split())


class GreedySearch:
    """Selects the likeliest token that the decoding constraints allow."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.forced_ids = config["forced_ids"]
        self.word_continuation_ids = config["word_continuation_ids"]
        self.max_length = config["max_length"]
        self.constraints = config["constraints"] and {
            name: set(value) if name.endswith("_hashes") else value
            for name, value in config["constraints"].items()
        }

    def select_token(self, logits: np.ndarray, history: list[int]) -> int:
        """Return the token after `history`. `logits` has one value per token of the caption vocabulary."""
        if len(history) < len(self.forced_ids):
            return self.forced_ids[len(history)]
        if len(history) >= self.max_length:
            return END
        banned_ids = self.find_banned_tokens(history) if history else {END}
        if len(history) == len(self.forced_ids):
            banned_ids.update(self.word_continuation_ids)
        logits = logits.copy()
        logits[list(banned_ids)] = -np.inf
        return int(logits.argmax())

    def find_banned_tokens(self, history: list[int]) -> set[int]:
        """Return the tokens that would form a repeat or an ending that the training captions lack."""
        if not self.constraints:
            return set()
        history = [self.constraints["case_folded_ids"][token_id] for token_id in history]
        banned_ids = self._find_banned_repeats(history) | self._find_banned_endings(history)
        exempt_hashes = self.constraints["exempt_prefix_hashes"]
        return {
            token_id for token_id in banned_ids if _hash_tokens([*history, token_id]) not in exempt_hashes
        }

    def _find_banned_repeats(self, history: list[int]) -> set[int]:
        banned_ids = set()
        for position, token_id in enumerate(history):
            distance = len(history) - position
            overlap = min(max(distance - 2, 0), REPEAT_NGRAM_LENGTH - 1)  # the n-gram without `token_id`
            if overlap > position or distance < self.constraints["min_repeat_distance"]:
                continue
            if history[position - overlap : position] != history[len(history) - overlap :]:
                continue
            repeat_hash = min(distance, REPEAT_NGRAM_LENGTH + 1) * HASH_MULTIPLIER + token_id
            for offset in range(1, min(distance, max(overlap + 1, 2))):
                repeat_hash = repeat_hash * HASH_MULTIPLIER + history[-offset]
            if repeat_hash % HASH_MODULUS not in self.constraints["allowed_repeat_hashes"]:
                banned_ids.add(token_id)
        return banned_ids

    def _find_banned_endings(self, history: list[int]) -> set[int]:
        terminator_ids = self.constraints["terminator_ids"]
        last_position = len(history) - 1
        word_positions = [index for index, token_id in enumerate(history) if token_id not in terminator_ids]
        ending_hashes = set()
        for position in last_position, max(word_positions, default=last_position):
            previous_id = history[position - 1] if position else END
            ending_hashes |= {history[position], _hash_tokens([history[position]], previous_id)}
        if ending_hashes.isdisjoint(self.constraints["incomplete_ending_hashes"]):
            return set()
        inner_hashes = self.constraints["inner_punctuation_hashes"]
        return {
            token_id
            for token_id in terminator_ids
            if _hash_tokens([history[-1], token_id]) not in inner_hashes
        }


def _hash_tokens(token_ids: list[int], value: int = 0) -> int:
    for token_id in token_ids:
        value = ((value + 1) * HASH_MULTIPLIER + token_id) % HASH_MODULUS
    return value


def run_command_line(create_captioner: Callable[[], Any]) -> None:
    parser = argparse.ArgumentParser(description="Print each image's path and its caption, on one line.")
    parser.add_argument("images", nargs="+", metavar="IMAGE")
    parser.add_argument("--context", action="append", metavar="COLUMN=VALUE", help="if trained with context")
    arguments = parser.parse_args()
    context = arguments.context and dict(text.partition("=")[::2] for text in arguments.context)
    try:
        format_context(read_config(Path(__file__).parent), context)
    except ValueError as error:
        parser.error(f"--context: {error}")
    captioner = create_captioner()
    has_failed = False
    for path in arguments.images:
        try:
            print(path, captioner.caption(path, context), sep="\t", flush=True)
        except (OSError, Image.DecompressionBombError) as error:
            print(f"{path}: {error}", file=sys.stderr)
            has_failed = True
    sys.exit(int(has_failed))
