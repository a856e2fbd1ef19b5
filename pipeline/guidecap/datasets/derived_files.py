"""Recognize files that tools derive from a dataset: thumbnails, masks and caches."""

import posixpath
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from guidecap.base.errors import UserError
from guidecap.base.files import read_json
from guidecap.datasets.names import get_stem, get_suffix
from guidecap.datasets.parameter_names import DATASET_PATH

MIN_DERIVED_COUNT = 3  # `face.jpg` and `face_mask.jpg` may be two photographs

# Names reserved by file servers and operating systems, by OneTrainer and by Hugging Face's `Dataset.map`.
is_tool_output = re.compile(
    r"@eaDir|@__thumb|@tmp|[@#](recycle|snapshot)|@Recently-Snapshot|\$RECYCLE\.BIN|System Volume Information"
    r"|lost\+found|_vti_cnf|.+-(mask|cond)label(\.\w+)+|cache-\w+\.arrow",
    re.IGNORECASE,
).fullmatch

_DERIVED_KEYWORD = (
    r"(?:mask|matte|alpha|seg|segmentation|depth|depthmap|canny|thumb|thumbnail|tn|preview|cache"
    r"|\d{2,4}x\d{2,4})s?"
)
_DERIVED_STEM = re.compile(
    rf"(.+?)[-_. ]{_DERIVED_KEYWORD}(?:[-_]?\d{{1,4}})?|{_DERIVED_KEYWORD}[-_. ](.+)", re.IGNORECASE
)
_DERIVED_DIRECTORY = re.compile(rf"(?:.*[-_. @])?{_DERIVED_KEYWORD}(?:[-_. ].*)?", re.IGNORECASE)
_ORIGINAL_DIRECTORY = re.compile(r".*(?:image|img|photo|picture|original|rgb|full|raw)s?", re.IGNORECASE)


def exclude_unlisted_arrow_files(paths: list[str]) -> list[str]:
    """Remove Arrow caches: the files that Hugging Face's `save_to_disk` did not list in state.json."""
    data_files = {}
    for path in paths:
        directory, name = posixpath.split(path)
        if name == "state.json":
            with suppress(OSError, ValueError, LookupError, TypeError):  # another program's state.json
                data_files[directory] = {item["filename"] for item in read_json(Path(path))["_data_files"]}

    def is_unlisted(path: str) -> bool:
        directory, name = posixpath.split(path)
        return directory in data_files and get_suffix(path) == ".arrow" and name not in data_files[directory]

    return [path for path in paths if not is_unlisted(path)]


def reject_derived_images(paths: list[str], root: str) -> None:
    """Raise `UserError` if some of the captioned `paths` are named as masks or thumbnails of others."""
    paths_by_stem: dict[str, dict[str, str]] = defaultdict(dict)  # stem -> directory -> path
    for path in paths:
        paths_by_stem[get_stem(path)][posixpath.dirname(path)] = path
    pairs = [(path, original) for path in paths if (original := _find_original(path, paths_by_stem, root))]
    if len(pairs) >= MIN_DERIVED_COUNT:
        derived_path, original_path = pairs[0]
        raise UserError(
            f"{derived_path} has captions, but is named as a mask or thumbnail of {original_path}; "
            f"so are {len(pairs) - 1:,} more images",
            hint=t"Move them and their captions out of {DATASET_PATH}, "
            t"or rename them if they are separate images.",
        )


def _find_original(path: str, paths_by_stem: dict[str, dict[str, str]], root: str) -> str | None:
    directory = posixpath.dirname(path)
    candidates = {}
    if match := _DERIVED_STEM.fullmatch(get_stem(path)):
        candidates = paths_by_stem.get(match[1] or match[2], {})
        if directory in candidates:
            return candidates[directory]
    components = directory.removeprefix(root).split("/")
    if not any(map(_DERIVED_DIRECTORY.fullmatch, components)):
        return None
    for other_directory, other_path in (candidates or paths_by_stem[get_stem(path)]).items():
        # `masks/1.jpg` and `hats/1.jpg` are two classes, unlike `masks/1.jpg` and `images/1.jpg`.
        other_components = set(other_directory.removeprefix(root).split("/")) - set(components)
        if other_path != path and all(map(_ORIGINAL_DIRECTORY.fullmatch, other_components)):
            return other_path
    return None
