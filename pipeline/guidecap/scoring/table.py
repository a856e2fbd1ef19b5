"""Format scores as plain text, which is identical on a terminal and in a log."""

import json
from collections.abc import Mapping, Sequence

from tabulate import tabulate

from guidecap.base.errors import escape_control_characters
from guidecap.scoring.bootstrap import CONFIDENCE_LEVEL, Difference
from guidecap.scoring.statistics import METRICS

TERMINAL_WIDTH = 100
INTERVAL_HEADING = f"{CONFIDENCE_LEVEL:.0%} interval"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return one line per row, with the first column left-aligned and the others right-aligned."""
    # tabulate interprets some control characters, and cannot measure the width of the others.
    escaped_rows = [list(map(escape_control_characters, row)) for row in rows]
    return tabulate(
        escaped_rows,
        tablefmt="plain",
        colglobalalign="right",
        colalign=["left"],
        disable_numparse=True,
        preserve_whitespace=True,
    )


def format_scores_table(scores_by_split: Mapping[str, Mapping[str, float]]) -> str:
    """Return a table with one row per split."""
    rows = [
        [split, *(f"{scores[metric]:.2f}" for metric in METRICS)] for split, scores in scores_by_split.items()
    ]
    return format_table([["", *METRICS.values()], *rows])


def format_intervals_table(scores: Mapping[str, float], intervals: Mapping[str, Sequence[float]]) -> str:
    """Return a table with one row per metric."""
    rows = [
        [label, f"{scores[metric]:.2f}", format_interval(intervals[metric])]
        for metric, label in METRICS.items()
    ]
    return format_table([["", "score", INTERVAL_HEADING], *rows])


def format_interval(bounds: Sequence[float]) -> str:
    low, high = bounds
    return f"{low:.2f} to {high:.2f}"


def build_difference_rows(differences: Mapping[str, Difference]) -> list[list[str]]:
    """Return a header row, then one row per metric."""
    rows = [["", "A", "B", "B - A", INTERVAL_HEADING, "p", ""]]
    for metric, difference in differences.items():
        scores = [f"{difference.before:.2f}", f"{difference.after:.2f}"]
        outcome = classify_difference(difference)
        conclusion = f"B is {outcome}" if difference.is_significant else outcome
        rows.append([METRICS[metric], *scores, *format_difference_cells(difference), conclusion])
    return rows


def format_difference_cells(difference: Difference) -> list[str]:
    """Return the gain, its interval and its p-value."""
    p_value = "<0.001" if difference.p_value < 0.001 else f"{difference.p_value:.3f}"
    return [f"{difference.gain:+.2f}", f"{difference.low:+.2f} to {difference.high:+.2f}", p_value]


def classify_difference(difference: Difference) -> str:
    if not difference.is_significant:
        return "unclear"
    return "better" if difference.low + difference.high > 0 else "worse"


def format_parameter_value(value: object) -> str:
    """Return `value` as it would be written in params.yaml."""
    return value if isinstance(value, str) and value else json.dumps(value, default=str)
