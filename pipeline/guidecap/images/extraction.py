"""Write the features and grids of a table of images, embedding only those missing from the feature store."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.base.progress import log_message, track_progress
from guidecap.compute import distributed
from guidecap.compute.device import find_device, find_dtype
from guidecap.compute.process import retain_freed_memory
from guidecap.images import decoding
from guidecap.images.backbone import Backbone, Embedding
from guidecap.images.encoders import ImageEncoder
from guidecap.images.hdf5 import FeatureOrigin, write_features
from guidecap.images.params import FeaturesParams
from guidecap.images.store import compute_cache_key, open_store


class OutputFiles(NamedTuple):
    features: Path
    grid: Path | None = None
    grid_side: int = 0  # the maximum number of tokens along a side of the grid


def run_extraction_stage(
    images: pd.DataFrame,
    encoder: ImageEncoder,
    params: FeaturesParams,
    output_files: OutputFiles,
    code_fingerprint: str,
) -> None:
    """Call `extract_features` with the local device and the project's store, sharded under torchrun."""
    retain_freed_memory()
    device = find_device()
    with distributed.join_process_group(device):
        store_directory = paths.get_store_directory() / "features"
        extract_features(images, encoder, params, device, store_directory, output_files, code_fingerprint)


def extract_features(
    images: pd.DataFrame,
    encoder: ImageEncoder,
    params: FeaturesParams,
    device: torch.device,
    store_directory: Path,
    output_files: OutputFiles,
    code_fingerprint: str,
) -> None:
    """Write `output_files` for `images`, a table with the columns `id`, `path` and `sha256`."""
    origin, create_backbone = configure_backbone(encoder, params, device, output_files.grid_side)
    write_cached_features(
        images, origin, create_backbone, device, store_directory, output_files, code_fingerprint
    )


def configure_backbone(
    encoder: ImageEncoder, params: FeaturesParams, device: torch.device, grid_side: int
) -> tuple[FeatureOrigin, Callable[..., Backbone]]:
    """Return the origin of the features of `encoder`, and a function that creates its backbone."""
    params = encoder.select_params(params)
    dtype = find_dtype(params.precision, device)
    precision = str(dtype).removeprefix("torch.")
    options = ", ".join(f"{name}={value}" for name, value in sorted(encoder.options.items()))
    origin = FeatureOrigin(
        encoder.name, encoder.revision, precision, params.pyramid, params.flip, device.type, options
    )
    return origin, partial(Backbone, encoder, device, dtype, params.pyramid, params.flip, grid_side=grid_side)


def write_cached_features(
    images: pd.DataFrame,
    origin: FeatureOrigin,
    create_backbone: Callable[[], Backbone],
    device: torch.device,
    store_directory: Path,
    output_files: OutputFiles,
    code_fingerprint: str,
) -> None:
    """Write `output_files` from the store, calling `create_backbone` only if an image is missing from it.

    Features and grids have separate cache keys, so that a decoder without a grid reuses the features.
    """
    path_by_hash = dict(zip(images.sha256, images.path, strict=True))
    grid_side = output_files.grid_side if output_files.grid else 0
    cache_keys = compute_cache_keys(origin, device, code_fingerprint, grid_side)
    distributed.require_same_value((cache_keys, list(path_by_hash)), "their images or their backbone")
    label = (output_files.grid or output_files.features).stem

    with ExitStack() as stack:
        stores = []
        if distributed.is_local_main_process():
            should_lock = distributed.get_rank() == 0
            for cache_key in cache_keys:
                stores.append(stack.enter_context(open_store(store_directory, cache_key, should_lock)))
        locally_missing_hashes = set().union(*(path_by_hash.keys() - store.read_hashes() for store in stores))
        missing_hashes = set().union(*distributed.gather_objects(locally_missing_hashes))
        missing_paths = {sha256: path for sha256, path in path_by_hash.items() if sha256 in missing_hashes}
        cached_count = len(path_by_hash) - len(missing_paths)
        log_message(
            f"{label}: {len(missing_paths):,} images to embed, {cached_count:,} in the store "
            f"({origin.backbone}, {origin.precision}, {device.type})."
        )
        if missing_paths:
            for rows in _embed_files(create_backbone(), missing_paths, label):
                for field_index, store in enumerate(stores):
                    store.add_rows((sha256, np.asarray(embedding[field_index])) for sha256, embedding in rows)
        output_paths = filter(None, [output_files.features, output_files.grid])
        for output_file, store in zip(output_paths, stores, strict=False):
            write_features(output_file, images.id.tolist(), map(store.read_row, images.sha256), origin)


def compute_cache_keys(
    origin: FeatureOrigin, device: torch.device, code_fingerprint: str, grid_side: int
) -> list[str]:
    """Return the store's key of the features, followed by that of the grids if `grid_side` is not 0."""
    fingerprints = [code_fingerprint]
    if grid_side:
        fingerprints.append(f"{code_fingerprint} grid {grid_side}")
    return [compute_cache_key(origin, device, fingerprint) for fingerprint in fingerprints]


def _embed_files(
    backbone: Backbone, path_by_hash: dict[str, str], label: str
) -> Iterator[list[tuple[str, Embedding]]]:
    """Yield batches of (hash, embedding). Each process embeds one shard, and receives all results."""

    def open_image(sha256: str, min_side: int) -> AbstractContextManager[Image.Image]:
        data = decoding.read_verified_bytes(Path(path_by_hash[sha256]), sha256)
        return decoding.decode_image(data, min_side)

    world_size = distributed.get_world_size()
    local_hashes = list(path_by_hash)[distributed.get_rank() :: world_size]
    local_results = backbone.embed_images(local_hashes, open_image)
    with track_progress(label, len(path_by_hash), "images") as advance:
        for _ in range(0, len(path_by_hash), backbone.batch_size * world_size):
            local_batch = list(itertools.islice(local_results, backbone.batch_size))
            rows = []
            for sha256, result in itertools.chain.from_iterable(distributed.gather_objects(local_batch)):
                if isinstance(result, UserError):
                    raise UserError(result.cause_text, location=path_by_hash[sha256], hint=result.hint_text)
                rows.append((sha256, result))
            yield rows
            advance(len(rows))
    local_results.close()
