"""Read records from WebDataset's tar shards."""

import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from guidecap.base.errors import UserError, format_choices
from guidecap.base.files import parse_json
from guidecap.datasets.derived_files import is_tool_output
from guidecap.datasets.names import is_image, normalize_path, parse_split_name
from guidecap.datasets.parameter_names import CAPTION_COLUMN, IMAGE_COLUMN
from guidecap.datasets.readers.annotations import AnnotationFile, ReaderOptions, Record
from guidecap.datasets.readers.content import is_multiline_text
from guidecap.datasets.readers.embedded_images import ImageExtractor
from guidecap.datasets.split_names import infer_directory_splits
from guidecap.text.tokens import tokenize_words


class _Sample(NamedTuple):
    key: Path  # the members' path without their extensions
    members: dict[str, Any]  # by extension: an image's Path, a text's lines, or a JSON object


class _StrictTarInfo(tarfile.TarInfo):
    """By default, `tarfile` treats a truncated or invalid header as the end of the archive, or skips it."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if str(error) in ("end of file header", "empty header"):
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None


def read_shard(annotation_file: AnnotationFile, options: ReaderOptions) -> Iterator[Record]:
    """Yield a record per sample: an image and a .txt or .json whose names have the same key."""
    samples = _join_runs(annotation_file, _read_runs(annotation_file, options))
    splits = infer_directory_splits(sample.key.as_posix() for sample in samples)
    for sample_number, sample in enumerate(samples, 1):
        record = _create_record(sample, annotation_file.format_location(sample_number), options)
        image = record.get("image")
        if isinstance(image, Path) and is_multiline_text(_get_text_lines(sample)):
            annotation_file.multiline_texts.add(normalize_path(image.as_posix()))
        split_or_directory = splits.get(sample.key.as_posix(), sample.key.parent.name)
        yield sample_number, record | {"folder": split_or_directory}  # a valid value of dataset.split_column


def _iterate_files(path: str) -> Iterator[tuple[Path, Any]]:
    """Yield the regular files of an archive, or of several concatenated archives."""
    with tarfile.open(path, ignore_zeros=True, tarinfo=_StrictTarInfo) as archive:
        end_offset = 0
        for member in archive:
            end_offset = archive.offset
            if member.isfile():
                yield Path(member.name), archive.extractfile(member)
        if archive.offset == end_offset:
            raise tarfile.ReadError(f"truncated at byte {end_offset:,}, with no end-of-archive marker")


def _read_members(annotation_file: AnnotationFile, options: ReaderOptions) -> Iterator[tuple[Path, Any]]:
    """Yield each member's name, with its extracted image, its lines of text or its unparsed JSON."""
    extractor = ImageExtractor(annotation_file, options)
    for path, file in _iterate_files(annotation_file.path):
        key, _, extension = path.name.partition(".")
        if not key or any(map(is_tool_output, path.parts)):
            continue
        if is_image(path.name):
            split_name = next(filter(parse_split_name, path.parts), "")
            yield path, extractor.extract_image(file.read(), [path.name, split_name])
        elif extension.endswith(("txt", "text", "caption")):
            yield path, file.read().decode(options.encoding).strip("\ufeff\r\n").split("\n")
        elif path.suffix == ".json":
            yield path, file.read()


def _has_dotted_keys(paths: list[Path]) -> bool:
    """Return whether dots are part of the keys, as in `20.01.jpg` with `20.01.txt`, unlike `1.mask.png`."""
    image_stems = {path.with_suffix("") for path in paths if is_image(path.name)}
    text_stems = {path.with_suffix("") for path in paths if not is_image(path.name)}
    dotted_stems = [stem for stem in text_stems & image_stems if "." in stem.name]
    prefixes = {stem.with_name(stem.name.partition(".")[0]) for stem in dotted_stems}
    return bool(prefixes) and prefixes.isdisjoint(image_stems | text_stems)


def _read_runs(annotation_file: AnnotationFile, options: ReaderOptions) -> list[_Sample]:
    """Group adjacent members that share a key."""
    members = list(_read_members(annotation_file, options))
    has_dotted_keys = _has_dotted_keys([path for path, _ in members])
    runs: list[_Sample] = []
    for path, content in members:
        key, _, extension = path.name.rpartition(".") if has_dotted_keys else path.name.partition(".")
        if isinstance(content, bytes):
            content = parse_json(content) if extension == "json" else None
            if not isinstance(content, dict):
                continue
        if not runs or runs[-1].key != path.parent / key or extension in runs[-1].members:
            runs.append(_Sample(path.parent / key, {}))
        runs[-1].members[extension] = content
    return runs


def _join_runs(annotation_file: AnnotationFile, runs: list[_Sample]) -> list[_Sample]:
    """Join the runs of each key, unless the key is reused: then only adjacent members form a sample."""
    name_counts = Counter((run.key, extension) for run in runs for extension in run.members)
    reused_keys = {key for (key, _), count in name_counts.items() if count > 1}
    members: dict[tuple[Path, int], dict[str, Any]] = defaultdict(dict)
    for index, run in enumerate(runs):
        if run.key in reused_keys and not _has_image(run.members):
            raise UserError(
                f'several members have the key "{run.key}", and a caption is not adjacent to its image',
                location=annotation_file.path,
                hint="Assign a unique key to each sample.",
            )
        members[run.key, index if run.key in reused_keys else -1] |= run.members
    return [_Sample(key, contents) for (key, _), contents in members.items() if _has_image(contents)]


def _has_image(members: dict[str, Any]) -> bool:
    return any(isinstance(content, Path) for content in members.values())


def _get_text_lines(sample: _Sample) -> list[str]:
    return next((content for content in sample.members.values() if isinstance(content, list)), [])


def _count_distinct_texts(texts: dict[str, list[str]]) -> int:
    return len({tuple(tokenize_words(" ".join(lines))) for lines in texts.values()})


def _create_record(sample: _Sample, location: str, options: ReaderOptions) -> dict[str, Any]:
    metadata = sample.members.get("json", {})
    images = {name: content for name, content in sample.members.items() if isinstance(content, Path)}
    texts = {name: content for name, content in sample.members.items() if isinstance(content, list)}
    if texts and isinstance(metadata.get("caption"), str) and metadata["caption"].strip():
        texts["json"] = [metadata["caption"]]

    record = metadata | {name: path for name, path in images.items() if "." in name}  # such as `mask.png`
    primary_images = {name: path for name, path in images.items() if "." not in name}
    if options.image_column in primary_images:
        record[options.image_column] = primary_images[options.image_column]
    elif len(primary_images) > 1 and (texts or metadata):
        hint = t"Set {IMAGE_COLUMN} to {format_choices(images)}."
        raise UserError("the sample has several images", location=location, hint=hint)
    elif primary_images:
        record["image"] = next(iter(primary_images.values()))

    if options.caption_column in texts:
        record[options.caption_column] = texts[options.caption_column]
    elif not options.caption_column and _count_distinct_texts(texts) > 1:
        hint = t"Set {CAPTION_COLUMN} to {format_choices(texts)}."
        raise UserError("the sample has several texts", location=location, hint=hint)
    elif texts:
        record["caption"] = _get_text_lines(sample)
    return record
