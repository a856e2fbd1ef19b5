"""Chart geometry: the mapping from data values to SVG coordinates. templates/macros.html draws the charts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

CHART_WIDTH = 440
CHART_HEIGHT = 200
PLOT_LEFT = 40
PLOT_RIGHT = CHART_WIDTH - 12
PLOT_TOP = 10
PLOT_BOTTOM = CHART_HEIGHT - 38
MIN_LENGTH_PERCENTAGE = 0.1  # rarer lengths do not extend the axis of a length chart

type Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Axis:
    min_value: float
    max_value: float
    ticks: list[float]
    start: float  # the coordinate of `min_value`
    end: float  # the coordinate of `max_value`

    @classmethod
    def fit_values(
        cls, values: Sequence[float], start: float, end: float, *, is_discrete: bool = False
    ) -> Self:
        """Return an axis that covers `values`, with ticks at round numbers.

        If `is_discrete`, the ticks are integers and the range is not extended to the next tick.
        """
        min_value = min(values)
        max_value = max(values)
        if min_value == max_value and not is_discrete:
            max_value += 1
        value_range = max_value - min_value
        min_step = max(value_range / 8, 1) if is_discrete else value_range / 5
        magnitude = 10 ** math.floor(math.log10(min_step))
        step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= min_step)
        tick_indices = range(math.floor(min_value / step), math.ceil(max_value / step) + 1)
        ticks = [round(index * step, 10) for index in tick_indices]
        if is_discrete:
            inner_ticks = [tick for tick in ticks if min_value <= tick <= max_value]
            return cls(min_value - 0.5, max_value + 0.5, inner_ticks, start, end)
        return cls(ticks[0], ticks[-1], ticks, start, end)

    def map_value(self, value: float) -> float:
        """Return the coordinate of `value`."""
        fraction = (value - self.min_value) / (self.max_value - self.min_value)
        return round(self.start + fraction * (self.end - self.start), 2)


@dataclass(frozen=True)
class Chart:
    series: Mapping[str, Points]
    x_axis: Axis
    y_axis: Axis
    size: tuple[int, int] = (CHART_WIDTH, CHART_HEIGHT)

    @classmethod
    def fit_series(cls, series: Mapping[str, Points], *, include_zero: bool = False) -> Self:
        """Return a chart of the finite points of `series`, whose x values are integers such as epochs."""
        finite_series = {
            name: [(x, y) for x, y in points if math.isfinite(y)] for name, points in series.items()
        }
        all_points = [point for points in finite_series.values() for point in points] or [(1, 0)]
        x_values, y_values = zip(*all_points, strict=True)
        return cls(
            finite_series,
            Axis.fit_values(x_values, PLOT_LEFT, PLOT_RIGHT, is_discrete=True),
            Axis.fit_values([*y_values, 0] if include_zero else y_values, PLOT_BOTTOM, PLOT_TOP),
        )


def build_length_chart(distributions: Mapping[str, Sequence[tuple[int, float, float]]]) -> Chart:
    """Return a chart of percentages by length.

    `distributions` maps a run's name to rows of (length, fraction of captions, fraction of references).
    """
    first_distribution = next(iter(distributions.values()))
    percentages = {"references": {length: 100 * fraction for length, _, fraction in first_distribution}}
    for name, rows in distributions.items():
        percentages[name] = {length: 100 * fraction for length, fraction, _ in rows}
    # A single very long reference would compress the rest of the distribution.
    frequent_lengths = [
        length
        for by_length in percentages.values()
        for length, percentage in by_length.items()
        if percentage >= MIN_LENGTH_PERCENTAGE
    ]
    lengths = range(min(frequent_lengths, default=0), max(frequent_lengths, default=0) + 1)
    series = {
        name: [(length, by_length.get(length, 0)) for length in lengths]
        for name, by_length in percentages.items()
    }
    return Chart.fit_series(series, include_zero=True)
