"""Read records from Hugging Face's Parquet and Arrow tables, which may embed the images."""

import itertools
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from guidecap.datasets.names import get_suffix
from guidecap.datasets.readers.annotations import AnnotationFile, ReaderOptions, Record
from guidecap.datasets.readers.columns import merge_split_flags, select_columns
from guidecap.datasets.readers.embedded_images import ImageExtractor
from guidecap.datasets.readers.errors import NotCaptionsError

BATCH_SIZE = 16  # rows in memory
PROBE_ROW_COUNT = 1_000  # rows from which to decide whether a larger table is related to the images
_IMAGE_BYTES_COLUMN = re.compile("ima?g|photo|picture|jpe?g|png|webp|bytes", re.IGNORECASE)


def read_arrow(annotation_file: AnnotationFile, options: ReaderOptions) -> Iterator[Record]:
    _reject_unrelated_table(annotation_file.path, options)
    return _read_rows(annotation_file, options, memory_map=False)


def _reject_unrelated_table(path: str, options: ReaderOptions) -> None:
    """Raise `NotCaptionsError` if the first rows have no images, and no captions or splits of images."""
    sampled_file = AnnotationFile(path)
    records = []
    with closing(
        _read_rows(sampled_file, replace(options, extraction_directory=None), memory_map=True)
    ) as rows:
        for record in itertools.islice(rows, PROBE_ROW_COUNT):
            if sampled_file.embedded_keys:
                return
            records.append(record)
    if len(records) < PROBE_ROW_COUNT:
        return
    merge_split_flags(records)
    select_columns(sampled_file, records, options)
    image_column = sampled_file.columns["image"][0]
    has_known_image = any(options.is_known_image(str(row.get(image_column))) for _, row in records)
    has_annotations = (
        sampled_file.has_captions
        or sampled_file.columns["split"]
        or sampled_file.has_metadata_columns()
        or sampled_file.file_split
    )
    if has_annotations and (has_known_image or not sampled_file.warning):
        return
    if sampled_file.warning:
        raise NotCaptionsError(
            sampled_file.warning.cause_text, location=path, hint=sampled_file.warning.hint_text
        )
    raise NotCaptionsError("the table contains no captions of the dataset's images", location=path)


def _read_batches(path: str, memory_map: bool) -> Iterator[Any]:
    """Yield batches of at most `BATCH_SIZE` rows.

    With `memory_map`, reading the first rows of an Arrow file does not load their whole record batch.
    """
    import pyarrow as pa
    from pyarrow import ipc, parquet

    is_arrow = get_suffix(path) == ".arrow"
    with pa.memory_map(path) if memory_map and is_arrow else Path(path).open("rb") as file:
        if not is_arrow:
            # By default, a whole row group is read at once.
            parquet_file = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield from parquet_file.iter_batches(BATCH_SIZE)
            return
        is_ipc_file_format = file.read(6) == b"ARROW1"
        file.seek(0)
        if is_ipc_file_format:
            reader = ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = ipc.open_stream(file)
        for batch in batches:
            yield from (batch.slice(start, BATCH_SIZE) for start in range(0, len(batch), BATCH_SIZE))


def _read_rows(
    annotation_file: AnnotationFile, options: ReaderOptions, memory_map: bool
) -> Generator[Record]:
    extractor = ImageExtractor(annotation_file, options)

    def convert_cell(column: str, cell: Any, row_texts: list[str]) -> Any:
        """Replace each embedded image with its path, and other binary data with None."""
        match cell:
            case [{"bytes": _}, *_]:
                return [convert_cell(column, item, row_texts) for item in cell]
            case {"bytes": bytes(image_bytes)}:
                return extractor.extract_image(image_bytes, [str(cell.get("path")), *row_texts])
            case [float(), *_]:  # an embedding, which may be large
                return None
            case bytes():
                return (
                    extractor.extract_image(cell, row_texts) if _IMAGE_BYTES_COLUMN.search(column) else None
                )
        return cell

    rows = (row for batch in _read_batches(annotation_file.path, memory_map) for row in batch.to_pylist())
    for row_number, row in enumerate(rows, 1):
        row_texts = [cell for cell in row.values() if isinstance(cell, str)]
        yield row_number, {column: convert_cell(column, cell, row_texts) for column, cell in row.items()}
