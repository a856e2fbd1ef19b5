"""Faster CPU implementations of torch operations. Every call of a private torch API has a fallback."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

CPU_CAPABILITY = torch.backends.cpu.get_cpu_capability()  # the widest set; ATEN_CPU_CAPABILITY can lower it
AVX2 = CPU_CAPABILITY == "AVX2"
AVX512 = CPU_CAPABILITY == "AVX512"
HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")
# torch computes float32 products with MKL, which does not use AVX-512 on AMD processors. oneDNN is twice as
# fast there, and 10% slower with AVX2. A static rule, unlike a benchmark, keeps rounding reproducible.
ONEDNN = AVX512 and HAS_ONEDNN
ONEDNN_MULTIPLICATION_THRESHOLD = 1 << 21


def has_cpu_feature(feature: str) -> bool:
    """Return whether the CPU has `avx512_bf16` or `amx_tile`, or False if torch has no such check."""
    return getattr(torch.cpu, f"_is_{feature}_supported", bool)()


def is_avx2_float32(x: Tensor) -> bool:
    """Return whether `x` is float32 on a CPU whose widest instruction set is AVX2."""
    return AVX2 and _is_eager_cpu_float32(x)


def _is_eager_cpu_float32(x: Tensor) -> bool:
    """An exported graph must have only standard operators."""
    return x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_exporting()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` with oneDNN or MKL, whichever is faster."""
    if _should_use_onednn(x, len(weight)):
        return _OneDnnLinear.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])
    return F.linear(x, weight, bias)


def apply_small_batch_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute `F.linear` for few rows and a large `weight`, which as the left operand is not repacked."""
    if HAS_ONEDNN and is_avx2_float32(x):  # with AVX2, MKL repacks the left operand too
        return _OneDnnLinear.apply(weight, x, None).T + bias
    return torch.addmm(bias[:, None], weight, x.T).T


def compute_weight_gradient(output_gradient: Tensor, x: Tensor) -> Tensor:
    """Compute `output_gradient.T @ x`. oneDNN copies a transposed left operand, so use the narrower."""
    if _should_use_onednn(x, output_gradient.shape[1]):
        return linear(x.T, output_gradient.T).T
    return output_gradient.T @ x


def _should_use_onednn(x: Tensor, output_size: int) -> bool:
    is_supported = (
        ONEDNN and _is_eager_cpu_float32(x) and not torch.is_autocast_enabled("cpu") and x.dim() > 1
    )
    return is_supported and x.numel() * output_size > ONEDNN_MULTIPLICATION_THRESHOLD


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        if not weight.T.is_contiguous():  # any other strides would select oneDNN's slow reference kernel
            weight = weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_input_gradient, needs_weight_gradient, needs_bias_gradient = ctx.needs_input_grad
        return (
            linear(output_gradient, weight.T) if needs_input_gradient else None,
            compute_weight_gradient(output_gradient, x) if needs_weight_gradient else None,
            output_gradient.sum(0) if needs_bias_gradient else None,
        )


def tanh(x: Tensor) -> Tensor:
    """Compute tanh from the sigmoid with AVX2, where MKL's tanh is four times slower.

    With autograd, the additional operations would cancel the saving.
    """
    if is_avx2_float32(x) and not x.requires_grad:
        return (2 * x).sigmoid_().mul_(2).sub_(1)
    return x.tanh()


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def replace_linear_layers(model: nn.Module) -> None:
    """Convert the `nn.Linear` layers of a third-party `model` to `Linear`, in place."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


class Dropout(nn.Dropout):
    """Samples its CPU mask from NumPy's raw bits, 20 times faster than torch's element-wise sampling."""

    rng: np.random.Generator | None = None  # set by the trainer; if None, this is `nn.Dropout`

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and self.rng and x.is_cpu):
            return super().forward(x)
        uint64_count = (x.numel() + 3) // 4
        samples = self.rng.bit_generator.random_raw(uint64_count).view(np.uint16)[: x.numel()]
        keep_flags = (samples >= round(self.p * 2**16)).view(np.uint8)
        keep_mask = torch.from_numpy(keep_flags).view(x.shape)
        return x * keep_mask.to(x.dtype).div_(1 - self.p)
