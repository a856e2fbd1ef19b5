"""Parse file and directory names: image suffixes, image ids and splits."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import unquote

from guidecap.images.suffixes import IMAGE_SUFFIXES

ImageId = int | str

SPLITS = ("train", "val", "test")
SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training", "trn"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "eval", "evaluation"], "val"),
    **dict.fromkeys(["test", "testing", "tst", "holdout", "heldout"], "test"),
    **{f"{verb}{separator}out": "test" for verb in ("hold", "held") for separator in "-_ "},
    "restval": "restval",  # Karpathy's name for the COCO validation images that are not held out
}
# Flickr8k.token.txt has captions for this name, but no release contains the file.
FLICKR8K_ORPHANED_NAME = "2258277193_586949ec62.jpg.1"

IMAGE_SUFFIX_PATTERN = f"(?:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})"

_CAPTION_TAGS = re.compile(r"(?:#\w{1,9})?#\d+$")
_URL = re.compile("[a-z][a-z0-9]+:/")
_LABEL_STUDIO_PATH = re.compile(
    r"(?:https?:/[^/]+)?/data/(?:local-files/?\?d=(?P<local>.+)|upload/\d+/(?P<uploaded>.+))"
)
_UPLOAD_PREFIX = re.compile("^[0-9a-f]{8}-")  # Label Studio adds it to the name of an uploaded file
_CAMEL_CASE_BOUNDARY = re.compile("(?<=[a-z])(?=[A-Z])")
_SPLIT_PATTERN = f"({'|'.join(SPLIT_ALIASES)})"
_SPLIT_IN_FILE_NAME = re.compile(
    rf"(?<![a-z]){_SPLIT_PATTERN}(?:images|set|data|captions|list|ids)?(?![a-z])"
)
_SPLIT_NAME = re.compile(rf"(?:images?[-_ ])?{_SPLIT_PATTERN}[-_ ]?(?:\d+|images?|imgs|set|data|list)?")


def normalize_path(path: str) -> str:
    """Return `path` in NFC form, with forward slashes and no redundant components."""
    return posixpath.normpath(unicodedata.normalize("NFC", path.strip()).replace("\\", "/"))


def remove_caption_tags(cell: str) -> str:
    """Remove the caption index that Flickr's token files append: `name.jpg#0` or `name.jpg#enc#0`."""
    return _CAPTION_TAGS.sub("", cell.strip()) if "#" in cell else cell.strip()


def is_image_cell(cell: str) -> bool:
    """Return whether `cell` is an image file name, with or without caption tags."""
    return is_image(remove_caption_tags(cell))


def decode_url(name: str) -> list[str]:
    """Return the file paths that `name` may denote if it is a URL or a Label Studio path, or else none."""
    if match := _LABEL_STUDIO_PATH.fullmatch(name):
        path = unquote(match["local"] or match["uploaded"])
        return [f"/{path}", f"/{_UPLOAD_PREFIX.sub('', path)}"]
    if _URL.match(name):
        path = re.split("[?#]", name, maxsplit=1)[0]
        return [decoded for decoded in (path, unquote(path)) if decoded != name and is_image(decoded)]
    return []


def is_possible_stem(cell: str) -> bool:
    """Return whether `cell` has the syntax of a file stem, the only check possible without the images."""
    return bool(re.fullmatch(r"\w[\w./#-]*", cell.strip()))


def remove_suffix(path: str) -> str:
    return posixpath.splitext(path)[0]


def get_stem(path: str) -> str:
    return remove_suffix(posixpath.basename(path))


def get_suffix(path: str) -> str:
    return ".tgz" if path.endswith(".tar.gz") else posixpath.splitext(path)[1].lower()


def is_image(path: str) -> bool:
    return get_suffix(path) in IMAGE_SUFFIXES


@lru_cache
def parse_split_name(name: str) -> str | None:
    """Return the split that a whole cell or directory name denotes, such as `Validation` or `train2017`."""
    match = _SPLIT_NAME.fullmatch(name.strip().lower())
    return SPLIT_ALIASES[match[1]] if match else None


def find_file_split(path: str) -> str | None:
    """Return the split inside a file name such as `captions_val2017.json` or `Flickr_8k.devImages.txt`."""
    name = _CAMEL_CASE_BOUNDARY.sub("_", posixpath.basename(path)).lower()
    splits = {SPLIT_ALIASES[alias] for alias in _SPLIT_IN_FILE_NAME.findall(name)}
    return splits.pop() if len(splits) == 1 else None


def find_directory_split(path: str, root: str) -> str | None:
    """Return the split of the outermost directory between `root` and `path` whose name denotes one."""
    if not path.startswith(f"{root}/"):
        return None
    directories = path.removeprefix(f"{root}/").split("/")[:-1]
    return next(filter(None, map(parse_split_name, directories)), None)


def compute_image_ids(paths: Sequence[str], coco_ids: Sequence[int | None]) -> Sequence[ImageId]:
    """Return `coco_ids` if each image has a unique one, and otherwise the file names of `paths`.

    Equal file names retain the directories that distinguish them.
    """
    integer_ids = [coco_id for coco_id in coco_ids if coco_id is not None]
    if len(set(integer_ids)) == len(paths):
        return integer_ids
    parents_by_name = defaultdict(list)
    for path in paths:
        *parents, name = path.split("/")
        parents_by_name[name].append(parents)
    common_depths = {name: len(posixpath.commonprefix(parents)) for name, parents in parents_by_name.items()}
    return ["/".join(path.split("/")[common_depths[posixpath.basename(path)] :]) for path in paths]
