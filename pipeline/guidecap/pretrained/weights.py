"""Read a network's weights by name and shape, without importing transformers, which takes seconds."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from guidecap.pretrained.loading import get_shapes, require_weights, translate_read_errors


class WeightReader:
    def __init__(self, state_dict: Mapping[str, Tensor]) -> None:
        self.state_dict = state_dict
        self.expected_shapes: dict[str, tuple[int, ...]] = {}

    def read_tensor(self, name: str, *shape: int) -> Tensor:
        """Return the weight in its stored dtype, or a placeholder that `open_weights` reports on exit."""
        self.expected_shapes[name] = shape
        tensor = self.state_dict.get(name)
        return tensor if tensor is not None and tensor.shape == shape else torch.zeros(()).expand(shape)


@contextmanager
def open_weights(location: str, files: Iterable[Path]) -> Iterator[WeightReader]:
    """Memory-map safetensors `files`. On exit, raise `UserError` if a weight was missing or misshapen."""
    with translate_read_errors(location):
        state_dict = {name: tensor for file in files for name, tensor in load_file(file).items()}
    reader = WeightReader(state_dict)
    yield reader
    require_weights(location, reader.expected_shapes, get_shapes(state_dict))
