import torch
from pydantic import Field
from torch import Tensor, nn

from guidecap.decoders.recurrent import RecurrentDecoder, RecurrentParams, Sizes, State


class GruParams(RecurrentParams):
    output_dropout: float = Field(ge=0, lt=1)


class Model(RecurrentDecoder):
    """A GRU that starts from the image and reads the guide at every step."""

    schema = GruParams

    def __init__(self, params: GruParams, sizes: Sizes) -> None:
        super().__init__(params, sizes)
        self.gru = nn.GRUCell(params.hidden + self.guide_width, params.hidden)
        self.head = nn.Sequential(nn.LayerNorm(params.hidden), nn.Dropout(params.output_dropout))

    def first_state(self, image: Tensor, guide: Tensor) -> State:
        hidden = image.tanh()  # (B, H)
        return self.head(hidden), hidden, guide

    def advance(self, word: Tensor, state: State) -> State:
        _, hidden, guide = state
        hidden = self.gru(torch.cat([word, guide], dim=1), hidden)
        return self.head(hidden), hidden, guide  # the output layer reads the first
