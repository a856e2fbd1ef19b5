"""What `score --images` needs to know about a results file: its image files, and how it was reranked."""

import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.base.files import read_json
from guidecap.base.progress import log_message
from guidecap.cli.formats import RERANK_MODEL_FIELD, assign_image_ids
from guidecap.cli.image_files import find_image_files
from guidecap.datasets.image_resolver import ImageResolver
from guidecap.datasets.names import ImageId, normalize_path
from guidecap.datasets.readers.annotations import AnnotationFile, ImageEntry, ReaderOptions
from guidecap.datasets.readers.errors import raise_if_errors
from guidecap.datasets.readers.formats import read_caption_file
from guidecap.images.hdf5 import read_origin


def read_result_ids(results_file: Path) -> list[ImageId]:
    """Return the ids in `results_file`, for `read_results` to accept when there are no references."""
    image_ids = (record.get("image_id") for record in _read_records(results_file))
    return [
        image_id if isinstance(image_id, int) else unicodedata.normalize("NFC", str(image_id))
        for image_id in image_ids
    ]


def read_coco_file_names(references_file: Path, options: ReaderOptions) -> dict[ImageId, str]:
    """Return the file name of each COCO id, which need not contain that number."""
    entries = read_caption_file(str(references_file), options).entries.values()
    return {entry.coco_id: entry.name for entry in entries if entry.coco_id is not None}


def find_result_images(
    results_file: Path,
    image_ids: Collection[ImageId],
    image_directory: Path,
    file_names: Mapping[ImageId, str],
) -> list[str]:
    """Return the file below `image_directory` of each of `image_ids`, which `file_names` may name.

    The id that `caption` would write takes precedence. Other ids are resolved like a dataset's image names.
    """
    id_by_file = assign_image_ids(find_image_files([image_directory]))
    file_by_name = {normalize_path(str(image_id)): file for file, image_id in id_by_file.items()}
    names = [normalize_path(file_names.get(image_id, str(image_id))) for image_id in image_ids]
    source = AnnotationFile(str(results_file))
    for number, name in enumerate(names, 1):
        if name not in file_by_name:
            source.entries[name, None] = ImageEntry(name, source, number, split=None, coco_id=None)
    errors = []
    for entry, result in ImageResolver(str(image_directory), list(id_by_file)).resolve_entries(source):
        if isinstance(result, UserError):
            errors.append(result)
        else:
            file_by_name[entry.name] = result
    raise_if_errors(errors)
    if len(names) < len(id_by_file):
        log_message(f"Using the {len(names):,} of {len(id_by_file):,} image files that have a result.")
    return [file_by_name[name] for name in names]


def is_reranked_by(results_file: Path, model_name: str) -> bool:
    """Return whether `caption` or the `decode` stage is known to have reranked with `model_name`."""
    if any(record.get(RERANK_MODEL_FIELD) == model_name for record in _read_records(results_file)):
        return True
    directory = results_file.absolute().parent
    if not directory.match(str(paths.GENERATED_CAPTIONS)):
        return False
    rerank_file = directory.parents[len(paths.GENERATED_CAPTIONS.parts) - 1] / paths.RERANK
    return rerank_file.is_file() and read_origin(rerank_file).backbone == model_name


def _read_records(results_file: Path) -> list[dict[str, Any]]:
    """Return the objects in `results_file`, and ignore invalid content, which `read_results` reports."""
    try:
        records = read_json(results_file)
    except ValueError:
        return []
    return [record for record in records if isinstance(record, dict)] if isinstance(records, list) else []
