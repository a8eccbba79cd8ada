"""The leaderboard as one picture."""

from collections.abc import Sequence
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from muskox.errors import printable
from muskox.report import style
from muskox.sweep.leaderboard.boards import Board
from muskox.sweep.leaderboard.entries import Entry, Trial

_WIDTH, _ROW, _MARGINS = 10.5, 0.24, 1.25  # inches
_LONGEST = 32
_ROBUST, _CLEAN, _WORST = style.colour(0), style.colour(2), style.colour(4)
_COLUMNS = {"Mean\nclean": ("clean", 100), "Mean\nrobust": ("robust", 100)}
_COLUMNS |= {"MB\nsent": ("megabytes", 1), "Time\n(s)": ("seconds", 1)}


def draw(board: Board) -> tuple[bytes, bytes]:
    """As SVG and as PDF."""
    entries, tasks = board.entries, board.tasks
    line = "its range over the seeds" if entries[0].on(tasks[0])[1:] else "its 95% interval"
    with style.new_figure(is_whole=True) as figure:
        figure.set_size_inches(_WIDTH, _MARGINS + _ROW * len(entries))
        widths = [*[1] * len(tasks), 1.5]
        panels = figure.subplots(1, len(widths), sharey=True, width_ratios=widths)
        for task, axes in zip(tasks, panels, strict=False):
            _draw_task(axes, [each.on(task) for each in entries])
        _draw_means(panels[-1], entries)
        panels[0].set_yticks(range(len(entries)), [*map(_label, entries)])
        panels[0].set_ylim(len(entries) - 0.4, -0.6)
        legend = {
            f"Under attack, with {line}": Patch(color=_ROBUST),
            "The same, at the worst client": Line2D([], [], ls="", marker="D", ms=4, c=_WORST),
            "Clean": Line2D([], [], ls="", marker="o", ms=5, c=_CLEAN),
        }
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
        return style.encode(figure, "svg"), style.encode(figure, "pdf")


def _label(entry: Entry) -> str:
    name = printable(entry.name)
    return name[:_LONGEST] + "..." * bool(name[_LONGEST:]) + " (collapsed)" * entry.is_collapsed


def _draw_task(axes: Axes, seeds: list[list[Trial]]) -> None:
    def means(figure: str) -> list[float]:
        return [100 * fmean(getattr(trial, figure) for trial in row) for row in seeds]

    rows = range(len(seeds))
    spans = [[trial.robust for trial in row] if row[1:] else row[0].interval for row in seeds]
    low, high = ([100 * end(span) for span in spans] for end in (min, max))
    axes.barh(rows, means("robust"), 0.62, color=_ROBUST)
    axes.hlines(rows, low, high, color="black", lw=0.8)
    axes.scatter(means("worst_client"), rows, s=14, c=_WORST, marker="D", zorder=3)
    axes.scatter(means("clean"), rows, s=20, c=_CLEAN, zorder=3)
    axes.set_title(seeds[0][0].task.replace(", ", "\n"), size=9, weight="bold")
    axes.set(xlim=(-3, 103), xticks=[0, 25, 50, 75, 100], xlabel="Accuracy (%)")
    axes.grid(axis="x")


def _draw_means(axes: Axes, entries: Sequence[Entry]) -> None:
    for column, (head, (name, factor)) in enumerate(_COLUMNS.items(), 1):
        axes.text(column, -0.85, head, ha="right", va="bottom", weight="bold")
        for row, each in enumerate(entries):
            text = f"{factor * each.mean(name):,.{int(factor > 1)}f}"
            axes.text(column, row, text, ha="right", va="center")
    axes.set(xlim=(0, len(_COLUMNS)), xticks=[])
