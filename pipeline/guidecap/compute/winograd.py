"""3x3 convolutions with a fifth of the multiplications (Winograd's algorithm, as in Lavin and Gray, 2016).

An input tile and the kernel are treated as polynomials and evaluated at a few points, where convolution is
multiplication. The sum over channels is one matrix product per point. Interpolation gives the output tile.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# Infinity is the ninth point. Small, symmetric points minimize the rounding error.
EVALUATION_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5, 4)
INPUT_TILE_SIZE = 9
OUTPUT_TILE_SIZE = 7  # divides the size of every VGG feature map
TILES_PER_STRIP = 128  # more exceed the CPU cache; with fewer, loading the weights limits the products
PADDING_INDEX = -1


class WinogradConvolution:
    """A 3x3 convolution with padding 1, followed by a ReLU."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        output_channels, input_channels = weight.shape[:2]
        evaluation_matrix = _build_evaluation_matrix(3)
        kernel_transform = torch.kron(evaluation_matrix, evaluation_matrix).float()  # along both axes
        transformed_weight = kernel_transform @ weight.permute(2, 3, 1, 0).reshape(9, -1)
        self.weight = transformed_weight.view(-1, input_channels, output_channels)
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        """Convolve `x`, of shape (batch_size, channels, height, width), to a channels-last output."""
        batch_size, channel_count, height, width = x.shape
        pixels = x.permute(0, 2, 3, 1).contiguous().view(-1, channel_count)
        padded_height = height + -height % OUTPUT_TILE_SIZE
        padded_width = width + -width % OUTPUT_TILE_SIZE
        output = x.new_empty(batch_size, padded_height, padded_width, len(self.bias))
        strips = _build_strips(batch_size, height, width)
        strip_sizes = [strip.inverse_horizontal.output_indices.numel() for strip in strips]
        for strip, strip_output in zip(strips, output.flatten(0, 2).split(strip_sizes), strict=True):
            values = strip.horizontal(strip.vertical(pixels)).view(-1, INPUT_TILE_SIZE**2, channel_count)
            values = values.transpose(0, 1) @ self.weight  # (points, tiles, output_channels)
            values[INPUT_TILE_SIZE + 1] += self.bias  # the point (1, 1) has coefficient 1 in every output
            values = strip.inverse_horizontal(strip.inverse_vertical(values.flatten(0, 1)))
            torch.clamp_min(values, 0, out=strip_output)
        return output[:, :height, :width].permute(0, 3, 1, 2)


class WindowTransform:
    """Multiplies each of many windows of pixels by one small matrix.

    `embedding_bag` sums weighted rows at arbitrary indices, so it pads, gathers and transforms in one pass,
    and skips the zeros of the matrix. That is twice as fast as copying the windows and multiplying them.
    """

    def __init__(self, matrix: Tensor, windows: Tensor) -> None:
        """`windows` has the pixel indices, with shape (..., inputs). `output_indices` has (..., outputs)."""
        is_nonzero = (windows[..., None, :] != PADDING_INDEX) & (matrix.abs() > 1e-9)
        self.output_indices = _create_index_grid(*is_nonzero.shape[:-1])
        self.input_indices = windows[..., None, :].masked_select(is_nonzero).int()
        self.weights = matrix.float().masked_select(is_nonzero)
        self.offsets = F.pad(is_nonzero.sum(-1).flatten().cumsum(0), (1, -1)).int()

    def __call__(self, pixels: Tensor) -> Tensor:
        return F.embedding_bag(
            self.input_indices, pixels, self.offsets, mode="sum", per_sample_weights=self.weights
        )


class Strip(NamedTuple):
    """The transforms of a few rows of tiles, in the order of application, with the axes of their outputs."""

    vertical: WindowTransform  # (tile row, x in the feature map, y)
    horizontal: WindowTransform  # (tile row, tile column, y, x)
    inverse_vertical: WindowTransform  # (tile row, tile column, x, y)
    inverse_horizontal: WindowTransform  # (tile row, y, tile column, x), the layout of a feature map


@cache
def _build_strips(batch_size: int, height: int, width: int) -> list[Strip]:
    input_matrix = _build_evaluation_matrix(INPUT_TILE_SIZE).inverse().T
    output_matrix = _build_evaluation_matrix(OUTPUT_TILE_SIZE).T

    @cache
    def build_shared_transforms(row_count: int) -> tuple[WindowTransform, WindowTransform, WindowTransform]:
        """Build the last three transforms. They read only their strip, so strips of equal size share them."""
        windows = _unfold_windows(_create_index_grid(row_count, width, INPUT_TILE_SIZE))
        horizontal = WindowTransform(input_matrix, windows)
        # The matrix products have the axes (y, x, tile row, tile column).
        product_indices = horizontal.output_indices.view(INPUT_TILE_SIZE, INPUT_TILE_SIZE, row_count, -1)
        inverse_vertical = WindowTransform(output_matrix, product_indices.permute(2, 3, 1, 0))
        inverse_horizontal = WindowTransform(
            output_matrix, inverse_vertical.output_indices.permute(0, 3, 1, 2)
        )
        return horizontal, inverse_vertical, inverse_horizontal

    tile_rows = _unfold_windows(_create_index_grid(batch_size, height, width)).flatten(0, 1)
    rows_per_strip = max(1, TILES_PER_STRIP // math.ceil(width / OUTPUT_TILE_SIZE))
    return [
        Strip(WindowTransform(input_matrix, strip_rows), *build_shared_transforms(len(strip_rows)))
        for strip_rows in tile_rows.split(rows_per_strip)
    ]


def _create_index_grid(*shape: int) -> Tensor:
    return torch.arange(math.prod(shape)).view(shape)


def _unfold_windows(indices: Tensor) -> Tensor:
    """Unfold (a, length, b) to (a, tiles, b, INPUT_TILE_SIZE): each output tile with a margin of 1."""
    end_padding = 1 + -indices.shape[1] % OUTPUT_TILE_SIZE
    padded_indices = F.pad(indices, (0, 0, 1, end_padding), value=PADDING_INDEX)
    return padded_indices.unfold(1, INPUT_TILE_SIZE, OUTPUT_TILE_SIZE)


def _build_evaluation_matrix(coefficient_count: int) -> Tensor:
    """Return the (INPUT_TILE_SIZE, coefficient_count) matrix from a polynomial's coefficients to its values.

    The value at infinity is the last coefficient.
    """
    points = torch.tensor(EVALUATION_POINTS, dtype=torch.float64)
    finite_rows = points[:, None] ** torch.arange(coefficient_count)
    return torch.cat([finite_rows, torch.eye(coefficient_count)[-1:]])
