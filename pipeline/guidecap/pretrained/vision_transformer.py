"""The layers of SigLIP's Transformer, which is also SmolVLM's vision encoder."""

import math
from typing import Literal

from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional as F

from guidecap.pretrained.layers import FrozenModule, FusedLinear, LayerNorm
from guidecap.pretrained.weights import WeightReader


class EncoderConfig(BaseModel):
    """`vision_config` in config.json, which may omit a value that equals transformers' default."""

    hidden_size: int = 1152
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    image_size: int = 224
    patch_size: int = 32
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class PatchEmbedding(FrozenModule):
    weight: Tensor
    bias: Tensor
    positions: Tensor

    def __init__(self, reader: WeightReader, name: str, config: EncoderConfig, image_size: int) -> None:
        super().__init__()
        width = config.hidden_size
        patch_size = config.patch_size
        table_side = config.image_size // patch_size
        table = reader.read_tensor(f"{name}.position_embedding.weight", table_side**2, width)
        self.register_frozen(
            weight=reader.read_tensor(f"{name}.patch_embedding.weight", width, 3, patch_size, patch_size),
            bias=reader.read_tensor(f"{name}.patch_embedding.bias", width),
            positions=resize_positions(table, image_size // patch_size),
        )

    def forward(self, pixels: Tensor) -> Tensor:
        """Convert the shape (batch_size, 3, height, width) to (batch_size, patches, hidden_size)."""
        feature_map = F.conv2d(pixels, self.weight, self.bias, stride=self.weight.shape[2:])
        return feature_map.flatten(2).mT + self.positions


def resize_positions(table: Tensor, patch_side: int) -> Tensor:
    """Interpolate a square position table, (table_side ** 2, width), to (patch_side ** 2, width) in float32.

    Idefics3 would take the nearest rows instead, which costs more loss on val.
    """
    table_side = math.isqrt(len(table))
    position_map = table.float().T.reshape(1, -1, table_side, table_side)
    return F.interpolate(position_map, patch_side, mode="bilinear")[0].flatten(1).T.contiguous()


class FeedForward(nn.Module):
    def __init__(self, reader: WeightReader, name: str, config: EncoderConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.expansion = FusedLinear(reader, width, {f"{name}.fc1": config.intermediate_size}, has_bias=True)
        self.projection = FusedLinear(reader, config.intermediate_size, {f"{name}.fc2": width}, has_bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.projection(F.gelu(self.expansion(x), approximate="tanh"))


class EncoderLayer(nn.Module):
    def __init__(self, reader: WeightReader, name: str, config: EncoderConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.head_count = config.num_attention_heads
        self.attention_norm = LayerNorm(reader, f"{name}.layer_norm1", width, config.layer_norm_eps)
        # Not fused: with hundreds of rows that gains nothing, and it would copy the memory-mapped weights.
        self.query, self.key, self.value, self.output = (
            FusedLinear(reader, width, {f"{name}.self_attn.{projection}_proj": width}, has_bias=True)
            for projection in ("q", "k", "v", "out")
        )
        self.feed_forward_norm = LayerNorm(reader, f"{name}.layer_norm2", width, config.layer_norm_eps)
        self.feed_forward = FeedForward(reader, f"{name}.mlp", config)

    def forward(self, hidden_states: Tensor) -> Tensor:
        """The input and the result have shape (batch_size, tokens, hidden_size)."""
        x = self.attention_norm(hidden_states)
        attended = compute_attention(self.query(x), self.key(x), self.value(x), self.head_count)
        hidden_states = hidden_states + self.output(attended)
        return hidden_states + self.feed_forward(self.feed_forward_norm(hidden_states))


def compute_attention(query: Tensor, key: Tensor, value: Tensor, head_count: int) -> Tensor:
    """The inputs and the result have shape (batch_size, tokens, hidden_size)."""
    query, key, value = (x.unflatten(2, (head_count, -1)).transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


def build_layers(reader: WeightReader, name: str, config: EncoderConfig, indices: range) -> nn.Sequential:
    return nn.Sequential(
        *(EncoderLayer(reader, f"{name}.encoder.layers.{index}", config) for index in indices)
    )
