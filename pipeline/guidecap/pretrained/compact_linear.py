"""A frozen linear layer that stores a 16-bit weight and computes in float32, for half the memory."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class CompactLinear(nn.Linear):
    weight_bits: Tensor  # int16, so that `Module.float` leaves it as it is
    stored_dtype: torch.dtype

    @classmethod
    def convert_layer(cls, layer: Any) -> None:
        """Convert an `nn.Linear` with a 16-bit weight, in place."""
        weight = layer.weight.detach()
        del layer.weight
        layer.register_buffer("weight_bits", weight.view(torch.int16), persistent=False)
        layer.stored_dtype = weight.dtype
        layer.__class__ = cls

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.weight_bits.view(self.stored_dtype).float()

    def forward(self, x: Tensor) -> Tensor:
        output = _FrozenProduct.apply(x, self.weight_bits.view(self.stored_dtype))
        return output if self.bias is None else output + self.bias


class _FrozenProduct(torch.autograd.Function):
    """Saves the 16-bit weight for the backward pass, where autograd would save its float32 copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return F.linear(x, weight if torch.is_autocast_enabled(x.device.type) else weight.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        return output_gradient @ ctx.weight.to(output_gradient.dtype), None
