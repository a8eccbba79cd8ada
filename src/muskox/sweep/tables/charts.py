"""A plot as SVG and as PDF, in the colours of the run reports."""

import math
import textwrap
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from muskox.errors import printable
from muskox.report import style
from muskox.sweep.tables.plots import Plot

_WIDTH, _LINE_OF_TEXT = 4.4, 0.19  # inches
_MOST_TICKS = 8
_DIAMOND: dict[str, Any] = {"ls": "", "marker": "D", "ms": 5, "mfc": "white"}


def draw(plot: Plot) -> tuple[bytes, bytes]:
    with style.new_figure(is_whole=True) as figure:
        axes = figure.add_subplot()
        legend = _draw_bars(axes, plot) if plot.across is None else _draw_lines(axes, plot)
        if any(series.published for series in plot.series):
            legend["Published"] = Line2D([], [], mec=style.INK, **_DIAMOND)
        labels = [_wrap(label, 60) for label in legend]
        columns = max(1, min(4, 56 // (max(map(len, labels)) + 7)))
        title = _wrap(plot.title + (f" ({plot.more:,} rows left out)" if plot.more else ""), 48)
        rows = math.ceil(len(labels) / columns) + "".join([title, *labels]).count("\n")
        bars = 0.8 + len(plot.ticks) * max(0.3, 0.12 * len(plot.series) + 0.1)
        figure.set_size_inches(_WIDTH, (2.9 if plot.across else bars) + _LINE_OF_TEXT * (rows + 1))
        figure.suptitle(title, x=0.01, ha="left", size=10, weight="bold")
        figure.legend(
            legend.values(), labels, loc="outside lower center", ncols=columns, frameon=False
        )
        return style.encode(figure, "svg"), style.encode(figure, "pdf")


def _wrap(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=3, placeholder="...")


def _range(plot: Plot) -> tuple[float, float]:
    """All that is drawn, widened to multiples of five points."""
    values = [value for series in plot.series for _, value in series.published]
    for _, figure in (point for series in plot.series for point in series.points):
        values += [figure.mean - (figure.deviation or 0), figure.mean + (figure.deviation or 0)]
    low, high = math.floor((min(values) - 1) / 5), math.ceil((max(values) + 1) / 5)
    return max(0, 5 * low), min(100, 5 * high)


def _draw_lines(axes: Axes, plot: Plot) -> dict[str, Artist]:
    legend: dict[str, Artist] = {}
    for number, series in enumerate(plot.series):
        x, y = [x for x, _ in series.points], [figure.mean for _, figure in series.points]
        spread = [figure.deviation or 0.0 for _, figure in series.points]
        line = axes.plot(x, y, marker="o", ms=3, **style.line(number))[0]
        line.set_in_layout(False)  # an empty line would stretch the layout to the page's corner
        axes.errorbar(x, y, spread, fmt="none", color=style.colour(number), lw=1)
        _draw_published(axes, series.published, style.colour(number))
        legend[series.label + " (not run)" * (not x)] = line
    if plot.ticks and max(plot.ticks) >= 10 * min(plot.ticks) > 0:
        axes.set_xscale("log")
        axes.minorticks_off()
    if 0 < len(plot.ticks) <= _MOST_TICKS:
        axes.set_xticks([*plot.ticks], [*plot.ticks.values()])
    elif not plot.ticks:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.set_xlim(left=0)
    axes.set(ylim=_range(plot), ylabel="Accuracy (%)", xlabel=_wrap(plot.across or "", 48))
    axes.grid(axis="y")
    return legend


def _draw_bars(axes: Axes, plot: Plot) -> dict[str, Artist]:
    legend: dict[str, Artist] = {}
    height = 0.8 / len(plot.series)
    for number, series in enumerate(plot.series):
        colour, offset = style.colour(number), (number + 0.5) * height - 0.4
        for row, figure in series.points:
            axes.barh(row + offset, figure.mean, height, color=colour, xerr=figure.deviation)
        _draw_published(axes, [(value, row + offset) for row, value in series.published], colour)
        legend[series.label] = Patch(color=colour)
    finished = {row for series in plot.series for row, _ in series.points}
    names = [name + " (no result)" * (row not in finished) for row, name in plot.ticks.items()]
    axes.set_yticks([*plot.ticks], [_wrap(name, 28) for name in names])
    # A bar's length means nothing unless it starts at zero.
    axes.set(xlim=(0, _range(plot)[1]), ylim=(len(plot.ticks) - 0.5, -0.5), xlabel="Accuracy (%)")
    axes.grid(axis="x")
    return legend


def _draw_published(axes: Axes, points: list[tuple[float, float]], colour: str) -> None:
    for x, y in points:
        axes.plot(x, y, mec=colour, mew=1.2, clip_on=False, zorder=3, **_DIAMOND)
