"""The decoders that are trained from scratch, as an encoder graph and a graph for one decoding step.

A state is a flat tuple of tensors. The encoder returns the first one, and each step returns the next.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guidecap.decoders.inputs import ImageInputs
from guidecap.decoders.interface import Decoder
from guidecap.decoders.models import transformer
from guidecap.decoders.recurrent import RecurrentDecoder, State
from guidecap.export.image_graphs import ImageInputsGraph
from guidecap.export.onnx_files import create_example_image
from guidecap.export.source import ExportSource
from guidecap.images.networks import Preprocessing

CACHE_AXES = {3: "cache_length"}


@dataclass(frozen=True)
class Graphs:
    encoder: nn.Module  # (*images, [context_ids]) -> state
    decoder: nn.Module  # (token_id, *state) -> (logits, *state)
    images: dict[str, Preprocessing]  # by input name
    example_state: State  # each dynamic axis has at least 2 elements, or tracing would fix its size
    state_axes: list[dict[int, str]]  # the dynamic axes of each tensor of a state


class StackedCache:
    """Keys and values in one tensor, with shape (layers, 2, heads, tokens, head width)."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.updated_layers: list[Tensor] = []

    def update(self, key: Tensor, value: Tensor, layer_index: int, **_: Any) -> tuple[Tensor, Tensor]:
        """Append tokens, as transformers' caches do. All shapes are (1, heads, tokens, head width)."""
        layer = torch.cat([self.tensor[layer_index], torch.cat([key, value])], 2)
        self.updated_layers.append(layer)
        return layer[:1], layer[1:]


class RecurrentMember(nn.Module):
    def __init__(self, decoder: RecurrentDecoder) -> None:
        super().__init__()
        self.decoder = decoder

    def start(self, images: ImageInputs) -> State:
        return self.decoder.start(images)

    def step(self, token_id: Tensor, state: State) -> tuple[Tensor, State]:
        state = self.decoder.advance(self.decoder.word_input(self.decoder.embedding(token_id)), state)
        return self.decoder.output(state[0]), state


class TransformerMember(nn.Module):
    """The state is the image's context, the grid's keys and values, and the cache of the caption."""

    def __init__(self, decoder: transformer.Model) -> None:
        super().__init__()
        self.decoder = decoder

    def start(self, images: ImageInputs) -> State:
        context, layer_tensors = self.decoder._encode_images(images)
        grid_cache = torch.stack(list(layer_tensors))[:, :, 0]
        return context, grid_cache, grid_cache[:, :, :, :0]

    def step(self, token_id: Tensor, state: State) -> tuple[Tensor, State]:
        context, grid_cache, cache = state
        layout: Any = SingleTokenLayout(cache)
        encoded_images = transformer.EncodedImages(context, grid_cache[:, :, None].unbind())
        hidden_states, _ = self.decoder._run_layers(token_id, layout, encoded_images)
        next_state = (context, grid_cache, torch.stack(layout.cache.updated_layers))
        return self.decoder._compute_logits(hidden_states), next_state


class SingleTokenLayout:
    """An `AttentionLayout` for one new token of one image, which needs no slots and no mask."""

    def __init__(self, cache: Tensor) -> None:
        self.cache = StackedCache(cache)
        self.positions = torch.full((1,), cache.shape[3])
        self.image_indices = torch.zeros(1, dtype=torch.long)

    def compute_self_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        keys, values = self.cache.update(key[:, :, None], value[:, :, None], layer_index)
        return self.compute_cross_attention(query, keys, values, scale)[0]

    def compute_cross_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float
    ) -> tuple[Tensor, None]:
        return F.scaled_dot_product_attention(query[:, :, None], keys, values, scale=scale)[:, :, 0], None


def find_member_class(decoder: Decoder) -> type[nn.Module] | None:
    """Return the module that can trace `decoder`. A custom class qualifies if it inherits `step`."""
    if type(decoder).step is RecurrentDecoder.step:
        return RecurrentMember
    return TransformerMember if type(decoder).step is transformer.Model.step else None


class EncoderGraph(nn.Module):
    def __init__(self, image_graph: ImageInputsGraph, members: Any) -> None:
        super().__init__()
        self.image_graph = image_graph
        self.members = members

    def forward(self, image: Tensor) -> State:
        inputs = self.image_graph(image)
        return tuple(tensor.clone() for member in self.members for tensor in member.start(inputs))


class StepGraph(nn.Module):
    """The logits are the logarithm of the mean of the members' probabilities, as in `Ensemble`."""

    def __init__(self, members: Any) -> None:
        super().__init__()
        self.members = members

    def forward(self, token_id: Tensor, *state: Tensor) -> State:
        state_size = len(state) // len(self.members)
        log_probabilities = []
        next_state: list[Tensor] = []
        for index, member in enumerate(self.members):
            logits, member_state = member.step(token_id, state[index * state_size : (index + 1) * state_size])
            log_probabilities.append(logits.log_softmax(1))
            next_state += (tensor.clone() for tensor in member_state)
        return torch.cat(log_probabilities).logsumexp(0) - math.log(len(self.members)), *next_state


@torch.no_grad()
def build_decoder_graphs(source: ExportSource) -> Graphs:
    member_class = find_member_class(source.model.members[0])
    assert member_class
    members = nn.ModuleList(map(member_class, source.model.members)).eval()
    image_graph = ImageInputsGraph(source)
    encoder = EncoderGraph(image_graph, members)
    decoder = StepGraph(members)
    state = first_state = encoder(create_example_image(image_graph.preprocessing))
    for _ in range(2):
        _, *state = decoder(torch.zeros(1, dtype=torch.long), *state)
    state_axes = [
        {} if tensor.shape == first_tensor.shape else CACHE_AXES
        for tensor, first_tensor in zip(state, first_state, strict=True)
    ]
    return Graphs(encoder, decoder, {"image": image_graph.preprocessing}, tuple(state), state_axes)
