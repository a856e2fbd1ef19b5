"""The backbone networks behind one interface, each with the preprocessing that it was trained with."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from guidecap.base.errors import Parameter, UserError
from guidecap.compute.device import fork_rng_state
from guidecap.compute.kernels import AVX2
from guidecap.images import vgg
from guidecap.images.params import VGG16
from guidecap.pretrained import siglip, smolvlm
from guidecap.pretrained.hub import SIGLIP, SIGLIP_MODELS, Checkpoint
from guidecap.pretrained.loading import (
    check_loaded_weights,
    get_shapes,
    require_weights,
    translate_read_errors,
)

# SigLIP and SmolVLM scale pixels to [-1, 1].
SIGLIP_MEAN = (0.5, 0.5, 0.5)
SIGLIP_STD = (0.5, 0.5, 0.5)


@dataclass(frozen=True)
class Preprocessing:
    """The whole image is resized to `size` and never cropped, because a caption may describe its edges.

    The field names are keys in captioner manifests.
    """

    size: tuple[int, int] = (224, 224)  # width, height
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def resize_image(self, image: Image.Image) -> np.ndarray:
        return np.asarray(image.resize(self.size, Image.Resampling[self.interpolation.upper()]))


class Network(nn.Module):
    """`forward` returns the input of `apply_head`, and the last feature map (batch, width, rows, columns)."""

    # On a CPU, convolutions are fastest while their activations fit the cache; dense layers need more rows.
    chunk_size = 4  # images per call of `forward`
    batch_size = 16  # images per call of `apply_head`

    def __init__(self, model: Any, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.model = model
        self.preprocessing = preprocessing

    def apply_head(self, outputs: Tensor) -> Tensor:
        """Return the feature vectors. If `outputs` is a sequence of tokens, they are averaged."""
        return outputs.float().mean(1) if outputs.dim() == 3 else outputs


class VggNetwork(Network):
    chunk_size = 8 if AVX2 else 4  # Winograd's weights are nine times as large, and are read once per chunk

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return self.model(pixels)

    def apply_head(self, outputs: Tensor) -> Tensor:
        return self.model.apply_head(outputs)


class SiglipNetwork(Network):
    chunk_size = 4
    batch_size = 4

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        embeddings, tokens = self.model(pixels)
        return embeddings, _reshape_tokens_to_map(tokens)


class SmolVlmNetwork(Network):
    # One image has hundreds of patches, which already makes the matrix products efficient.
    chunk_size = 1
    batch_size = 1

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.model(pixels)
        return tokens, _reshape_tokens_to_map(tokens)


class TimmNetwork(Network):
    def forward(self, pixels: Tensor) -> tuple[Tensor, None]:
        return self.model(pixels), None


class TimmMapNetwork(Network):
    """Calls timm's `forward_features` and `forward_head`, which for a few models differ from `forward`."""

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        hidden_states = self.model.forward_features(pixels)
        features = self.model.forward_head(hidden_states)
        if hidden_states.dim() == 3:
            return features, _reshape_tokens_to_map(hidden_states)
        is_channels_last = hidden_states.shape[1] == hidden_states.shape[2] < hidden_states.shape[3]
        return features, hidden_states.permute(0, 3, 1, 2) if is_channels_last else hidden_states

    @torch.no_grad()
    def has_feature_map(self) -> bool:
        """Return whether `forward` yields one spatial map, and the same features as the model's `forward`."""
        width, height = self.preprocessing.size
        pixels = torch.linspace(-1, 1, 3 * height * width).view(1, 3, height, width)
        try:
            features, feature_map = self.eval()(pixels)
        except AttributeError, TypeError:  # the model returns several maps, or does not have both methods
            return False
        return feature_map.shape[2] > 1 and torch.allclose(features, self.model(pixels), atol=1e-5)


def _reshape_tokens_to_map(tokens: Tensor) -> Tensor:
    """Return a Transformer's patch tokens as a square map, without the leading class and register tokens."""
    side = math.isqrt(tokens.shape[1])
    return tokens[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)


def build_smolvlm_network(checkpoint: Checkpoint, **options: int) -> Network:
    encoder = smolvlm.VisionEncoder(checkpoint, **options)
    size = (encoder.image_size, encoder.image_size)
    return SmolVlmNetwork(encoder, Preprocessing(size, "lanczos", SIGLIP_MEAN, SIGLIP_STD))


def build_backbone_network(name: str, weights_file: Path | None, pyramid: bool, needs_map: bool) -> Network:
    """Build the backbone `name`, or the seeded test backbone if `weights_file` is None."""
    if weights_file is None:
        random_weights = vgg.create_random_weights(channel_count=16, image_side=64, feature_count=128)
        return VggNetwork(vgg.Vgg(random_weights, pyramid), Preprocessing((64, 64)))
    if name == VGG16:
        return VggNetwork(vgg.Vgg(_load_vgg16_weights(weights_file), pyramid), Preprocessing())
    if name in SIGLIP_MODELS:
        interpolation = "bicubic" if name == SIGLIP else "bilinear"
        preprocessing = Preprocessing((224, 224), interpolation, SIGLIP_MEAN, SIGLIP_STD)
        return SiglipNetwork(siglip.VisionEncoder(weights_file), preprocessing)
    return _build_timm_network(name, weights_file, needs_map)


def _load_vgg16_weights(weights_file: Path) -> dict[str, Tensor]:
    with translate_read_errors(str(weights_file)):
        state_dict = load_file(weights_file)
    channel_counts = [3, *np.repeat([64, 128, 256, 512, 512], vgg.BLOCK_DEPTHS).tolist()]
    weight_shapes = [(outputs, inputs, 3, 3) for inputs, outputs in itertools.pairwise(channel_counts)]
    weight_shapes += [(4096, 512, 7, 7), (4096, 4096, 1, 1)]
    # Both sequences list each layer's weight and then its bias.
    names = vgg.create_random_weights(channel_count=1, image_side=32, feature_count=1).keys()
    shapes = (shape for weight_shape in weight_shapes for shape in (weight_shape, weight_shape[:1]))
    require_weights(str(weights_file), dict(zip(names, shapes, strict=True)), get_shapes(state_dict))
    return state_dict


def _build_timm_network(name: str, weights_file: Path, needs_map: bool) -> Network:
    import timm

    location = str(weights_file)
    overlay = {"file": location, "custom_load": False}  # a custom loader expects the authors' original format
    # timm initializes the weights randomly. With num_classes=0, it keeps any that are missing from the file.
    with fork_rng_state(), translate_read_errors(location), check_loaded_weights(location):
        model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0)
    config = timm.data.resolve_model_data_config(model)
    _, height, width = config["input_size"]
    preprocessing = Preprocessing((width, height), config["interpolation"], config["mean"], config["std"])
    if not needs_map:
        return TimmNetwork(model, preprocessing)
    network = TimmMapNetwork(model, preprocessing)
    if not network.has_feature_map():
        raise UserError(
            t'{Parameter("features.backbone")}="{name}" has no single feature map for cross-attention',
            location="params.yaml",
            hint="Choose another backbone, such as a ResNet or a ViT.",
        )
    return network
