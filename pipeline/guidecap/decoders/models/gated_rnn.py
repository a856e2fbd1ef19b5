"""The deep RNN whose image input passes through a memory gate (arXiv 1602.01895, eq. 4).

The paper uses one symbol for the weights of all layers. Here each layer has separate weights.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from guidecap.compute.kernels import Linear
from guidecap.decoders.fused.gated_rnn import FusedGatedRnn
from guidecap.decoders.recurrent import RecurrentDecoder, RecurrentParams, Sizes, State


class GatedRnnParams(RecurrentParams):
    guide: Literal["none"]
    depth: int = Field(ge=1, le=16)
    image: Literal["gated", "always", "first"]  # the ablations: without a gate, and at the first step only


class Model(RecurrentDecoder):
    """The state is (output of the last layer, image)."""

    schema = GatedRnnParams

    def __init__(self, params: GatedRnnParams, sizes: Sizes) -> None:
        super().__init__(params, sizes)
        self.image_mode = params.image
        hidden_size = params.hidden
        self.word_input = Linear(hidden_size, hidden_size, bias=False)
        # The first layer and the gate have the same input, so they share one matrix product.
        first_layer = Linear(hidden_size, 2 * hidden_size if self.image_mode == "gated" else hidden_size)
        upper_layers = [Linear(hidden_size, hidden_size) for _ in range(params.depth - 1)]
        self.layers = nn.ModuleList([first_layer, *upper_layers])

    def first_state(self, image: Tensor, guide: Tensor) -> State:
        return torch.zeros_like(image), image

    def advance(self, word: Tensor, state: State) -> State:
        hidden, image = state
        first_layer, *upper_layers = self.layers
        recurrent_input, gate_logits = first_layer(hidden).tensor_split([hidden.shape[1]], dim=1)
        preactivations = word + recurrent_input
        image_input = gate_logits.sigmoid() * image if self.image_mode == "gated" else image
        hidden = preactivations.add_(image_input).relu_()
        for layer in upper_layers:
            hidden = layer(hidden).relu()
        return hidden, torch.zeros_like(image) if self.image_mode == "first" else image

    def fused_unroll(self, word_inputs: Tensor, batch_sizes: list[int], state: State) -> Tensor:
        if self.image_mode != "gated":
            return self.unroll(word_inputs, batch_sizes, state)
        parameters = [parameter.to(word_inputs.dtype) for parameter in self.layers.parameters()]
        return FusedGatedRnn.apply(batch_sizes, word_inputs, *state, *parameters)
