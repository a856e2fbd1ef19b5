"""An ensemble of decoders behind the interface of a single decoder."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from guidecap.decoders.inputs import Batch, ImageInputs
from guidecap.decoders.interface import Decoder


class Ensemble(Decoder[list[Any]]):
    """A decoder whose logits are the logarithm of the mean of its members' probabilities."""

    def __init__(self, members: list[Decoder]) -> None:
        nn.Module.__init__(self)
        self.members: Any = nn.ModuleList(members)

    def start(self, images: ImageInputs) -> list[Any]:
        return [member.start(images) for member in self.members]

    def step(self, tokens: Tensor, parents: Tensor, cache: list[Any]) -> tuple[Tensor, list[Any]]:
        log_probabilities = []
        next_caches = []
        for member, member_cache in zip(self.members, cache, strict=True):
            logits, next_cache = member.step(tokens, parents, member_cache)
            log_probabilities.append(logits.log_softmax(1, dtype=torch.float32))
            next_caches.append(next_cache)
        return torch.stack(log_probabilities).logsumexp(0) - math.log(len(self.members)), next_caches

    def attention(self, images: ImageInputs, batch: Batch) -> Tensor | None:
        member_weights = [member.attention(images, batch) for member in self.members]
        return None if member_weights[0] is None else torch.stack(member_weights).mean(0)
