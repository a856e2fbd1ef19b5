"""The guided LSTM of Jia et al. (eq. 10-14). Without a guide it is their baseline LSTM (eq. 1-5).

The gates have biases, unlike the paper's equations and like NeuralTalk, the code that the paper used.
"""

import torch
from torch import Tensor, nn

from guidecap.compute.kernels import Linear, tanh
from guidecap.decoders.fused.glstm import FusedGlstm
from guidecap.decoders.recurrent import RecurrentDecoder, RecurrentParams, Sizes, State


class Model(RecurrentDecoder):
    """The state is (hidden, cell, guide input).

    Each projection has four blocks: the input gate, the forget gate, the output gate and the candidate.
    """

    def __init__(self, params: RecurrentParams, sizes: Sizes) -> None:
        super().__init__(params, sizes)
        self.word_input = Linear(params.hidden, 4 * params.hidden, bias=False)
        self.recurrent = Linear(params.hidden, 4 * params.hidden, bias=False)
        self.guide = Linear(self.guide_width, 4 * params.hidden, bias=False) if self.guide_width else None
        self.bias = nn.Parameter(torch.zeros(4 * params.hidden))

    def first_state(self, image: Tensor, guide: Tensor) -> State:
        """Feed the image like a token, with no prediction. The guide's term is constant over the steps."""
        bias = self.bias.to(image.dtype)
        guide_input = self.guide(guide) + bias if self.guide else bias.expand(len(image), -1)
        hidden, cell = _apply_cell(self.word_input(image) + guide_input, torch.zeros_like(image))
        return hidden, cell, guide_input

    def advance(self, word: Tensor, state: State) -> State:
        hidden, cell, guide_input = state
        hidden, cell = _apply_cell(self.recurrent(hidden).add_(word).add_(guide_input), cell)
        return hidden, cell, guide_input

    def fused_unroll(self, word_inputs: Tensor, batch_sizes: list[int], state: State) -> Tensor:
        return FusedGlstm.apply(batch_sizes, word_inputs, self.recurrent.weight.to(word_inputs.dtype), *state)


def _apply_cell(preactivations: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Return the next hidden state and cell. `preactivations` has shape (rows, 4 * hidden)."""
    gate_logits, candidate = preactivations.split(3 * cell.shape[1], dim=1)
    input_gate, forget_gate, output_gate = gate_logits.sigmoid().chunk(3, dim=1)
    cell = torch.addcmul(forget_gate * cell, input_gate, tanh(candidate))
    return output_gate * cell, cell  # no tanh on the cell, unlike nn.LSTM
