"""Read the descriptions that photo managers store in XMP sidecars, or in an image's XMP, IPTC or EXIF."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image, IptcImagePlugin

from guidecap.base.errors import UserError, format_choices
from guidecap.base.progress import log_message
from guidecap.datasets import origin, xmp
from guidecap.datasets.names import get_suffix, is_image, normalize_path, remove_suffix
from guidecap.datasets.parameter_names import DATASET_ENCODING
from guidecap.datasets.readers.annotations import AnnotationFile, ReaderOptions
from guidecap.datasets.readers.content import classify_non_caption, is_camera_default
from guidecap.images.decoding import DECODER_EXCEPTIONS, open_undecoded_image

IPTC_CAPTION = 2, 120
MIN_REPEAT_COUNT = 5  # of a text that most images share, before it is considered a default
READ_FAILURES = *DECODER_EXCEPTIONS, Image.DecompressionBombError, TypeError

# What cameras, phones and editors write when the photographer wrote nothing.
_SOFTWARE_DEFAULT = re.compile(
    r"(?i:default|untitled|screenshot|picture|image|photo|description|my beautiful picture|samsung(?: csc)?"
    r"|(?:digital )?(?:still )?(?:camera|image)|<.*>|dcim[\\/].*|[a-z-]*+[_\d][\w.-]*+|creator: gd-jpeg.*"
    r"|(?:created|processed|edited|made) (?:with|by|using) (?:gimp|vsco|snapseed|dxo|photoshop|picsart)\b.*)"
    r"|cof|dav|sdr|hdr|ptr|mde|edf|btf|btr|bst|rbt|rpt|rhdr|nor|ozedf|oznor\w*|smart",  # Huawei's mode codes
    re.ASCII,
)


def is_default_description(text: str) -> bool:
    """Return whether `text` is what a camera or a program writes, and not a caption."""
    return bool(is_camera_default(text) or _SOFTWARE_DEFAULT.fullmatch(text) or classify_non_caption(text))


def read_photo_metadata(dataset_paths: list[str], options: ReaderOptions) -> list[AnnotationFile]:
    """Return a file for each image that has a description, from its sidecar or else from the image."""
    images = list(filter(is_image, dataset_paths))
    sidecars_by_key = {
        normalize_path(remove_suffix(path)): path for path in dataset_paths if get_suffix(path) == ".xmp"
    }
    images_by_key = defaultdict(list)
    for image in images:
        images_by_key[normalize_path(remove_suffix(image))].append(Path(image).name)

    files = []
    for image in images:
        keys = normalize_path(image), normalize_path(remove_suffix(image))
        sidecars = [sidecars_by_key[key] for key in keys if key in sidecars_by_key]
        image_files = [_read_source(path, image, options) for path in sidecars]
        for file in image_files:
            image_names = images_by_key.get(normalize_path(remove_suffix(file.path)), [])
            if file.entries and len(image_names) > 1:
                cause = f"the sidecar may describe {format_choices(image_names)}"
                file.add_error(1, cause, f"Rename it to {image_names[0]}.xmp.")
        if not any(file.entries for file in image_files):
            image_files.append(_read_source(image, image, options))
        for file in [file for file in image_files if file.generated_count][1:]:
            file.generated_count = 0  # a copy of the same draft
        files += image_files
    _remove_repeated_text(files)
    return [file for file in files if file.entries or file.errors or file.generated_count]


def read_embedded_description(image: str) -> list[str]:
    """Return the description that a person wrote inside `image`, if any. Non-UTF-8 is read as Latin-1."""
    return _read_source(image, image, ReaderOptions(encoding="latin-1")).captions


def _read_source(path: str, image: str, options: ReaderOptions) -> AnnotationFile:
    """Read the first description in `path`, a sidecar or `image`, that is not a default or model output."""
    file = AnnotationFile(path, sidecar_image=Path(image).name)
    try:
        for field_name, raw_text in _iterate_fields(path, options.encoding):
            text = " ".join(raw_text.partition("\0")[0].split())
            if not text:
                continue
            if _is_generated(text, Path(image), options):
                file.generated_count = 1
            elif not is_default_description(text):
                file.columns = {"caption": [field_name]}
                file.add_entry(1, file.sidecar_image, [text])
                if file.captions or file.errors:
                    return file
                file.entries.clear()
    except xmp.XmpError as error:
        file.errors.append(UserError(error.cause_text, location=path, hint=error.hint_text))
    except UnicodeError:
        cause = f"its description is not {options.encoding} text"
        file.errors.append(
            UserError(cause, location=path, hint=t"Set {DATASET_ENCODING}, such as to cp1252.")
        )
    except OSError as error:
        file.errors.append(UserError(f"the file cannot be read ({error.strerror})", location=path))
    file.has_captions = bool(file.errors)
    return file


def _is_generated(text: str, image: Path, options: ReaderOptions) -> bool:
    """Check the records of all sidecars: a photo manager may copy a sidecar's text into the image."""
    sidecars = *xmp.get_xmp_paths(image), image.with_suffix(".txt"), Path(f"{image}.txt")
    hashes = origin.find_generated_hashes(text, image, options.generated_index)
    return not origin.remove_generated_captions(
        [text], hashes.union(*map(origin.read_generated_hashes, sidecars))
    )


def _iterate_fields(path: str, encoding: str) -> Iterator[tuple[str, str]]:
    """Yield the name and text of each description field, the most reliable first."""
    if not is_image(path):
        yield "XMP description", xmp.select_description(xmp.read_descriptions(Path(path).read_bytes()))
        return
    fields = _read_embedded_fields(path)
    texts = {}
    with suppress(xmp.XmpError):  # some cameras write invalid packets, which a user cannot edit
        texts = xmp.read_descriptions(fields.pop("XMP description", b""))
    yield "XMP description", xmp.select_description(texts)
    for field_name, content in fields.items():
        # Neither format declares its encoding reliably. Current programs write UTF-8.
        try:
            yield field_name, content.partition(b"\0")[0].decode()
        except UnicodeDecodeError:
            yield field_name, content.partition(b"\0")[0].decode(encoding)


def _read_embedded_fields(path: str) -> dict[str, bytes]:
    """Return the undecoded fields of an image, without decoding its pixels. A corrupt image has none."""
    fields: dict[str, object] = {}
    with suppress(*READ_FAILURES), warnings.catch_warnings(action="ignore"):
        image = open_undecoded_image(Path(path).read_bytes())
        fields["XMP description"] = image.info.get("xmp")
        with suppress(*READ_FAILURES):
            fields["IPTC caption"] = (IptcImagePlugin.getiptcinfo(image) or {}).get(IPTC_CAPTION)
        # PNG's override of `getexif` decodes the pixels.
        text = Image.Image.getexif(image).get(ExifTags.Base.ImageDescription)
        fields["EXIF description"] = text.encode("latin-1") if isinstance(text, str) else text
    return {name: content for name, content in fields.items() if isinstance(content, bytes)}


def _remove_repeated_text(files: list[AnnotationFile]) -> None:
    """Remove an embedded text that most described images share, such as an unknown camera's default."""
    embedded_files = [file for file in files if is_image(file.path)]
    counts = Counter(caption for file in embedded_files for caption in file.captions)
    for text, count in counts.most_common(1):
        if count >= MIN_REPEAT_COUNT and 2 * count > counts.total():
            log_message(f"Ignoring the description {text[:60]!r}, which {count:,} images share.")
            for file in embedded_files:
                if file.captions == [text]:
                    file.entries.clear()
                    file.has_captions = False
