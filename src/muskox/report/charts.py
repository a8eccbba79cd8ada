"""Line charts. Legends are left to the page, so no name from the data reaches matplotlib."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from muskox.report import style

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The width of a phone, so that the text is never scaled down far.
_INCHES = (3.7, 2.5)
ROBUST = "Robust accuracy"  # across a chart of the trade
_MOST_POINTS, _MOST_MARKERS = 500, 12


@dataclass(frozen=True)
class Line:
    label: str
    points: Sequence[tuple[float, float]]
    number: int = 0  # which colour and dashes it gets
    ringed: tuple[float, float] | None = None


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    alt: str
    uri: str


def draw_chart(
    title: str,
    lines: Sequence[Line],
    up: Literal["accuracy", "loss"] = "accuracy",
    across: str = "Round",
) -> Chart | None:
    """None where no line has a point. `across` labels the horizontal axis."""
    if not (lines := [line for line in lines if line.points]):
        return None
    form = ".1%" if up == "accuracy" else ".3g"
    ends = (f"{n.label} from {n.points[0][1]:{form}} to {n.points[-1][1]:{form}}" for n in lines)
    with style.new_figure(is_whole=False) as figure:
        _draw(figure, lines, across, up)
        encoded = base64.b64encode(style.encode(figure, "svg")).decode()
    alt = f"{title}: {'; '.join(ends)}."
    return Chart(title, lines, alt, f"data:image/svg+xml;base64,{encoded}")


def _draw(figure: "Figure", lines: Sequence[Line], across: str, up: str) -> None:
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure.set_size_inches(_INCHES)
    axes = figure.add_axes((0.15, 0.19, 0.81, 0.77))
    for line in lines:
        stride = -(-len(line.points) // _MOST_POINTS)
        x, y = zip(*line.points[:-1:stride], line.points[-1], strict=True)
        marker = "o" if len(x) <= _MOST_MARKERS else ""
        axes.plot(x, y, marker=marker, ms=3.5, **style.line(line.number))
        if line.ringed:
            colour = style.colour(line.number)
            axes.plot(*line.ringed, "o", color=colour, ms=10, mfc="none", clip_on=False)
    if up == "accuracy":
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    else:
        losses = [loss for line in lines for _, loss in line.points]
        axes.set_ylim(min(0, *losses), max(1e-3, 1.08 * max(losses)))
    axes.set_xlim(0, 1.04 * max(x for line in lines for x, _ in line.points) or 1)
    if across == ROBUST:  # the few points that are gained are what matters
        shares = [share for line in lines for _, share in line.points]
        axes.set_ylim(max(0, min(shares) - 0.04), min(1, max(shares) + 0.04))
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.set_ylabel("Clean accuracy")
        axes.set_position((0.19, 0.19, 0.77, 0.77))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=across == "Round", steps=[1, 2, 4, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.set_xlabel(across)
    axes.grid(axis="y")
