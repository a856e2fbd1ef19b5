"""HDF5 files of features or grids: the datasets `features` (images, ...) and `ids`, and origin attributes."""

import itertools
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import h5py
import numpy as np

WRITE_BLOCK_SIZE = 64  # rows


@dataclass(frozen=True)
class FeatureOrigin:
    """How features were computed. The field names are keys in HDF5 attributes and in captioner manifests."""

    backbone: str
    revision: str
    precision: str
    pyramid: bool
    flip: bool = False  # absent from captioner format 1
    device: str = "unknown"
    options: str = ""  # describes the encoder's `options`, so that they are part of the store's key

    @property
    def reference(self) -> str:
        return f"{self.backbone}@{self.revision}"


def write_features(
    path: Path, ids: list[int] | list[str], rows: Iterable[np.ndarray], origin: FeatureOrigin
) -> None:
    rows = iter(rows)
    # With a Python file object, a full disk raises an ordinary OSError.
    with path.open("w+b") as stream, h5py.File(stream, "w") as hdf5_file:
        hdf5_file.attrs.update(asdict(origin))
        hdf5_file["ids"] = ids
        for start in range(0, len(ids), WRITE_BLOCK_SIZE):
            block = np.stack(list(itertools.islice(rows, WRITE_BLOCK_SIZE)))
            features = hdf5_file.require_dataset("features", (len(ids), *block.shape[1:]), block.dtype)
            features[start : start + WRITE_BLOCK_SIZE] = block


def read_features(path: Path) -> np.ndarray:
    """Return a copy-on-write memory map of the features, so a stage loads only the rows that it reads."""
    with h5py.File(path) as hdf5_file:
        features = hdf5_file["features"]
        return np.asarray(np.memmap(path, features.dtype, "c", features.id.get_offset(), features.shape))


def read_origin(path: Path) -> FeatureOrigin:
    with h5py.File(path) as hdf5_file:
        return FeatureOrigin(**{name: np.asarray(value).item() for name, value in hdf5_file.attrs.items()})


def open_grids(path: Path) -> h5py.Dataset:
    """Open the grids for per-image reads. They can exceed memory, and mapped pages count as resident."""
    return h5py.File(path)["features"]
