"""A non-recurrent decoder that imports only the interface: torch's layers, 3-D inputs and tied weights."""

import torch
from torch import nn

from guidecap.decoders.interface import Decoder

WIDTH = 32


class Model(Decoder):
    def __init__(self, params, sizes):
        super().__init__(params, sizes)
        self.image_projection = nn.Sequential(nn.Linear(sizes.features, WIDTH), nn.BatchNorm1d(WIDTH))
        self.token_embedding = nn.Embedding(sizes.words, WIDTH)
        self.position_embedding = nn.Embedding(40, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0.1, batch_first=True)
        self.output = nn.Linear(WIDTH, sizes.words)
        self.token_embedding.weight = self.output.weight
        self.unused = nn.Linear(2, 2)

    def compute_logits(self, image, tokens):
        length = tokens.shape[1]
        embeddings = image[:, None] + self.token_embedding(tokens) + self.position_embedding.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        return self.output(self.layer(embeddings, mask, is_causal=True))

    def forward(self, images, batch):
        image = self.image_projection(images.features)[batch.image]
        return self.compute_logits(image, batch.padded())[batch.sentence, batch.step]

    def start(self, images):
        image = self.image_projection(images.features)
        return {"image": image, "tokens": image.new_zeros(len(image), 0, dtype=torch.long)}

    def step(self, tokens, parents, cache):
        image = cache["image"][parents]
        sequences = torch.cat([cache["tokens"][parents], tokens[:, None]], 1)
        return self.compute_logits(image, sequences)[:, -1], {"image": image, "tokens": sequences}
