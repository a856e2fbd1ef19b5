"""Read captions in COCO's results format, and match each to an image of the references."""

import json
import unicodedata
from collections.abc import Collection
from pathlib import Path

from guidecap.base.errors import UserError
from guidecap.base.files import format_parse_error, read_json
from guidecap.scoring.statistics import ImageId

FORMAT_HINT = 'Expected format: [{"image_id": 42, "caption": "a dog"}, ...].'


def read_results(path: Path, reference_ids: Collection[ImageId]) -> dict[ImageId, str]:
    """Return the captions in `path`, keyed by the matching element of `reference_ids`.

    Ids are compared as strings, because a CSV file cannot distinguish 42 from "42".
    """
    try:
        entries = read_json(path)
    except ValueError as error:
        raise UserError(
            f"invalid JSON ({format_parse_error(error)})", location=path, hint=FORMAT_HINT
        ) from None
    if not isinstance(entries, list) or not entries:
        raise UserError("expected a non-empty list of results", location=path, hint=FORMAT_HINT)

    reference_id_by_string = {str(image_id): image_id for image_id in reference_ids}
    captions: dict[ImageId, str] = {}
    for entry_number, entry in enumerate(entries, 1):
        location = f"{path}, entry {entry_number}"
        match entry:
            case {"image_id": int() | str() as entry_id, "caption": str(caption)}:
                image_id = reference_id_by_string.get(unicodedata.normalize("NFC", str(entry_id)))
            case _:
                raise UserError(
                    "expected an image_id (integer or string) and a caption (string)",
                    location=location,
                    hint=FORMAT_HINT,
                )
        if image_id is None:
            raise UserError(
                f"image {_format_image_id(entry_id)} is not in the references",
                location=location,
                hint=f"Reference ids look like {_format_image_id(next(iter(reference_ids), None))}.",
            )
        if image_id in captions:
            raise UserError(
                f"image {_format_image_id(entry_id)} already has a caption",
                location=location,
                hint="Keep one caption per image.",
            )
        captions[image_id] = unicodedata.normalize("NFC", caption)  # references are in NFC too
    return captions


def _format_image_id(image_id: ImageId | None) -> str:
    return json.dumps(image_id, ensure_ascii=False)
