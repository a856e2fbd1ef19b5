"""A study's Markdown table of measured and published scores."""

import hashlib
import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tabulate import tabulate

from guidecap.base import paths
from guidecap.runs.run import Run
from guidecap.scoring import record
from guidecap.scoring.statistics import METRICS
from guidecap.studies.definition import PublishedSplits, Study

# Matches a file that contains only the output of `format_results_table`. It does not depend on the columns or
# on the separator row, so that it also matches the tables of guidecap 0.1 and 0.2.
TABLE_PATTERN = rb".* On the (val|test) images of .*\n\s*\n(\|.*\n)+\Z"
COLUMN_HEADINGS = METRICS | {"length_mean": "Length", "length_sd": "Length s.d."}
INTERVAL_METRICS = ("bleu4", "cider", "keyword_f1")


def hash_image_ids(image_ids: Iterable[object]) -> str:
    return hashlib.sha256("\n".join(sorted(map(str, image_ids))).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class ExperimentResult:
    """The metrics of one experiment on one split, and the identity of its dataset."""

    metrics: dict[str, float]
    intervals: dict[str, list[float]]
    dataset: dict[str, Any]  # metrics/dataset.json
    test_ids_hash: str
    keyword_signature: str = ""

    @classmethod
    def read_run(cls, run: Run, split: str) -> Self:
        scores = json.loads(run.read_file(paths.METRICS / "scores.json"))
        caption_statistics = json.loads(run.read_file(paths.METRICS / "captions.json"))
        dataset = json.loads(run.read_file(paths.METRICS / "dataset.json"))
        test_images = record.load_images(run.read_file(record.get_images_path("test")))
        intervals = json.loads(run.read_file(record.INTERVALS_PATH))
        return cls(
            metrics=scores[split] | caption_statistics[split],
            intervals=intervals[split],
            dataset=dataset,
            test_ids_hash=hash_image_ids(image.image_id for image in test_images),
            keyword_signature=test_images[0].keyword_signature,
        )

    def uses_splits(self, splits: PublishedSplits) -> bool:
        image_counts = [self.dataset["images"][split] for split in ("train", "val", "test")]
        has_random_splits = "drawn" in self.dataset["splits"]
        has_same_test_ids = splits.test_ids in (None, self.test_ids_hash)
        return image_counts == splits.images and not has_random_splits and has_same_test_ids


type ResultsByRow = Mapping[str, Sequence[ExperimentResult]]


def format_results_table(
    study: Study, results_by_row: ResultsByRow, split: str, overrides: Sequence[str] = ()
) -> str:
    """Return a description and a Markdown table.

    `results_by_row` has one result per seed, and none for a failed row. `overrides` are `key=value` strings.
    """
    results = [result for row_results in results_by_row.values() for result in row_results]
    splits = study.published_on
    is_comparable = bool(splits and split == "test" and all(result.uses_splits(splits) for result in results))
    dataset_names = sorted({result.dataset["name"] for result in results})
    seed_count = max(map(len, results_by_row.values()))

    title = study.title if study.title.endswith((".", "?", "!")) else f"{study.title}."
    sentences = [title, f"On the {split} images of {' and '.join(dataset_names)}."]
    if overrides:
        sentences.append(f"Every row has {', '.join(f'`{override}`' for override in overrides)}.")
    if seed_count > 1:
        sentences.append(f"Mean ± standard deviation of {seed_count} seeds.")
    if splits and study.has_published_scores and not is_comparable:
        sentences.append(f"The published scores are omitted: they are for the test split of {splits.name}.")

    columns = _build_columns(study, results_by_row, include_published=is_comparable)
    if "keyword_f1" in study.columns and len({result.keyword_signature for result in results}) > 1:
        columns = {
            name: cells for name, cells in columns.items() if not name.startswith(METRICS["keyword_f1"])
        }
        sentences.append("Keyword F1 is omitted: the rows differ in `score.keywords` or `bow.language`.")
    table = tabulate(columns, headers="keys", tablefmt="github", disable_numparse=True)
    return " ".join(sentences) + "\n\n" + table


def _build_columns(
    study: Study, results_by_row: ResultsByRow, *, include_published: bool
) -> dict[str, list[str]]:
    """Return the cells of each column, by heading."""
    columns = {"": [label.replace("|", r"\|") for label in results_by_row]}
    for metric in study.columns:
        heading = COLUMN_HEADINGS[metric]
        columns[heading] = [_format_mean(results, metric) for results in results_by_row.values()]
        published_cells = [str(study.rows[label].published.get(metric, "")) for label in results_by_row]
        if include_published and any(published_cells):
            columns[f"{heading}, paper"] = published_cells
    for interval_metric in INTERVAL_METRICS:
        if interval_metric in study.columns:
            columns[f"{COLUMN_HEADINGS[interval_metric]}, 95%"] = [
                _format_mean_interval(results, interval_metric) for results in results_by_row.values()
            ]
    return columns


def _format_mean(results: Sequence[ExperimentResult], metric: str) -> str:
    if not results:
        return "failed"
    values = [result.metrics[metric] for result in results]
    deviation = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.1f}{deviation}"


def _format_mean_interval(results: Sequence[ExperimentResult], metric: str) -> str:
    intervals = [result.intervals[metric] for result in results]
    return " to ".join(f"{statistics.fmean(bounds):.1f}" for bounds in zip(*intervals, strict=True))
