"""Each optimized kernel matches torch's implementation, for every CPU capability."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from guidecap.compute import kernels


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN")
@pytest.mark.parametrize("batch_shape", [(130,), (10, 13)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_onednn_linear_matches_torch_output_and_gradients(is_transposed, batch_shape, monkeypatch):
    monkeypatch.setattr(kernels, "ONEDNN", True)
    torch.manual_seed(0)
    inputs = torch.randn(*batch_shape, 90, requires_grad=True)
    weight = torch.randn(250, 90, requires_grad=True)
    bias = torch.randn(250, requires_grad=True)
    strided_weight = weight.T.contiguous().T if is_transposed else weight
    outputs = [function(inputs, strided_weight, bias) for function in (kernels.linear, F.linear)]
    gradients = [
        torch.autograd.grad(output.sin().sum(), (inputs, weight, bias), retain_graph=True)
        for output in outputs
    ]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-3)


def test_dropout_zeroes_fraction_p_and_preserves_the_mean():
    dropout = kernels.Dropout(0.3)
    dropout.rng = np.random.default_rng(0)
    output = dropout(torch.ones(333, 301))
    assert dropout.eval()(torch.ones(99)).all()
    assert (output == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert output.mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("has_avx2", [False, True])
@pytest.mark.parametrize("row_count", [1, 16])
def test_small_batch_linear_matches_torch(row_count, has_avx2, monkeypatch):
    monkeypatch.setattr(kernels, "AVX2", has_avx2)
    torch.manual_seed(0)
    inputs = torch.randn(90, row_count).T
    weight = torch.randn(250, 90)
    bias = torch.randn(250)
    actual = kernels.apply_small_batch_linear(inputs, weight, bias)
    torch.testing.assert_close(actual, F.linear(inputs, weight, bias), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tanh_matches_torch_and_does_not_modify_its_input(dtype, monkeypatch):
    monkeypatch.setattr(kernels, "AVX2", True)
    inputs = torch.cat([torch.linspace(-9, 9, 999), torch.tensor([0, 1e-4, -1e38, torch.inf])]).to(dtype)
    expected = inputs.tanh()
    torch.testing.assert_close(kernels.tanh(inputs), expected, atol=1e-6, rtol=0)
    assert torch.equal(inputs.tanh(), expected)


def test_replaced_linear_layers_preserve_weights_and_gradients(monkeypatch):
    monkeypatch.setattr(kernels, "ONEDNN", kernels.HAS_ONEDNN)
    torch.manual_seed(0)
    original_model = nn.Sequential(nn.Linear(90, 250, bias=False), nn.Tanh(), nn.Linear(250, 90))
    original_model.requires_grad_(False)
    converted_model = copy.deepcopy(original_model)
    kernels.replace_linear_layers(converted_model)
    assert [type(layer) for layer in converted_model] == [kernels.Linear, nn.Tanh, kernels.Linear]
    inputs = torch.randn(1, 130, 90, requires_grad=True)
    actual = torch.autograd.grad(converted_model(inputs).sin().sum(), inputs)
    expected = torch.autograd.grad(original_model(inputs).sin().sum(), inputs)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
