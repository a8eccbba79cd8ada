"""How every chart looks, in a run's report and in a sweep's plots."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INK = "#4a5561"
# After Okabe and Ito's palette for colour-blind readers, with grey for a yellow that white hides.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#888888")
_DASHES = ((), (4, 2), (1, 1.5), (5, 1.5, 1, 1.5), (8, 2), (3, 1.5, 1, 1.5, 1, 1.5))
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # labels come from the user
    "text.usetex": False,
    "svg.hashsalt": "muskox",
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "axes.axisbelow": True,
    "axes.facecolor": "white",
    "grid.color": "#e1e5ea",
    "lines.linewidth": 1.6,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{f"{axis}tick.{rank}.size": 0 for axis in "xy" for rank in ("major", "minor")},
    **{f"{axis}tick.major.pad": 5 for axis in "xy"},
}


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def dashes(number: int) -> tuple[float, ...]:
    return _DASHES[number // len(_COLOURS) % len(_DASHES)]


def line(number: int) -> dict[str, Any]:
    """Arguments for `Axes.plot`."""
    pattern = dashes(number)
    return {"color": colour(number), "ls": (0, pattern) if pattern else "-", "clip_on": False}


@contextmanager
def new_figure(*, is_whole: bool) -> Iterator["Figure"]:
    """A whole figure has its own legend, whose names are left to the viewer's fonts."""
    import matplotlib  # it is slow to load, and most commands draw nothing
    from matplotlib.figure import Figure

    size, fonts = (9, "none") if is_whole else (10, "path")
    own: dict[Any, Any] = {"font.size": size, "svg.fonttype": fonts}
    with matplotlib.rc_context(_STYLE | own), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure(layout="constrained" if is_whole else None)


def encode(figure: "Figure", kind: Literal["svg", "pdf"]) -> bytes:
    drawn, date = io.BytesIO(), "Date" if kind == "svg" else "CreationDate"
    figure.savefig(drawn, format=kind, facecolor="white", metadata={date: None})
    return drawn.getvalue()
