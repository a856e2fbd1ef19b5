"""Winograd's convolution matches direct convolution."""

import pytest
import torch
from torch.nn import functional as F

from guidecap.compute.winograd import WinogradConvolution

SHAPES = [(1, 1, 1), (3, 14, 14), (11, 28, 28), (2, 100, 131), (2, 9, 1000)]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("batch_size", "height", "width"), SHAPES)
def test_output_matches_conv2d_and_relu(batch_size, height, width, memory_format):
    torch.manual_seed(0)
    images = torch.randn(batch_size, 5, height, width)
    weight = torch.randn(6, 5, 3, 3)
    bias = torch.randn(6)
    expected = F.conv2d(images.double(), weight.double(), bias.double(), padding=1).relu()
    actual = WinogradConvolution(weight, bias)(images.to(memory_format=memory_format))
    assert (actual - expected).norm() < 2e-4 * expected.norm()


def test_padding_does_not_read_adjacent_images():
    torch.manual_seed(0)
    convolution = WinogradConvolution(torch.randn(6, 5, 3, 3), torch.randn(6))
    images = torch.randn(3, 5, 10, 14)
    expected = convolution(images)[1]
    images[[0, 2]] = torch.nan
    assert torch.equal(convolution(images)[1], expected)
