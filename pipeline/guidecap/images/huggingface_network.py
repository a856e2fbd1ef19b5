"""The vision encoder of any transformers checkpoint, behind the interface of a backbone network."""

import math
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor

from guidecap.compute.device import autocast
from guidecap.images.networks import Network, Preprocessing
from guidecap.pretrained.auto_model import load_frozen_model, translate_model_errors
from guidecap.pretrained.chat_processor import ChatProcessor
from guidecap.pretrained.hub import Checkpoint
from guidecap.pretrained.tuned_layers import release_language_model
from guidecap.pretrained.vision_cache import create_vision_cache, pad_to_square

# The checkpoint's processor normalizes the pixels, so the backbone passes their values from 0 to 255.
UNNORMALIZED_MEAN = (0.0, 0.0, 0.0)
UNNORMALIZED_STD = (1 / 255, 1 / 255, 1 / 255)


class HuggingFaceNetwork(Network):
    chunk_size = 1
    batch_size = 1

    def __init__(self, checkpoint: Checkpoint, image_size: int | None = None) -> None:
        processor = ChatProcessor(checkpoint, image_size)
        model = load_frozen_model(checkpoint, prefer_compact=True)
        release_language_model(model)
        size = (processor.image_size, processor.image_size)
        interpolation = processor.resampling.name.lower()
        super().__init__(model, Preprocessing(size, interpolation, UNNORMALIZED_MEAN, UNNORMALIZED_STD))
        self.vision_cache = create_vision_cache(model, processor)

    def to(self, device: Any = None, *_: Any, **__: Any) -> Self:  # type: ignore[override]
        """Apply only `device`. A cast would round rotary frequencies, and Conv3d has no `channels_last`."""
        return super().to(device)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The dtype of `pixels` selects the precision. bfloat16 represents 0 to 255 exactly."""
        arrays = pixels.permute(0, 2, 3, 1).round().byte().cpu().numpy()
        checkpoint = self.vision_cache.processor.checkpoint
        with (
            autocast(pixels.device, pixels.dtype),
            translate_model_errors(checkpoint, "its vision encoder fails"),
        ):
            grids = [self.vision_cache.encode_image(Image.fromarray(array)) for array in arrays]
        padded_grids = torch.stack(list(map(pad_to_square, grids)))
        side = math.isqrt(padded_grids.shape[1])
        return torch.stack(grids), padded_grids.unflatten(1, (side, side)).permute(0, 3, 1, 2)
