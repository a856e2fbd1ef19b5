"""A small Transformer (Vaswani et al., 2017) that attends over the backbone's grid, trained from scratch.

The backbone serves as its encoder, and its layers are pre-norm. As in the gLSTM, the image's pooled features
and its guide are added to every token.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from guidecap.compute.kernels import Dropout, Linear, linear
from guidecap.decoders.inputs import Batch, ImageInputs, Sizes
from guidecap.decoders.interface import Decoder, GridParams, Setup
from guidecap.decoders.prefix_attention import AttentionLayout, KeyValueCache, build_step_layout
from guidecap.decoders.requirements import Requirements

INITIAL_WEIGHT_STD = 0.02


class TransformerParams(GridParams):
    hidden: int = Field(ge=2, le=4096, multiple_of=2)
    inner: int = Field(ge=1, le=16384)
    depth: int = Field(ge=1, le=24)
    heads: int = Field(ge=1, le=64)

    @model_validator(mode="after")
    def _validate_head_count(self) -> Self:
        if self.hidden % self.heads:
            raise ValueError(f"hidden is {self.hidden}, but it should be a multiple of heads, {self.heads}")
        return self


class EncodedImages(NamedTuple):
    """The tensors that are computed once per image, for all of its captions or beams."""

    context: Tensor  # (images, hidden)
    keys_and_values: Sequence[Tensor]  # of each layer, (2, images, heads, grid tokens, head width)


type Cache = tuple[EncodedImages, KeyValueCache]


class DecoderLayer(nn.Module):
    def __init__(self, params: TransformerParams, layer_index: int) -> None:
        super().__init__()
        hidden_size = params.hidden
        self.head_count = params.heads
        self.layer_index = layer_index
        self.attention_scale = (hidden_size / params.heads) ** -0.5
        self.norms = nn.ModuleList(nn.LayerNorm(hidden_size) for _ in range(3))
        self.self_attention_qkv = Linear(hidden_size, 3 * hidden_size)
        self.self_attention_output = Linear(hidden_size, hidden_size)
        self.cross_attention_query = Linear(hidden_size, hidden_size)
        self.cross_attention_output = Linear(hidden_size, hidden_size)
        self.cross_attention_key_value = Linear(hidden_size, 2 * hidden_size)
        self.up_projection = Linear(hidden_size, params.inner)
        self.down_projection = Linear(params.inner, hidden_size)
        self.dropout = Dropout(0.0)

    def project_keys_and_values(self, grid: Tensor) -> Tensor:
        """Map `grid`, (images, grid tokens, hidden), to (2, images, heads, grid tokens, head width)."""
        keys_and_values = self.cross_attention_key_value(grid).unflatten(2, (2, self.head_count, -1))
        return keys_and_values.permute(2, 0, 3, 1, 4).contiguous()

    def forward(
        self, hidden_states: Tensor, layout: AttentionLayout, grid_keys_and_values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the next hidden states, (tokens, hidden), and the cross-attention weights."""
        qkv = self.self_attention_qkv(self.norms[0](hidden_states))
        query, key, value = qkv.unflatten(1, (3, self.head_count, -1)).unbind(1)
        attended = layout.compute_self_attention(self.layer_index, query, key, value, self.attention_scale)
        hidden_states = hidden_states + self.dropout(self.self_attention_output(attended.flatten(1)))

        query = self.cross_attention_query(self.norms[1](hidden_states)).unflatten(1, (self.head_count, -1))
        grid_keys, grid_values = grid_keys_and_values
        attended, attention_weights = layout.compute_cross_attention(
            query, grid_keys, grid_values, self.attention_scale
        )
        hidden_states = hidden_states + self.dropout(self.cross_attention_output(attended.flatten(1)))

        inner_states = F.gelu(self.up_projection(self.norms[2](hidden_states)))
        return hidden_states + self.dropout(self.down_projection(inner_states)), attention_weights


class Model(Decoder[Cache]):
    schema = TransformerParams
    default_dropout = 0.2
    renamed_attributes: ClassVar[Mapping[str, str]] = {  # from the names in captioner format 4
        "context": "context_projection",
        "grid": "grid_projection",
        "places": "grid_position_embedding",
        "norm": "output_norm",
        "scales": "input_scales",
        "words_in": "self_attention_qkv",
        "words_out": "self_attention_output",
        "picture_in": "cross_attention_query",
        "picture_out": "cross_attention_output",
        "memory": "cross_attention_key_value",
        "up": "up_projection",
        "down": "down_projection",
    }
    feature_mean: Tensor
    grid_mean: Tensor
    input_scales: Tensor  # (3,) of the features, the grid and the guide

    @classmethod
    def declare_requirements(cls, params: TransformerParams) -> Requirements:
        return Requirements(grid_side=params.grid, reinforce_epochs=2)

    def __init__(self, params: TransformerParams, sizes: Sizes) -> None:
        super().__init__(params, sizes)
        self.hidden_size = params.hidden
        self.is_guided_by_image = params.guide == "image"
        guide_width = sizes.features if self.is_guided_by_image else sizes.guide
        self.context_projection = Linear(sizes.features + guide_width, params.hidden)
        self.context_norm = nn.LayerNorm(params.hidden)
        self.grid_projection = Linear(sizes.grid_width, params.hidden)
        self.grid_norm = nn.LayerNorm(params.hidden)
        self.grid_position_embedding = nn.Parameter(torch.zeros(sizes.grid_tokens, params.hidden))
        self.embedding = nn.Embedding(sizes.words, params.hidden)
        self.output_norm = nn.LayerNorm(params.hidden)
        self.layers: Any = nn.ModuleList(DecoderLayer(params, index) for index in range(params.depth))
        self.output_bias = nn.Parameter(torch.zeros(sizes.words))  # the output weight is tied to `embedding`
        self.dropout = Dropout(0.0)
        self.register_buffer("feature_mean", torch.zeros(sizes.features))
        self.register_buffer("grid_mean", torch.zeros(sizes.grid_width))
        self.register_buffer("input_scales", torch.ones(3))

    def initialise(self, setup: Setup) -> None:
        for name, weight in self.named_parameters():
            if "bias" in name:
                weight.zero_()
            elif weight.dim() > 1 and setup.init_range:
                weight.uniform_(-setup.init_range, setup.init_range)
            elif weight.dim() > 1:
                weight.normal_(std=INITIAL_WEIGHT_STD)
        for module in self.modules():
            if isinstance(module, Dropout):
                module.p = setup.dropout
        # The context gets the magnitude of a token embedding. A larger one would dominate their sum.
        self.context_norm.weight.fill_(INITIAL_WEIGHT_STD * self.hidden_size**0.5)
        self.output_bias.copy_(setup.compute_token_prior())
        feature_mean, feature_scale = setup.compute_feature_statistics()
        grid_mean, grid_scale = setup.compute_grid_statistics()
        self.feature_mean.copy_(feature_mean)
        self.grid_mean.copy_(grid_mean)
        self.input_scales.copy_(torch.tensor([feature_scale, grid_scale, setup.guide_scale]))

    def start(self, images: ImageInputs) -> Cache:
        encoded_images = self._encode_images(images)
        image_indices = torch.arange(len(images.features), device=images.features.device)
        grid_keys = encoded_images.keys_and_values[0][0]
        empty_slots = grid_keys.transpose(1, 2)[:, :0]  # (images, 0, heads, head width)
        layer_caches = dict.fromkeys(range(len(self.layers)), (empty_slots, empty_slots))
        attention_mask = image_indices.new_zeros(len(image_indices), 0, dtype=torch.bool)
        return encoded_images, KeyValueCache(layer_caches, image_indices, attention_mask, sequence_length=0)

    def step(self, tokens: Tensor, parents: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        encoded_images, kv_cache = cache
        layout = build_step_layout(kv_cache.select_rows(parents))
        hidden_states, _ = self._run_layers(tokens, layout, encoded_images)
        next_kv_cache = layout.build_cache(kv_cache.sequence_length + 1)
        return self._compute_logits(hidden_states), (encoded_images, next_kv_cache)

    def forward(self, images: ImageInputs, batch: Batch) -> Tensor:
        layout = _build_batch_layout(images, batch)
        hidden_states, _ = self._run_layers(batch.tokens, layout, self._encode_images(images))
        return self._compute_logits(hidden_states)

    def attention(self, images: ImageInputs, batch: Batch) -> Tensor:
        """Return the cross-attention weights, averaged over the layers and then over the heads."""
        layout = _build_batch_layout(images, batch)
        _, layer_weights = self._run_layers(batch.tokens, layout, self._encode_images(images))
        return layout.flatten_slots(torch.stack(layer_weights).mean(0).mean(1))

    def _encode_images(self, images: ImageInputs) -> EncodedImages:
        assert images.grid is not None
        feature_scale, grid_scale, guide_scale = self.input_scales
        features = (images.features - self.feature_mean) * feature_scale
        guides = F.normalize(features if self.is_guided_by_image else images.guides) * guide_scale
        grid = self.grid_projection((images.grid - self.grid_mean).mul_(grid_scale))
        grid = self.dropout(self.grid_norm(grid + self.grid_position_embedding))
        context_input = self.dropout(torch.cat([features, guides], 1))
        context = self.context_norm(self.context_projection(context_input))
        return EncodedImages(context, [layer.project_keys_and_values(grid) for layer in self.layers])

    def _run_layers(
        self, tokens: Tensor, layout: AttentionLayout, encoded_images: EncodedImages
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the last layer's hidden states, and each layer's cross-attention weights."""
        embeddings = self.embedding(tokens) * self.hidden_size**0.5
        embeddings = embeddings + _encode_positions(layout.positions, self.hidden_size)
        context = encoded_images.context.index_select(0, layout.image_indices)
        hidden_states = self.dropout(embeddings + context)
        layer_weights = []
        for layer, keys_and_values in zip(self.layers, encoded_images.keys_and_values, strict=True):
            hidden_states, attention_weights = layer(hidden_states, layout, keys_and_values)
            layer_weights.append(attention_weights)
        return hidden_states, layer_weights

    def _compute_logits(self, hidden_states: Tensor) -> Tensor:
        return linear(self.dropout(self.output_norm(hidden_states)), self.embedding.weight, self.output_bias)


def _build_batch_layout(images: ImageInputs, batch: Batch) -> AttentionLayout:
    return AttentionLayout(len(images.features), batch.image[batch.sentence], batch.sentence, batch.step)


def _encode_positions(positions: Tensor, width: int) -> Tensor:
    """Return sinusoidal position encodings, which unlike learned ones do not limit the caption length."""
    frequencies = 1000 ** (-torch.arange(0, width, 2, device=positions.device) / width)
    angles = positions[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1) / 2
