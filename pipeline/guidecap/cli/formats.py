"""The output formats of `guidecap caption`. Each is written one image at a time."""

import csv
import json
import os
import re
import stat
import sys
from collections import Counter
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TextIO

from guidecap.base.errors import escape_control_characters
from guidecap.base.progress import log_message
from guidecap.datasets.origin import HASH_FIELD, hash_text, record_generated_lines

if TYPE_CHECKING:
    from guidecap.api.result import CaptionResult

COCO_FILE_NAME = re.compile(r"(?:.*/)?(?:COCO_\w+_)?(\d{12})\.jpg")
OUTLIER_FIELD = "out_of_distribution"
RERANK_MODEL_FIELD = "rerank_model"


class OutputFormat(StrEnum):
    text = "text"
    jsonl = "jsonl"
    csv = "csv"
    coco = "coco"
    xmp = "xmp"  # writes sidecars, and prints as `text`


class ResultWriter:
    def __init__(
        self, output_format: OutputFormat, include_scores: bool, explanation_field: str | None
    ) -> None:
        self.output_format = output_format
        self.include_scores = include_scores
        self.explanation_field = explanation_field  # the field of a result that `--explain` adds
        self.result_count = 0
        self._output_file = _find_stdout_file() if output_format is OutputFormat.text else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self.output_format is OutputFormat.coco and not error_type:
            print("\n]" if self.result_count else "[]")

    def write_result(self, result: CaptionResult, image_id: int | str) -> None:
        match self.output_format:
            case OutputFormat.text:
                self._write_text(result)
            case OutputFormat.jsonl:
                self._write_jsonl(result)
            case OutputFormat.csv:
                self._write_csv(result)
            case OutputFormat.coco:
                self._write_coco(result, image_id)
        self.result_count += 1
        sys.stdout.flush()

    def _write_text(self, result: CaptionResult) -> None:
        lines = []
        for candidate in result.candidates:
            cells = [result.image, candidate.caption]
            if self.include_scores:
                cells.append(f"{candidate.score:.4g}")
            lines.append("\t".join(map(escape_control_characters, cells)))
        if self.explanation_field:
            lines += [f"  retrieved: {escape_control_characters(caption)}" for caption in result.retrieved]
            if result.keywords:
                lines.append(f"  keywords: {escape_control_characters(', '.join(result.keywords))}")
        if self._output_file:
            record_generated_lines(self._output_file, lines)
        print(*lines, sep="\n", flush=True)
        if result.out_of_distribution:  # not a column, because the caption readers accept this output
            log_message(f"{escape_control_characters(result.image)}: unlike any training image.")

    def _write_jsonl(self, result: CaptionResult) -> None:
        record = result.build_record(self.include_scores, self.explanation_field)
        print(json.dumps({"image": str(result.image)} | record))

    def _write_csv(self, result: CaptionResult) -> None:
        writer = create_csv_writer(sys.stdout)
        for rank, candidate in enumerate(result.candidates, 1):
            row: dict[str, object] = {
                "image": escape_formula(str(result.image)),
                "caption": escape_formula(candidate.caption),
            }
            if self.include_scores:
                row |= {"rank": rank, "log_probability": candidate.log_probability, "score": candidate.score}
            if self.explanation_field:
                texts = getattr(result, self.explanation_field)
                row[self.explanation_field] = escape_formula(" | ".join(texts))
            row[HASH_FIELD] = hash_text(candidate.caption)
            row[OUTLIER_FIELD] = result.out_of_distribution
            row["confidence"] = candidate.confidence
            if self.result_count == 0 and rank == 1:
                writer.writerow(row.keys())
            writer.writerow(row.values())

    def _write_coco(self, result: CaptionResult, image_id: int | str) -> None:
        caption = result.candidates[0].caption
        record = {
            "image_id": image_id,
            "caption": caption,
            HASH_FIELD: hash_text(caption),
            OUTLIER_FIELD: result.out_of_distribution,
        }
        if result.rerank_model:  # `score --images` reads it
            record[RERANK_MODEL_FIELD] = result.rerank_model
        print(",\n" if self.result_count else "[\n", json.dumps(record), end="")


def assign_image_ids(names_by_file: Mapping[str, str]) -> dict[str, int | str]:
    """Return a unique id for each file: its COCO number, else its name, else its path."""
    candidates_by_file: dict[str, list[int | str]] = {}
    for file, name in names_by_file.items():
        coco_match = COCO_FILE_NAME.fullmatch(name)
        coco_ids = [int(coco_match[1])] if coco_match else []
        candidates_by_file[file] = [*coco_ids, name, Path(file).as_posix(), Path(file).absolute().as_posix()]
    while True:
        id_counts = Counter(candidates[0] for candidates in candidates_by_file.values())
        conflicts = [
            candidates
            for candidates in candidates_by_file.values()
            if id_counts[candidates[0]] > 1 and len(candidates) > 1
        ]
        if not conflicts:
            return {file: candidates[0] for file, candidates in candidates_by_file.items()}
        for candidates in conflicts:
            del candidates[0]


def _find_stdout_file() -> Path | None:
    """Return the regular file that stdout is redirected to, if its directory can hold a manifest."""
    try:
        descriptor = sys.stdout.fileno()
    except OSError:  # an in-memory stream
        return None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        return None
    if sys.platform == "darwin":
        import fcntl

        file = Path(os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")))
    else:
        file = Path(f"/proc/self/fd/{descriptor}").resolve()
    return file if file.is_file() and os.access(file.parent, os.W_OK) else None


def create_csv_writer(stream: TextIO) -> Any:
    # Unquoted, a carriage return, tab or semicolon would start a new cell in some spreadsheets.
    return csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would evaluate as a formula."""
    return "'" + cell if re.match(r"[\t\r\n]|\s*[=+\-@]", cell) else cell
