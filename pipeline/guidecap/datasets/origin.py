"""Record the hashes of model output, so that readers and writers can distinguish it from human text.

A row of CSV or JSON carries its caption's hash in `HASH_FIELD`. Plain text has no field for one, so the hash
of each line is appended to `MANIFEST_NAME` in the same directory. Both are copied and tracked with the data.
"""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote

from guidecap.base.errors import UserError
from guidecap.base.files import hash_file

HASH_FIELD = "model_hash"
MANIFEST_NAME = "guidecap.hashes"  # not hidden: archivers and `cp *` skip hidden files
_IMAGE_KEY_PREFIX = "sha256:"  # no encoded file name contains a colon
_HASH_PATTERN = re.compile("model:[0-9a-f]{16}")


def hash_text(text: str) -> str:
    """Hash `text`, ignoring what a re-save can change: whitespace, quoting, a BOM and the Unicode form."""
    unquoted = text.replace('"', "").lstrip("\ufeff' \t")
    normalized = " ".join(unicodedata.normalize("NFC", unquoted).split())
    digest = hashlib.sha256(normalized.encode(errors="surrogatepass")).hexdigest()
    return f"model:{digest[:16]}"  # the prefix stops a spreadsheet from parsing it as a number


def find_row_hashes(record: Mapping[str, object]) -> set[str]:
    """Return the hashes in `record`, found by value because a user may rename the `HASH_FIELD` column."""
    cells = (cell.strip() for cell in record.values() if isinstance(cell, str))
    return set(filter(_HASH_PATTERN.fullmatch, cells))


def remove_generated_captions(captions: list[str], hashes: set[str]) -> list[str]:
    """Return `captions` without those that match `hashes`."""
    return [caption for caption in captions if not hashes or hash_text(caption) not in hashes]


def record_generated_lines(file: Path, lines: Iterable[str], image: Path | None = None) -> None:
    """Append the hashes of `lines` to the manifest of `file`, keyed by its name and the SHA-256 of `image`.

    Call this before writing `file`, so that an interruption leaves no unrecorded output.
    """
    keys = [_encode_name(file), *([_IMAGE_KEY_PREFIX + hash_file(image)] if image else [])]
    # The leading newline terminates an entry that a full disk truncated.
    entries = "".join(f"\n{hash_text(line)} {key}" for line in lines for key in keys)
    with file.with_name(MANIFEST_NAME).open("a", encoding="ascii") as manifest:
        manifest.write(entries)


def read_generated_hashes(file: Path) -> set[str]:
    """Return the hashes of all lines that a model has written to `file`."""
    return _read_manifest(file.with_name(MANIFEST_NAME)).get(_encode_name(file), set())


def read_image_index(paths: Iterable[str]) -> dict[str, set[str]]:
    """Return the SHA-256 of each captioned image by text hash, from the manifests among `paths`."""
    index = defaultdict(set)
    for manifest in (Path(path) for path in paths if path.endswith(f"/{MANIFEST_NAME}")):
        for key, hashes in _read_manifest(manifest).items():
            if key.startswith(_IMAGE_KEY_PREFIX):
                for text_hash in hashes:
                    index[text_hash].add(key.removeprefix(_IMAGE_KEY_PREFIX))
    return dict(index)


def find_generated_hashes(text: str, image: Path, index: Mapping[str, set[str]]) -> set[str]:
    """Return the hashes of the lines of `text` that `index` records for `image`."""
    candidates = index.keys() & map(hash_text, text.split("\n")) if index else set()
    if not candidates:
        return set()
    try:
        image_hash = hash_file(image)
    except OSError:  # image validation reports an unreadable image
        return set()
    return {text_hash for text_hash in candidates if image_hash in index[text_hash]}


def _read_manifest(manifest: Path) -> dict[str, set[str]]:
    try:
        file_status = manifest.stat()
        return _parse_manifest(manifest.absolute(), file_status.st_mtime_ns, file_status.st_size)
    except FileNotFoundError:
        return {}
    except OSError as error:
        cause = f"the file cannot be read ({error.strerror})"
        raise UserError(cause, location=manifest, hint="Make it a readable file.") from None


def remove_generated_lines(text: str, hashes: set[str]) -> tuple[str, int]:
    """Empty the lines of `text` that match `hashes`, preserving line numbers, and return their count too."""
    if not hashes:
        return text, 0
    lines = text.split("\n")
    human_lines = ["" if hash_text(line) in hashes else line for line in lines]
    return "\n".join(human_lines), human_lines.count("") - lines.count("")


def has_human_text(file: Path) -> bool:
    """Return whether `file` exists and has a line that no model wrote there."""
    return bool(read_human_hashes(file))


def read_human_hashes(file: Path) -> set[str]:
    """Return the hashes of the non-blank lines of `file` that no model wrote there."""
    if not file.is_file():
        return set()
    text = file.read_text("utf-8-sig", errors="surrogateescape")
    human_text, _ = remove_generated_lines(text, read_generated_hashes(file))
    return {hash_text(line) for line in human_text.split("\n") if line.strip()}


def _encode_name(file: Path) -> str:
    return quote(unicodedata.normalize("NFC", file.name), errors="surrogateescape")


@lru_cache(maxsize=64)
def _parse_manifest(manifest: Path, _mtime_ns: int, _size: int) -> dict[str, set[str]]:
    """Return the hashes by encoded file name. `_mtime_ns` and `_size` only invalidate the cache."""
    hashes = defaultdict(set)
    for line in manifest.read_text("utf-8-sig", errors="replace").splitlines():
        digest, _, encoded_name = line.strip().partition(" ")
        hashes[encoded_name].add(digest)
    return hashes
