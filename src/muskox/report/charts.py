"""Line charts. Legends are left to the page, so no name from the data reaches matplotlib."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# After Okabe and Ito's palette for colour-blind readers, with grey for a yellow that white hides.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#888888")
_DASHES = ((), (4, 2), (1, 1.5), (5, 1.5, 1, 1.5), (8, 2), (3, 1.5, 1, 1.5, 1, 1.5))
_INK, _RULE = "#4a5561", "#e1e5ea"
# The width of a phone, so that the text is never scaled down far.
_INCHES = (3.7, 2.5)
_MOST_POINTS, _MOST_MARKERS = 500, 12


@dataclass(frozen=True)
class Line:
    label: str
    points: Sequence[tuple[float, float]]
    style: int = 0
    ringed: tuple[float, float] | None = None

    @property
    def colour(self) -> str:
        return _COLOURS[self.style % len(_COLOURS)]

    @property
    def dashes(self) -> tuple[float, ...]:
        return _DASHES[self.style // len(_COLOURS) % len(_DASHES)]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    alt: str
    uri: str


def chart(
    title: str, lines: Sequence[Line], across: str, up: Literal["accuracy", "loss"]
) -> Chart | None:
    """None where no line has a point. `across` labels the horizontal axis."""
    if not (lines := [line for line in lines if line.points]):
        return None
    form = ".1%" if up == "accuracy" else ".3g"
    ends = (f"{n.label} from {n.points[0][1]:{form}} to {n.points[-1][1]:{form}}" for n in lines)
    encoded = base64.b64encode(_svg(lines, across, up)).decode()
    alt = f"{title}: {'; '.join(ends)}."
    return Chart(title, lines, alt, f"data:image/svg+xml;base64,{encoded}")


def _svg(lines: Sequence[Line], across: str, up: str) -> bytes:
    # Imported here because it is slow to load, and most commands draw nothing.
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=_INCHES)
    figure.set_layout_engine("none")
    axes = figure.add_axes((0.15, 0.19, 0.81, 0.77), facecolor="white")
    for line in lines:
        stride = -(-len(line.points) // _MOST_POINTS)
        x, y = zip(*line.points[:-1:stride], line.points[-1], strict=True)
        marker = "o" if len(x) <= _MOST_MARKERS else ""
        dashes = (0, line.dashes) if line.dashes else "-"
        axes.plot(x, y, color=line.colour, ls=dashes, lw=1.6, marker=marker, ms=3.5, clip_on=False)
        if line.ringed:
            axes.plot(*line.ringed, "o", color=line.colour, ms=10, mfc="none", clip_on=False)
    if up == "accuracy":
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    else:
        losses = [loss for line in lines for _, loss in line.points]
        axes.set_ylim(min(0, *losses), max(1e-3, 1.08 * max(losses)))
    axes.set_xlim(0, 1.04 * max(line.points[-1][0] for line in lines) or 1)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=across == "Round", steps=[1, 2, 4, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.set_xlabel(across, color=_INK, fontsize=10)
    axes.tick_params(length=0, pad=5, labelsize=10, labelcolor=_INK)
    axes.grid(axis="y", color=_RULE)
    axes.spines[:].set_visible(False)
    drawn = io.BytesIO()
    figure.savefig(drawn, format="svg", facecolor="white", metadata={"Date": None})
    return drawn.getvalue()
