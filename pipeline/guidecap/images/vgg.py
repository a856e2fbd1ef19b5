"""VGG up to fc7 (Simonyan and Zisserman, 2015), with weights in timm's layout.

The output equals that of timm's model with `num_classes=0`. This implementation starts three seconds sooner
(no import of timm, no random initialization) and runs fc6 and fc7 as matrix products, not as convolutions.
"""

import threading
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guidecap.compute.kernels import apply_small_batch_linear, is_avx2_float32
from guidecap.compute.winograd import WinogradConvolution

BLOCK_DEPTHS = (2, 2, 3, 3, 3)  # VGG-16's number of convolutions before each pooling layer
_winograd_lock = threading.Lock()


class VggLayer(nn.Module):
    """A linear layer if `weight` is a matrix, and otherwise a 3x3 convolution followed by a ReLU."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(bias)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.weight.dim() == 2:
            return apply_small_batch_linear(inputs, self.weight, self.bias)
        # With only AVX2, direct convolution is compute-bound, so only fewer multiplications can be faster.
        if is_avx2_float32(inputs) and inputs.shape[1] >= 64:
            with _winograd_lock:  # otherwise each worker would transform the weights
                convolution = self.winograd
            return convolution(inputs)
        return F.conv2d(inputs, self.weight, self.bias, padding=1).relu_()

    @cached_property
    def winograd(self) -> WinogradConvolution:
        return WinogradConvolution(self.weight.data, self.bias.data)


class Vgg(nn.Module):
    """With `pyramid`, the features are four unit vectors: the square roots of the mean pool3, pool4 and
    pool5 maps, and fc7 before its ReLU. They match captions far better than fc7 alone."""

    def __init__(self, weights: dict[str, Tensor], pyramid: bool = False) -> None:
        super().__init__()

        def build_convolution(name: str) -> VggLayer:
            return VggLayer(weights[f"{name}.weight"], weights[f"{name}.bias"])

        def build_linear(name: str) -> VggLayer:
            return VggLayer(weights[f"{name}.weight"].flatten(1), weights[f"{name}.bias"])

        self.blocks = nn.ModuleList(
            nn.Sequential(*map(build_convolution, names), nn.MaxPool2d(2))
            for names in _list_convolution_names()
        )
        self.pyramid = pyramid
        self.fc6 = build_linear("pre_logits.fc1")
        self.fc7 = build_linear("pre_logits.fc2")

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the flattened pool5 concatenated with any pyramid vectors, and pool5 as a feature map."""
        feature_map = pixels
        pyramid_vectors = []
        for block_number, block in enumerate(self.blocks, 1):
            if is_avx2_float32(feature_map) and block_number <= 2:
                # In these blocks one image's map fills the cache, and has enough tiles for Winograd.
                feature_map = torch.cat([block(image_map) for image_map in feature_map.split(1)])
            else:
                feature_map = block(feature_map)
            if self.pyramid and block_number >= 3:
                pyramid_vectors.append(F.normalize(feature_map.float().mean((2, 3)).sqrt()))
        return torch.cat([feature_map.flatten(1), *pyramid_vectors], dim=1), feature_map

    def apply_head(self, outputs: Tensor) -> Tensor:
        """Return the features for the first result of `forward`. It is separate to allow larger batches."""
        pool5, pyramid_vectors = outputs.tensor_split([self.fc6.weight.shape[1]], dim=1)
        fc6 = self.fc6(pool5.to(self.fc6.weight.dtype)).relu_()
        fc7 = self.fc7(fc6)
        return torch.cat([pyramid_vectors, F.normalize(fc7.float())], dim=1) if self.pyramid else fc7.relu_()


def _list_convolution_names() -> Iterator[list[str]]:
    """Yield timm's names for the convolutions of each block."""
    first_index = 0  # in timm's list of layers, where each convolution is followed by a ReLU
    for depth in BLOCK_DEPTHS:
        yield [f"features.{first_index + 2 * index}" for index in range(depth)]
        first_index += 2 * depth + 1


def create_random_weights(channel_count: int, image_side: int, feature_count: int) -> dict[str, Tensor]:
    """Return seeded weights for a narrow VGG that maps a square image to `feature_count` values."""
    shapes = {
        name: (channel_count, channel_count, 3, 3) for names in _list_convolution_names() for name in names
    }
    shapes["features.0"] = (channel_count, 3, 3, 3)
    shapes["pre_logits.fc1"] = (feature_count, channel_count, image_side // 32, image_side // 32)
    shapes["pre_logits.fc2"] = (feature_count, feature_count, 1, 1)
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = nn.init.kaiming_normal_(torch.empty(shape), generator=generator)
        weights[f"{name}.bias"] = torch.zeros(shape[0])
    return weights
