"""A running average of the weights, which replaces the decay of the learning rate.

Unlike a decay, it does not depend on the total number of steps, so a finished training can be extended.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

DECAY_POWER = 3  # step t has a weight of about t ** DECAY_POWER, so the last quarter has two thirds of it


class WeightAverage:
    """Polynomial-decay averaging (Shamir and Zhang, 2013). With no `parameters`, it does nothing."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        self.averages = [parameter.detach().clone() for parameter in parameters]
        self.step_count = 0

    @torch.no_grad()
    def add_step(self) -> None:
        self.step_count += 1
        for average, parameter in zip(self.averages, self.parameters, strict=True):
            average.lerp_(parameter, (DECAY_POWER + 1) / (DECAY_POWER + self.step_count))

    @contextmanager
    def use_averages(self) -> Iterator[None]:
        """Set the parameters to their averages, and restore them on exit."""
        current_values = [parameter.detach().clone() for parameter in self.parameters]
        _copy_tensors(self.averages, self.parameters)
        try:
            yield
        finally:
            _copy_tensors(current_values, self.parameters)

    def state_dict(self) -> tuple[list[Tensor], int]:
        return self.averages, self.step_count

    def load_state_dict(self, state: tuple[list[Tensor], int]) -> None:
        averages, self.step_count = state
        _copy_tensors(averages, self.averages)


@torch.no_grad()
def _copy_tensors(sources: list[Tensor], destinations: list[Tensor] | list[nn.Parameter]) -> None:
    for source, destination in zip(sources, destinations, strict=True):
        destination.copy_(source)
