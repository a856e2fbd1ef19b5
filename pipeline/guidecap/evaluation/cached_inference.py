"""Caption a dataset's images with features from the store that the pipeline also uses."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from guidecap.captioner.bundle import Bundle
from guidecap.captioner.context import encode_context
from guidecap.captioner.inference import CandidateGenerator
from guidecap.captioner.manifest import Manifest
from guidecap.datasets.dataset import Example
from guidecap.images.backbone import Backbone, Embedding
from guidecap.images.extraction import OutputFiles, write_cached_features
from guidecap.images.hdf5 import FeatureOrigin, read_features
from guidecap.runner.fingerprints import compute_embedding_fingerprint

IMAGES_PER_BATCH = 256


def resolve_store_identity(
    backbone: Backbone, origin: FeatureOrigin, weight_hashes: str = ""
) -> tuple[FeatureOrigin, str]:
    """Return the origin and the fingerprint under which the store keeps the embeddings of `backbone`."""
    precision = str(backbone.dtype).removeprefix("torch.")
    origin = replace(origin, precision=precision, device=backbone.device.type)
    preprocessing_key = "" if backbone.uses_default_preprocessing else repr(backbone.preprocessing)
    return origin, compute_embedding_fingerprint() + weight_hashes + preprocessing_key


def generate_captions_with_cache(
    bundle: Bundle, manifest: Manifest, examples: Sequence[Example], store_directory: Path, is_local: bool
) -> Iterator[str]:
    """Yield a caption for each of `examples`. `is_local` means that this project exported `bundle`.

    The store is keyed by the backbone's name. External weights with that name, or a different preprocessing,
    would corrupt the pipeline's entries, so they extend the cache key.
    """
    images = pd.DataFrame(examples)
    weight_hashes = "" if is_local else "".join(manifest.get_bundled_weight_hashes())

    def embed_images(backbone: Backbone, origin: FeatureOrigin, features_path: Path) -> list[Embedding]:
        origin, fingerprint = resolve_store_identity(backbone, origin, weight_hashes)
        grid_path = features_path.with_stem("grid") if backbone.grid_side else None
        output_files = OutputFiles(features_path, grid_path, backbone.grid_side)
        cache_directory = store_directory / "features"
        write_cached_features(
            images, origin, lambda: backbone, backbone.device, cache_directory, output_files, fingerprint
        )
        arrays = [read_features(path) for path in (features_path, grid_path) if path]
        return list(map(Embedding, *arrays, strict=True))

    columns = bundle.model.vocabulary.context_columns  # the examples may have those of other captioners too
    context_ids = [
        encode_context(bundle.model, {column: (example.context or {}).get(column) for column in columns})
        for example in examples
    ]
    generator = CandidateGenerator(bundle, bundle.decode_params)
    origins = {
        "features.h5": manifest.features,
        "grid_features.h5": manifest.grid,
        "rerank.h5": manifest.reranker,
    }
    outputs = [(origin, file_name) for file_name, origin in origins.items() if origin]
    with tempfile.TemporaryDirectory(prefix="guidecap-") as temporary_directory:
        embeddings_by_backbone = [
            embed_images(backbone, origin, Path(temporary_directory, file_name))
            for backbone, (origin, file_name) in zip(generator.backbones, outputs, strict=False)
        ]
        for start in range(0, len(examples), IMAGES_PER_BATCH):
            batch_slice = slice(start, start + IMAGES_PER_BATCH)
            batches = [embeddings[batch_slice] for embeddings in embeddings_by_backbone]
            for candidates, _ in generator(*batches, context_ids=context_ids[batch_slice]):
                yield candidates[0].caption
