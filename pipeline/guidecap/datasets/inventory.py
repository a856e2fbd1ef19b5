"""List all the images of a project's dataset, including those without captions. No image is decoded."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from pyarrow import parquet

from guidecap.base import paths
from guidecap.datasets.file_listing import list_files, resolve_location
from guidecap.datasets.image_hashes import hash_images
from guidecap.datasets.loading import read_annotations, resolve_predefined_splits
from guidecap.datasets.params import DatasetParams
from guidecap.datasets.readers.errors import raise_if_errors

EXTRACTED_DIRECTORY_NAME = "extracted"  # in the store: embedded images, named by their SHA-256


class ListedImage(NamedTuple):
    path: Path  # absolute
    name: str  # relative to dataset.path, or to the table or shard's name
    sha256: str
    captions: list[str]  # the dataset's, before corrections
    split: str | None  # in the last run, or else as the dataset defines it
    context: dict[str, str] | None  # the values of dataset.context_columns


def list_images(params: DatasetParams) -> list[ListedImage]:
    """Return one entry per distinct readable file, sorted by name. Call it in the project directory."""
    root = resolve_location(params.path)
    extracted_directory = paths.get_store_directory().absolute() / EXTRACTED_DIRECTORY_NAME
    extracted_directory.mkdir(parents=True, exist_ok=True)
    # Another process may be serving the extracted images, so they are replaced one at a time.
    with tempfile.TemporaryDirectory(dir=extracted_directory) as temporary_name:
        temporary_directory = Path(temporary_name)
        annotations, resolver = read_annotations(
            root, list_files(root), params, temporary_directory, allow_uncaptioned=True
        )
        raise_if_errors(annotations.errors)
        hashes = hash_images(list(resolver.images.values()), root)
        captions_by_path = {image.image_path: image.captions for image in annotations.images}
        splits, split_source = resolve_predefined_splits(annotations, resolver, params.restval)
        last_splits = _read_last_splits()
        images: dict[str, ListedImage] = {}
        for path in sorted(hashes, key=lambda path: (path not in captions_by_path, path)):
            sha256 = hashes[path]
            captions = captions_by_path.get(path, [])
            if first_copy := images.get(sha256):
                first_copy.captions.extend([text for text in captions if text not in first_copy.captions])
                continue
            file = Path(path).absolute()
            name = path.removeprefix(f"{root}/")
            if path.startswith(temporary_directory.as_posix()):
                name = file.relative_to(temporary_directory).as_posix()
                file = file.replace(extracted_directory / (sha256 + file.suffix))
            split = last_splits.get(sha256) or (splits.get(path) if split_source else None)
            images[sha256] = ListedImage(file, name, sha256, captions, split, annotations.contexts.get(path))
    return sorted(images.values(), key=lambda image: image.name)


def _read_last_splits() -> dict[str, str]:
    """Return the split of each image of the `dataset` stage's outputs, by SHA-256."""
    if not (paths.IMAGES.exists() and paths.CAPTIONS.exists()):
        return {}
    hashes = parquet.ParquetFile(paths.IMAGES).read(["sha256"])["sha256"].to_pylist()
    captions = parquet.ParquetFile(paths.CAPTIONS).read(["image", "split"]).to_pydict()
    return {hashes[index]: split for index, split in zip(captions["image"], captions["split"], strict=True)}
