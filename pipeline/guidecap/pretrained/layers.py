"""Frozen layers of a pretrained network, and their LoRA adapters (Hu et al., 2021).

A frozen weight is a non-persistent buffer: it moves with the network, but is neither trained nor saved.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guidecap.compute.kernels import linear
from guidecap.pretrained.weights import WeightReader

LORA_SCALE = 2  # alpha / rank


class FrozenModule(nn.Module):
    def register_frozen(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)


class LayerNorm(FrozenModule):
    weight: Tensor
    bias: Tensor

    def __init__(self, reader: WeightReader, name: str, width: int, epsilon: float) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.register_frozen(
            weight=reader.read_tensor(f"{name}.weight", width), bias=reader.read_tensor(f"{name}.bias", width)
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


class Adapter(nn.Module):
    """The two factors of one projection's update, under peft's `state_dict` keys and initialization."""

    def __init__(self, input_width: int, output_width: int, rank: int) -> None:
        super().__init__()
        self.lora_A = nn.ModuleDict({"default": nn.Linear(input_width, rank, bias=False)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(rank, output_width, bias=False)})
        nn.init.zeros_(self.get_factors()[1])

    def get_factors(self) -> tuple[Tensor, Tensor]:
        """Return A, with shape (rank, input_width), and B, with shape (output_width, rank)."""
        (down_projection,) = self.lora_A.parameters()
        (up_projection,) = self.lora_B.parameters()
        return down_projection, up_projection


class FusedLinear(FrozenModule):
    """One or more projections of the same input, computed as one product with concatenated outputs."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, reader: WeightReader, input_width: int, output_widths: Mapping[str, int], has_bias: bool = False
    ) -> None:
        """The keys of `output_widths` are the projections' module names in the checkpoint."""
        super().__init__()
        self.output_widths = output_widths
        self.adapters: list[Adapter] = []  # not submodules: their owner registers them under stored names

        def read_concatenated(suffix: str, *trailing_shape: int) -> Tensor:
            tensors = [
                reader.read_tensor(f"{name}.{suffix}", output_width, *trailing_shape)
                for name, output_width in output_widths.items()
            ]
            return torch.cat(tensors) if len(tensors) > 1 else tensors[0]  # one tensor stays memory-mapped

        self.register_frozen(
            weight=read_concatenated("weight", input_width),
            bias=read_concatenated("bias") if has_bias else None,
        )

    def add_adapters(self, rank: int) -> dict[str, Adapter]:
        input_width = self.weight.shape[1]
        self.adapters = [Adapter(input_width, width, rank) for width in self.output_widths.values()]
        return dict(zip(self.output_widths, self.adapters, strict=True))

    def get_adapter_weights(self) -> dict[str, tuple[Tensor, Tensor]]:
        return dict(zip(self.output_widths, map(Adapter.get_factors, self.adapters), strict=False))

    @torch.no_grad()
    def merge_adapters(self) -> None:
        """Add the updates to `weight`, in place. The memory map of a checkpoint is copy-on-write."""
        blocks = self.weight.split(list(self.output_widths.values()))
        for block, adapter in zip(blocks, self.adapters, strict=False):
            down_projection, up_projection = adapter.get_factors()
            block.addmm_(up_projection, down_projection, alpha=LORA_SCALE)
        self.adapters = []

    def forward(self, x: Tensor) -> Tensor:
        output = linear(x, self.weight, self.bias)
        if not self.adapters:
            return output
        down_projections, up_projections = zip(*map(Adapter.get_factors, self.adapters), strict=True)
        low_rank = F.linear(x.flatten(0, -2), torch.cat(down_projections))
        up_projection = torch.block_diag(*up_projections)
        return torch.addmm(output.flatten(0, -2), low_rank, up_projection.T, alpha=LORA_SCALE).view_as(output)
