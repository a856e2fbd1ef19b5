"""The HTML page of a comparison: the score differences, and each run's caption for each image."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from guidecap.base.progress import log_message
from guidecap.evaluation.comparison import Comparison
from guidecap.reporting.charts import Axis, build_length_chart
from guidecap.reporting.page import Card, add_card_keywords, render_page, subsample_evenly
from guidecap.reporting.thumbnails import ImageFile, create_thumbnails
from guidecap.scoring import record, table
from guidecap.scoring.describe import compute_length_distribution
from guidecap.scoring.keywords import summarize_keywords
from guidecap.scoring.ranking_metric import get_image_score
from guidecap.scoring.statistics import ScoredImage


def render_comparison_page(comparison: Comparison, image_files: Iterable[ImageFile]) -> bytes:
    """Return the page. `image_files` are the candidate paths of the images, most likely first."""
    runs = comparison.ranked_runs
    redact_paths = _create_path_redactor(comparison)
    context = {
        "comparison": comparison,
        "redact_paths": redact_paths,
        "run_names": [redact_paths(run.name) for run in comparison.listed_runs],
        "image_count": comparison.image_count,
        "metric_label": comparison.metric_label,
        "classify_difference": table.classify_difference,
    }
    if not comparison.is_pair:
        images_by_rank = [runs[standing.run_index].images for standing in comparison.standings]
        cards = _build_cards(images_by_rank, comparison, image_files)
        keyword_summary = {}
        if not comparison.is_leaderboard:
            keyword_summary = summarize_keywords(
                {image.image_id: image.caption for image in runs[0].images},
                {image.image_id: image.references for image in runs[0].images},
                comparison.keyword_spec,
            )
            add_card_keywords(cards, keyword_summary)
        return render_page(
            "ranking.html",
            format_difference_cells=table.format_difference_cells,
            signature=record.compute_signature(runs[0].images),
            keyword_summary=keyword_summary,
            cards=cards,
            **context,
        )
    differences = list(comparison.differences.values())
    bounds = [bound for difference in differences for bound in (difference.low, difference.high)]
    length_distributions = {
        label: compute_length_distribution(run.images) for label, run in zip("AB", runs, strict=True)
    }
    return render_page(
        "comparison.html",
        difference_rows=table.build_difference_rows(comparison.differences),
        differences=differences,
        axis=Axis.fit_values([0, *bounds], 3, 97),  # percent of the cell's width
        gains=[pair.gain for pair in comparison.image_pairs],
        length_chart=build_length_chart(length_distributions),
        cards=_build_cards([run.images for run in runs], comparison, image_files),
        **context,
    )


def _create_path_redactor(comparison: Comparison) -> Callable[[object], str]:
    """Return a formatter that abbreviates the absolute paths in the runs' names and parameters.

    A page may be shared, so it must not reveal the directory layout.
    """
    values = [value for run in comparison.listed_runs for value in (run.name, *run.params.values())]
    absolute_paths = {value for value in values if isinstance(value, str) and Path(value).is_absolute()}
    paths_by_length = sorted(absolute_paths, key=len, reverse=True)

    def redact_paths(value: object) -> str:
        text = table.format_parameter_value(value)
        for path in paths_by_length:
            text = text.replace(path, _abbreviate_path(path))
        return text

    return redact_paths


def _abbreviate_path(absolute_path: str) -> str:
    return "/".join(["…", *Path(absolute_path).parts[1:][-2:]])


def _build_cards(
    images_by_run: list[list[ScoredImage]], comparison: Comparison, image_files: Iterable[ImageFile]
) -> list[Card]:
    metric = comparison.ranking_metric

    def compute_card_score(images: Sequence[ScoredImage]) -> float:
        scores = [get_image_score(image, metric) for image in images]
        return scores[1] - scores[0] if comparison.is_pair else statistics.fmean(scores)

    # Each row has one image as scored in every run, and the hash of its file.
    rows = zip(zip(*images_by_run, strict=True), comparison.image_hashes, strict=True)
    displayed_rows = subsample_evenly(sorted(rows, key=lambda row: compute_card_score(row[0])))
    urls = _create_thumbnails_by_hash({sha256 for _, sha256 in displayed_rows}, image_files)
    missing_count = sum(sha256 not in urls for _, sha256 in displayed_rows)
    if missing_count:
        log_message(f"Note: {missing_count:,} of {len(displayed_rows):,} images are missing or have changed.")
    return [
        Card(
            id=str(images[0].image_id),
            thumbnail=urls.get(sha256),
            score=round(compute_card_score(images), 3),
            captions=[(image.caption, round(get_image_score(image, metric), 3)) for image in images],
            references=images[-1].references,
            retrieved=[],
        )
        for images, sha256 in displayed_rows
    ]


def _create_thumbnails_by_hash(image_hashes: set[str], image_files: Iterable[ImageFile]) -> dict[str, str]:
    """Return a data URL for each hash that has a readable file, trying its `image_files` in order."""
    candidates_by_hash: dict[str, list[ImageFile]] = defaultdict(list)
    for image_file in image_files:
        if image_file.sha256 in image_hashes and image_file not in candidates_by_hash[image_file.sha256]:
            candidates_by_hash[image_file.sha256].append(image_file)
    urls: dict[str, str] = {}
    while True:
        batch = [files.pop(0) for sha256, files in candidates_by_hash.items() if files and sha256 not in urls]
        if not batch:
            return urls
        for image_file, url in zip(batch, create_thumbnails(batch, len(image_hashes)), strict=True):
            if isinstance(url, str):
                urls[image_file.sha256] = url
