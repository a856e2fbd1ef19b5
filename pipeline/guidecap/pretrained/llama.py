"""The layers of a Llama language model (Touvron et al., 2023), on a flat sequence of tokens."""

from typing import Literal, Protocol

import torch
from pydantic import AliasChoices, AliasPath, BaseModel, Field
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint as run_with_recompute

from guidecap.pretrained.layers import FrozenModule, FusedLinear
from guidecap.pretrained.weights import WeightReader

# About 2 GB of activations. With more tokens, the backward pass recomputes them layer by layer.
MAX_TOKENS_WITHOUT_RECOMPUTE = 1500


class LlamaConfig(BaseModel):
    """`text_config` in config.json, with transformers' defaults. A `Literal` has the implemented values."""

    model_type: Literal["llama"] = "llama"
    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    # transformers 5 writes `rope_parameters`, and transformers 4 wrote `rope_theta` and `rope_scaling`.
    rope_theta: float = Field(
        10_000, validation_alias=AliasChoices(AliasPath("rope_parameters", "rope_theta"), "rope_theta")
    )
    rope_type: Literal["default"] | None = Field(
        None, validation_alias=AliasChoices(AliasPath("rope_parameters", "rope_type"), "rope_scaling")
    )

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class Layout(Protocol):
    """Which tokens each token attends to, and the cache of their keys and values."""

    positions: Tensor  # (tokens,)

    def compute_self_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        """The inputs and the result have shape (tokens, heads, head width)."""


class RmsNorm(FrozenModule):
    weight: Tensor

    def __init__(self, reader: WeightReader, name: str, config: LlamaConfig) -> None:
        super().__init__()
        self.epsilon = config.rms_norm_eps
        self.register_frozen(weight=reader.read_tensor(f"{name}.weight", config.hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight, self.epsilon)


class DecoderLayer(nn.Module):
    def __init__(self, reader: WeightReader, name: str, config: LlamaConfig, layer_index: int) -> None:
        super().__init__()
        self.layer_index = layer_index
        self.head_width = config.head_width
        self.query_head_count = config.num_attention_heads
        self.key_head_count = config.num_key_value_heads or config.num_attention_heads
        width = config.hidden_size
        query_width = self.query_head_count * self.head_width
        key_width = self.key_head_count * self.head_width
        attention_widths = {
            f"{name}.self_attn.q_proj": query_width,
            f"{name}.self_attn.k_proj": key_width,
            f"{name}.self_attn.v_proj": key_width,
        }
        gate_widths = dict.fromkeys(
            [f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj"], config.intermediate_size
        )
        self.attention_norm = RmsNorm(reader, f"{name}.input_layernorm", config)
        self.attention_input = FusedLinear(reader, width, attention_widths)
        self.attention_output = FusedLinear(reader, query_width, {f"{name}.self_attn.o_proj": width})
        self.feed_forward_norm = RmsNorm(reader, f"{name}.post_attention_layernorm", config)
        self.feed_forward_input = FusedLinear(reader, width, gate_widths)
        self.feed_forward_output = FusedLinear(
            reader, config.intermediate_size, {f"{name}.mlp.down_proj": width}
        )

    def forward(self, hidden_states: Tensor, cosines: Tensor, signed_sines: Tensor, layout: Layout) -> Tensor:
        heads = self.attention_input(self.attention_norm(hidden_states)).unflatten(1, (-1, self.head_width))
        unrotated, value = heads.split([self.query_head_count + self.key_head_count, self.key_head_count], 1)
        rotated = torch.addcmul(unrotated * cosines, unrotated.roll(self.head_width // 2, 2), signed_sines)
        query, key = rotated.split([self.query_head_count, self.key_head_count], 1)
        attended = layout.compute_self_attention(self.layer_index, query, key, value, self.head_width**-0.5)
        hidden_states = hidden_states + self.attention_output(attended.flatten(1))
        gate, signal = self.feed_forward_input(self.feed_forward_norm(hidden_states)).chunk(2, 1)
        return hidden_states + self.feed_forward_output(F.silu(gate) * signal)


class Llama(FrozenModule):
    """The layers between the token embeddings and the final normalization, which is `output_norm`."""

    frequencies: Tensor  # (head width / 2,) of the rotary position embedding, in radians per token

    def __init__(self, reader: WeightReader, name: str, config: LlamaConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            DecoderLayer(reader, f"{name}.layers.{index}", config, index)
            for index in range(config.num_hidden_layers)
        )
        self.output_norm = RmsNorm(reader, f"{name}.norm", config)
        exponents = torch.arange(0, config.head_width, 2) / config.head_width
        self.register_frozen(frequencies=1 / config.rope_theta**exponents)

    def forward(self, hidden_states: Tensor, layout: Layout) -> Tensor:
        """The input and the result have shape (tokens, hidden_size)."""
        angles = layout.positions[:, None, None] * self.frequencies
        sines = angles.sin()
        arguments = (angles.cos().repeat(1, 1, 2), torch.cat([-sines, sines], 2), layout)
        should_recompute = len(hidden_states) > MAX_TOKENS_WITHOUT_RECOMPUTE and torch.is_grad_enabled()
        for layer in self.layers:
            if should_recompute:
                hidden_states = run_with_recompute(layer, hidden_states, *arguments, use_reentrant=False)
            else:
                hidden_states = layer(hidden_states, *arguments)
        return hidden_states
