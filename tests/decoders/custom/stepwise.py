"""A minimal decoder, which implements only `start` and `step`."""

from torch import nn

from guidecap.decoders.interface import Decoder


class Model(Decoder):
    def __init__(self, params, sizes):
        super().__init__(params, sizes)
        self.image_projection = nn.Linear(sizes.features, 32)
        self.token_embedding = nn.Embedding(sizes.words, 32)
        self.cell = nn.GRUCell(32, 32)
        self.output = nn.Sequential(nn.LayerNorm(32), nn.Dropout(0.2), nn.Linear(32, sizes.words))

    def start(self, images):
        return self.image_projection(images.features)

    def step(self, tokens, parents, cache):
        hidden = self.cell(self.token_embedding(tokens), cache[parents])
        return self.output(hidden), hidden
