"""Print a comparison as text that fits a terminal, or as JSON."""

import json
import textwrap
from collections.abc import Iterator, Sequence

from guidecap.base.errors import escape_control_characters
from guidecap.evaluation.comparison import Comparison, ImagePair
from guidecap.scoring import record
from guidecap.scoring.ranking import RankingEntry
from guidecap.scoring.statistics import METRICS
from guidecap.scoring.table import (
    INTERVAL_HEADING,
    TERMINAL_WIDTH,
    build_difference_rows,
    classify_difference,
    format_difference_cells,
    format_interval,
    format_parameter_value,
    format_table,
)

COLUMN_GAP = 2


def print_summary(comparison: Comparison, example_count: int = 0, with_intervals: bool = False) -> None:
    """Print `comparison`. For two runs, `with_intervals` adds the intervals of each run's own scores."""
    names = [run.name for run in comparison.ranked_runs]
    images = f"{comparison.image_count:,} {comparison.image_description}"
    if comparison.is_pair:
        heading = f"A is {names[0]} and B is {names[1]}, on {images}."
        improved_pairs = [pair for pair in comparison.image_pairs[:example_count] if pair.gain > 0]
        worsened_pairs = [pair for pair in comparison.image_pairs[::-1][:example_count] if pair.gain < 0]
        body = [
            _format_parameter_changes(comparison),
            _format_intervals(comparison, "AB") if with_intervals else [],
            _format_table_lines(build_difference_rows(comparison.differences)),
            _format_baselines(comparison, 0, "A"),
            _format_baselines(comparison, 1, "B"),
        ]
        footer = [
            _format_examples(f"Gained most, by {comparison.metric_label}", improved_pairs),
            _format_examples(f"Lost most, by {comparison.metric_label}", worsened_pairs),
        ]
    elif comparison.is_leaderboard:
        heading = f"Ranked by {comparison.metric_label} on {images}, with {INTERVAL_HEADING}s."
        body = [_format_leaderboard(comparison), *_format_detail_tables(comparison)]
        best_index = comparison.standings[0].run_index
        body.append(_format_baselines(comparison, best_index, names[best_index]))
        footer = [_wrap_paragraphs([run.reason for run in comparison.unranked_runs])]
    else:
        heading = f"{names[0]}, on {images}."
        body = [_format_intervals(comparison, ["score"]), _format_baselines(comparison, 0, names[0])]
        footer = [[record.compute_signature(comparison.ranked_runs[0].images)]]
    header = _wrap_paragraphs([heading, *comparison.notes])
    sections = [header, *body, _wrap_paragraphs(comparison.format_caveats()), *footer]
    print("\n\n".join("\n".join(map(escape_control_characters, lines)) for lines in sections if lines))


def print_json(comparison: Comparison) -> None:
    """Print the runs in input order. Each after the first has its paired differences from the first."""
    first_run = comparison.ranked_runs[0]
    records_by_index = {}
    for rank, standing in enumerate(comparison.standings, 1):
        run = comparison.ranked_runs[standing.run_index]
        run_record = {
            "name": run.name,
            "rank": rank,
            "seeds": run.trainings.seed_count,
            "scores": standing.scores,
            "intervals": standing.intervals,
        }
        run_record["baselines"] = comparison.get_baseline_report(standing.run_index).serialize()
        if standing.run_index > 0:
            differences = comparison.compute_differences_from_first(standing.run_index)
            run_record["differences"] = {
                metric: difference.serialize() for metric, difference in differences.items()
            }
        if len(comparison.ranked_runs) > 1:
            run_record[f"{comparison.ranking_metric}_from_best"] = standing.difference_from_best.serialize()
        records_by_index[standing.run_index] = run_record
    summary = {
        "images": comparison.image_count,
        "signature": record.compute_signature(first_run.images),
        "ranking_metric": comparison.ranking_metric,
        "notes": comparison.warnings + comparison.notes,
        "runs": [records_by_index[index] for index in sorted(records_by_index)],
        "unranked": [
            {"name": run.name, "state": run.state, "reason": run.reason} for run in comparison.unranked_runs
        ],
    }
    print(json.dumps(summary, indent=1))


def _format_parameter_changes(comparison: Comparison) -> list[str]:
    changes = [
        f"  {name}: {format_parameter_value(before)} -> {format_parameter_value(after)}"
        for name, (before, after) in comparison.differing_parameters.items()
    ]
    if changes:
        return ["Parameters that differ:", *changes]
    return ["No parameter differs."] if comparison.has_parameters else []


def _format_intervals(comparison: Comparison, run_labels: Sequence[str]) -> list[str]:
    rows = [["", *(heading for label in run_labels for heading in (label, INTERVAL_HEADING))]]
    standings = sorted(comparison.standings, key=lambda standing: standing.run_index)
    for metric, metric_label in METRICS.items():
        row = [metric_label]
        for standing in standings:
            row += [f"{standing.scores[metric]:.2f}", format_interval(standing.intervals[metric])]
        rows.append(row)
    return _format_table_lines(rows)


def _format_baselines(comparison: Comparison, run_index: int, run_label: str) -> list[str]:
    report = comparison.get_baseline_report(run_index)
    verdict_lines = _wrap_paragraphs([f"{run_label}: {report.format_verdict()}"])
    return verdict_lines + _format_table_lines(report.build_rows())


def _format_leaderboard(comparison: Comparison) -> list[str]:
    metrics = "bleu4", "meteor", comparison.ranking_metric
    rows = [[*(METRICS[metric] for metric in metrics), ""]]
    for index, standing in enumerate(comparison.standings):
        cells = [_format_score_cell(standing, metric) for metric in metrics]
        verdict = "best" if index == 0 else classify_difference(standing.difference_from_best)
        rows.append([*cells, verdict])
    rows += ([""] * len(metrics) + [run.state] for run in comparison.unranked_runs)
    scores_width = max(map(len, _format_table_lines([["", *row] for row in rows])))
    labels = _format_run_labels(comparison, TERMINAL_WIDTH - scores_width)
    return _format_table_lines([[label, *row] for label, row in zip(labels, rows, strict=True)])


def _format_score_cell(standing: RankingEntry, metric: str) -> str:
    return "{:.1f} ({:.1f}-{:.1f})".format(standing.scores[metric], *standing.intervals[metric])


def _format_detail_tables(comparison: Comparison) -> Iterator[list[str]]:
    """Yield each run's gap from the best, keyword F1 and differing parameters, split to fit the terminal."""
    columns: list[tuple[str, ...]] = []
    if len(comparison.ranked_runs) > 1:
        empty_row = ["", "", ""]
        rows = [[f"{comparison.metric_label} - best", INTERVAL_HEADING, "p"], empty_row]
        rows += (
            format_difference_cells(standing.difference_from_best) for standing in comparison.standings[1:]
        )
        rows += [empty_row] * len(comparison.unranked_runs)
        columns += zip(*rows, strict=True)
    keyword_cells = [_format_score_cell(standing, "keyword_f1") for standing in comparison.standings]
    columns.append((METRICS["keyword_f1"], *keyword_cells, *[""] * len(comparison.unranked_runs)))
    max_cell_width = TERMINAL_WIDTH // 2 - COLUMN_GAP
    for name, values in comparison.differing_parameters.items():
        columns.append(
            tuple(_truncate_text(format_parameter_value(cell), max_cell_width) for cell in (name, *values))
        )
    labels = _format_run_labels(comparison, TERMINAL_WIDTH // 2)
    while columns:
        column_count = len(columns)
        while _measure_table_width([labels, *columns[:column_count]]) > TERMINAL_WIDTH:
            column_count -= 1
        yield _format_table_lines(list(zip(labels, *columns[:column_count], strict=True)))
        del columns[:column_count]


def _measure_table_width(columns: Sequence[Sequence[str]]) -> int:
    return sum(max(map(len, column)) + COLUMN_GAP for column in columns) - COLUMN_GAP


def _format_run_labels(comparison: Comparison, max_width: int) -> list[str]:
    """Return an empty heading, then each run's rank and name."""
    ranks_and_names = [
        (str(rank), comparison.ranked_runs[standing.run_index].name)
        for rank, standing in enumerate(comparison.standings, 1)
    ]
    rank_width = len(ranks_and_names[-1][0])
    ranks_and_names += (("-", run.name) for run in comparison.unranked_runs)
    name_width = max_width - rank_width - 1
    return [
        "",
        *(f"{rank:>{rank_width}} {_truncate_text(name, name_width)}" for rank, name in ranks_and_names),
    ]


def _truncate_text(text: str, max_width: int) -> str:
    """Replace the middle of a long `text` with dots, since names and paths tend to differ at their ends."""
    text = escape_control_characters(text)
    if len(text) <= max_width:
        return text
    prefix_length = (max_width - 3) // 3
    suffix_length = max_width - 3 - prefix_length
    return f"{text[:prefix_length]}...{text[-suffix_length:]}"


def _format_examples(title: str, pairs: list[ImagePair]) -> list[str]:
    lines = [f"{title}:"] if pairs else []
    for pair in pairs:
        lines += [
            f"  {pair.before.image_id}  {pair.before_score:.1f} -> {pair.after_score:.1f}",
            f"    A: {pair.before.caption}",
            f"    B: {pair.after.caption}",
        ]
    return lines


def _format_table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    return format_table(rows).split("\n")


def _wrap_paragraphs(paragraphs: Sequence[str]) -> list[str]:
    return [
        line
        for paragraph in paragraphs
        for line in textwrap.wrap(
            escape_control_characters(paragraph), TERMINAL_WIDTH, break_on_hyphens=False
        )
    ]
