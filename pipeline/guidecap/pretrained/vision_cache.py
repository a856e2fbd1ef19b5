"""What is stored for each image, and how a transformers model takes it in place of the image's pixels."""

import inspect
import math
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from guidecap.pretrained.chat_processor import ChatProcessor, ModelInputs

UNUSED_ENCODER_OUTPUTS = ("last_hidden_state", "hidden_states", "attentions")


class VisionCache:
    """Stores the pixels, for an architecture that cannot skip its vision encoder."""

    skips_encoder = False

    def __init__(self, model: Any, processor: ChatProcessor) -> None:
        self.model = model
        self.processor = processor

    @property
    def network(self) -> Any:
        """The module that takes the result of `restore_inputs`."""
        return self.model

    def encode_image(self, image: Image.Image) -> Tensor:
        """Return the image's grid, with shape (rows, width)."""
        return torch.from_numpy(np.array(self.processor.resize_image(image))).flatten(0, 1).float()

    def restore_inputs(self, inputs: ModelInputs, grid: Tensor) -> ModelInputs:
        """Return the `inputs` of a prompt, with the image of `grid`, which may have trailing padding."""
        side = self.processor.image_size
        image = Image.fromarray(grid.reshape(side, side, 3).byte().cpu().numpy())
        return inputs | _select_pixel_inputs(self._process_image(image))

    def _process_image(self, image: Image.Image) -> ModelInputs:
        inputs = self.processor.encode_prompt(image, "Describe it.")
        return move_inputs(inputs, self.model.device)


class EncoderOutputCache(VisionCache):
    """Stores the projected image tokens, which most architectures accept as `mm_encoder_outputs`.

    The grid concatenates all floating-point outputs, such as Qwen3-VL's features for deeper layers.
    `restore_inputs` takes their structure from the last call of `encode_image`.
    """

    skips_encoder = True

    def encode_image(self, image: Image.Image) -> Tensor:
        compute_features = self.model.base_model.get_image_features
        parameter_names = inspect.signature(compute_features).parameters
        inputs = {
            name: value for name, value in self._process_image(image).items() if name in parameter_names
        }
        outputs = compute_features(**inputs, return_dict=True)
        fields = {name: value for name, value in outputs.items() if name not in UNUSED_ENCODER_OUTPUTS}
        leaves, structure = pytree.tree_flatten(fields)
        self._template = (type(outputs), leaves, structure)
        width = pytree.tree_leaves(outputs.pooler_output)[0].shape[-1]
        values = torch.cat([leaf.flatten().float() for leaf in leaves if _is_floating(leaf)])
        return F.pad(values, (0, -len(values) % width)).view(-1, width)

    def restore_inputs(self, inputs: ModelInputs, grid: Tensor) -> ModelInputs:
        output_class, template_leaves, structure = self._template
        values = grid.flatten()
        leaves = []
        for leaf in template_leaves:
            if _is_floating(leaf):
                leaves.append(values[: leaf.numel()].view(leaf.shape))
                values = values[leaf.numel() :]
            else:
                leaves.append(leaf.to(grid.device) if isinstance(leaf, Tensor) else leaf)
        outputs = output_class(**pytree.tree_unflatten(leaves, structure))
        return drop_pixel_inputs(inputs) | {"mm_encoder_outputs": {"image": outputs}}


class CrossAttentionCache(VisionCache):
    """Stores the vision encoder's last hidden states, which BLIP's text decoder attends to."""

    skips_encoder = True

    @property
    def network(self) -> Any:
        return self.model.text_decoder

    def encode_image(self, image: Image.Image) -> Tensor:
        pixel_values = self._process_image(image)["pixel_values"]
        (hidden_states,) = self.model.vision_model(pixel_values=pixel_values).last_hidden_state
        self._token_count = len(hidden_states)
        return hidden_states.float()

    def restore_inputs(self, inputs: ModelInputs, grid: Tensor) -> ModelInputs:
        return drop_pixel_inputs(inputs) | {"encoder_hidden_states": grid[None, : self._token_count]}


def create_vision_cache(model: Any, processor: ChatProcessor) -> VisionCache:
    accepts_encoder_outputs = "mm_encoder_outputs" in inspect.signature(model.forward).parameters
    if accepts_encoder_outputs and hasattr(model.base_model, "get_image_features"):
        return EncoderOutputCache(model, processor)
    if model.config.model_type == "blip":
        return CrossAttentionCache(model, processor)
    return VisionCache(model, processor)


def pad_to_square(grid: Tensor) -> Tensor:
    """Append rows of zeros to `grid`, up to a square number, because a grid is stored as a square map."""
    side = math.isqrt(len(grid) - 1) + 1
    return F.pad(grid, (0, 0, 0, side * side - len(grid)))


def move_inputs(inputs: ModelInputs, device: torch.device) -> ModelInputs:
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in inputs.items()}


def drop_pixel_inputs(inputs: ModelInputs) -> ModelInputs:
    pixel_inputs = _select_pixel_inputs(inputs)
    return {name: value for name, value in inputs.items() if name not in pixel_inputs}


def _select_pixel_inputs(inputs: ModelInputs) -> ModelInputs:
    return {name: value for name, value in inputs.items() if "pixel" in name or _is_floating(value)}


def _is_floating(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
