"""Read reference captions for scoring from a caption file, without its images."""

from collections.abc import Callable
from pathlib import Path

from guidecap.base.errors import UserError
from guidecap.datasets.caption_checks import validate_captions
from guidecap.datasets.names import FLICKR8K_ORPHANED_NAME, ImageId, compute_image_ids
from guidecap.datasets.readers.annotations import ReaderOptions
from guidecap.datasets.readers.errors import raise_if_errors
from guidecap.datasets.readers.formats import read_caption_file
from guidecap.datasets.readers.summary import (
    format_read_summary,
    report_generated_captions,
    validate_requested_columns,
)


def read_references(
    path: Path, options: ReaderOptions | None = None, log: Callable[[str], object] = str
) -> dict[ImageId, list[str]]:
    """Return the captions of the images of all splits, by the ids that the `dataset` stage assigns."""
    options = options or ReaderOptions()
    caption_file = read_caption_file(str(path), options)
    raise_if_errors(caption_file.errors)
    validate_captions([caption_file], options.caption_column)
    validate_requested_columns([caption_file], options)
    log(format_read_summary([caption_file]))
    report_generated_captions([caption_file], log)

    captions: dict[str, list[str]] = {}
    coco_ids: dict[str, int | None] = {}
    for entry in caption_file.entries.values():
        if entry.captions and entry.name != FLICKR8K_ORPHANED_NAME:
            captions.setdefault(entry.name, []).extend(entry.captions)
            coco_ids[entry.name] = entry.coco_id
    if not captions:
        raise UserError("the file contains no captions", location=path)
    image_ids = compute_image_ids(list(captions), list(coco_ids.values()))
    return dict(zip(image_ids, captions.values(), strict=True))
