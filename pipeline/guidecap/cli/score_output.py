"""The scores that `guidecap score` reports, and its `--per-image` file."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from guidecap.base.atomic import replace_atomically
from guidecap.cli.formats import create_csv_writer, escape_formula
from guidecap.cli.outputs import validate_output_file
from guidecap.datasets.origin import HASH_FIELD, hash_text

PER_IMAGE_HEADER_PATTERN = rb'"image_id","caption","(image_text|cider)",'


class ScoreGroup(NamedTuple):
    """The metrics that share a table and a signature."""

    scores: Mapping[str, float]
    per_image_scores: Mapping[str, Sequence[float]]
    format_report: Callable[[], str]  # deferred, because --json needs no bootstrap


def validate_per_image_file(file: Path | None) -> None:
    validate_output_file(file, "--per-image", "a table of per-image scores", PER_IMAGE_HEADER_PATTERN)


def write_per_image_scores(
    file: Path, captions: Mapping[int | str, str], score_groups: Sequence[ScoreGroup]
) -> None:
    """Write one row per caption, in ascending order of the first metric.

    Each row has its caption's hash, so that the file is not read as references if it is inside a dataset.
    """
    from guidecap.scoring.statistics import DECIMALS

    columns = {metric: values for group in score_groups for metric, values in group.per_image_scores.items()}
    rows = sorted(zip(captions.items(), *columns.values(), strict=True), key=lambda row: row[1])
    validate_per_image_file(file)  # again, since the file may have been created during scoring
    with (
        replace_atomically(file) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        writer = create_csv_writer(stream)
        writer.writerow(["image_id", "caption", *columns, HASH_FIELD])
        for (image_id, caption), *scores in rows:
            cells = map(escape_formula, [str(image_id), caption])
            writer.writerow([*cells, *(round(value, DECIMALS) for value in scores), hash_text(caption)])
