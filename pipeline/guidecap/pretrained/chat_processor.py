"""Any checkpoint's processor and chat template, configured for one square image."""

import threading
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from guidecap.base.errors import UserError
from guidecap.pretrained.auto_model import load_auto_class, translate_model_errors
from guidecap.pretrained.caption_tokenizer import CaptionTokenizer
from guidecap.pretrained.hub import Checkpoint

type ModelInputs = dict[str, Any]  # the keyword arguments of the model's `forward`, for a batch of one

DEFAULT_IMAGE_SIZE = 448  # for a processor that accepts any size; a multiple of 28 and of 32
TILING_OPTIONS = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
MARKER_WORD = "zqzq"  # locates a text within a rendered template


class ChatProcessor:
    """Every image is resized to one size, so the number of its tokens and their positions are constant."""

    def __init__(self, checkpoint: Checkpoint, image_size: int | None = None) -> None:
        from transformers import AutoProcessor

        self.checkpoint = checkpoint
        self.processor = load_auto_class(AutoProcessor, checkpoint, "processor")
        image_processor = getattr(self.processor, "image_processor", None)
        if image_processor is None or not hasattr(self.processor.tokenizer, "backend_tokenizer"):
            raise UserError(
                "this checkpoint has no processor for images with a tokenizer.json",
                location=checkpoint.name,
                hint="Choose a vision-language model, or add its processor with `save_pretrained`.",
            )
        _disable_tiling(image_processor)
        self.image_size = image_size or _get_native_size(image_processor) or DEFAULT_IMAGE_SIZE
        resample = getattr(image_processor, "resample", None)
        self.resampling = (
            Image.Resampling(resample) if isinstance(resample, int) else Image.Resampling.BICUBIC
        )
        self.has_chat_template = bool(getattr(self.processor, "chat_template", None))
        self._lock = threading.Lock()  # a call sets the tokenizer's padding and truncation
        self.blank_image = Image.new("RGB", (self.image_size, self.image_size))
        self._image_token = str(getattr(self.processor, "image_token", None) or "")
        if self._image_token and not self.has_chat_template:
            try:
                self.encode_prompt(self.blank_image, MARKER_WORD)
            except UserError:  # this processor inserts the image's tokens itself
                self._image_token = ""

    def resize_image(self, image: Image.Image) -> Image.Image:
        return image.resize((self.image_size, self.image_size), self.resampling)

    def format_prompt(self, instruction: str, answer: str | None = None) -> str:
        """Return the text up to the model's answer, or with `answer`, up to the end of its turn."""
        if not self.has_chat_template:
            return self._image_token + instruction
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": instruction}]}]
        if answer is not None:
            messages.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
        with translate_model_errors(self.checkpoint, "its chat template fails"):
            return self.processor.apply_chat_template(
                messages, add_generation_prompt=answer is None, enable_thinking=False
            )

    def encode_prompt(self, image: Image.Image, instruction: str) -> ModelInputs:
        """Return the processor's output for the resized `image` and the prompt of `instruction`."""
        tokenizer = self.processor.tokenizer
        text = self.format_prompt(instruction)
        has_start_token = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        options = {"add_special_tokens": False} if has_start_token else {}
        with self._lock, translate_model_errors(self.checkpoint, "its processor fails"):
            batch = self.processor(
                images=[self.resize_image(image)], text=[text], return_tensors="pt", **options
            )
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        if "input_ids" not in inputs:
            raise UserError("its processor takes no prompt", location=self.checkpoint.name)
        token_count = inputs["input_ids"].shape[1]
        if int(inputs["input_ids"][0, -1]) == tokenizer.sep_token_id and not tokenizer.eos_token:
            return splice_tokens(inputs, token_count - 1, token_count, torch.tensor([]))  # BERT's terminator
        return inputs

    @cached_property
    def tokenizer(self) -> CaptionTokenizer:
        """The chat template determines whether a space precedes an answer, and which token ends it."""
        tokenizer = self.processor.tokenizer
        if self.has_chat_template:
            before_answer, _, after_answer = self.format_prompt("Describe it.", MARKER_WORD).rpartition(
                MARKER_WORD
            )
            starts_with_space = before_answer.endswith(" ")
            following_ids = tokenizer.encode(after_answer, add_special_tokens=False)
        else:  # the answer continues the prompt's line, unless the processor ends that line
            (prompt_ids,) = self.encode_prompt(self.blank_image, MARKER_WORD)["input_ids"]
            starts_with_space = tokenizer.decode(prompt_ids).endswith(MARKER_WORD)
            following_ids = []
        added_ids = (token_id for token_id in following_ids if token_id in tokenizer.added_tokens_decoder)
        end_ids = [
            *(token_id for token_id in added_ids if tokenizer.decode([token_id]).strip()),
            *(
                token_id
                for token_id in (tokenizer.eos_token_id, tokenizer.sep_token_id)
                if token_id is not None
            ),
        ]
        if not end_ids:
            raise UserError("its tokenizer has no token that ends a text", location=self.checkpoint.name)
        return CaptionTokenizer(tokenizer, end_ids[0], starts_with_space)


def splice_tokens(inputs: ModelInputs, start: int, stop: int, token_ids: Tensor) -> ModelInputs:
    """Replace the tokens from `start` to `stop` by `token_ids`, in every input that has a value per token.

    The new tokens get the mask and the type of the token at `start`, or of the last one if they are appended.
    """
    input_ids = inputs["input_ids"]
    token_count = input_ids.shape[1]
    copied_indices = [min(start, token_count - 1)] * len(token_ids)
    indices = [*range(start), *copied_indices, *range(stop, token_count)]
    spliced_inputs = dict(inputs)
    for name, value in inputs.items():
        is_per_token = isinstance(value, Tensor) and value.shape[:2] == input_ids.shape
        if is_per_token and name.endswith(("_ids", "_mask", "_indices")) and "pixel" not in name:
            spliced_inputs[name] = value[:, indices]
    spliced_inputs["input_ids"][0, start : start + len(token_ids)] = token_ids
    return spliced_inputs


def _disable_tiling(image_processor: Any) -> None:
    for option in TILING_OPTIONS:
        if getattr(image_processor, option, False):
            setattr(image_processor, option, False)
    if tile_side := _get_side(getattr(image_processor, "max_image_size", None), "longest_edge"):
        # Idefics3 would enlarge the image to four tiles' width first.
        image_processor.size = type(image_processor.size)(longest_edge=tile_side)


def _get_native_size(image_processor: Any) -> int | None:
    """Return the side that the processor gives every image, if there is one."""
    is_cropped = getattr(image_processor, "do_center_crop", False)
    size = getattr(image_processor, "crop_size" if is_cropped else "size", None)
    tile_side = _get_side(getattr(image_processor, "max_image_size", None), "longest_edge")
    return _get_side(size, "height") or tile_side


def _get_side(size: Any, key: str) -> int | None:
    return size.get(key) if hasattr(size, "get") else None
