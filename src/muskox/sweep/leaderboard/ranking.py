"""The leaderboard as tables, and the files that hold them."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from muskox import files
from muskox.sweep.leaderboard.entries import Entry, Trial
from muskox.sweep.tables import markup
from muskox.sweep.tables.markup import Cell, TextTable

_ACCURACIES = {"Clean": "clean", "AutoAttack": "robust", "Worst client": "worst_client"}
_COSTS = {"MB sent": "megabytes", "Seconds": "seconds"}


def rank(entries: Sequence[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda e: (e.is_collapsed, -e.mean("robust"), e.name))


def to_markdown(entries: Sequence[Entry]) -> str:
    """The means alone, since the other table is too wide for a terminal."""
    return markup.to_markdown(_lay_out(entries)[0])


def write(entries: Sequence[Entry], folder: Path) -> None:
    from muskox.sweep.leaderboard import chart

    means, tasks = _lay_out(entries)
    markup.save({"leaderboard": means, "leaderboard:tasks": tasks}, folder, "leaderboard")
    for suffix, content in zip(("svg", "pdf"), chart.draw(entries), strict=True):
        files.write(folder / f"leaderboard.{suffix}", content)


def _lay_out(entries: Sequence[Entry]) -> list[TextTable]:
    names, tasks = [Cell(each.name) for each in entries], entries[0].trials
    means = [_column([each.trials for each in entries], name) for name in _ACCURACIES.values()]
    costs = [[Cell(f"{each.mean(name):,.0f}") for each in entries] for name in _COSTS.values()]
    by_task = [
        _column([[each.trials[position]] for each in entries], name)
        for position in range(len(tasks))
        for name in _ACCURACIES.values()
    ]
    margin = max(t.interval[1] - t.interval[0] for each in entries for t in each.trials) * 50
    notes = [
        f"Accuracy in percent, at one seed. AutoAttack is on {tasks[0].samples:,} test images a "
        f"task, with a 95% interval of up to {margin:.1f} points each way.",
        "Worst client is AutoAttack on test images mixed as that client's own are. It rests on "
        "few images, so it is rough.",
    ]
    if any(each.is_collapsed for each in entries):
        notes.append("† The model has collapsed on a task, which is not robustness.")
    warned = {code for each in entries for trial in each.trials for code in trial.warnings}
    for code in sorted(warned - {"collapsed"}):
        which = [e.name for e in entries if any(code in trial.warnings for trial in e.trials)]
        notes.append(f"Warning, {code.replace('-', ' ')}: {', '.join(which)}.")
    cost = "MB and seconds are for training once. Seconds compare only rows from one machine."
    return [
        TextTable(
            f"Leaderboard: the mean over {len(tasks)} tasks",
            ["Method", *_ACCURACIES, *_COSTS],
            1,
            [*map(list, zip(names, *means, *costs, strict=True))],
            [*notes, cost],
        ),
        TextTable(
            "Leaderboard: each task",
            ["Method", *[*_ACCURACIES] * len(tasks)],
            1,
            [*map(list, zip(names, *by_task, strict=True))],
            notes,
            tuple(trial.task for trial in tasks),
        ),
    ]


def _column(rows: list[list[Trial]], figure: str) -> list[Cell]:
    means = [round(100 * fmean(getattr(t, figure) for t in row), 1) for row in rows]
    marks = [any(trial.is_collapsed for trial in row) for row in rows]
    is_ranked = figure != "worst_client"
    best = max((mean for mean, mark in zip(means, marks, strict=True) if not mark), default=None)
    return [
        Cell(f"{mean:.1f}" + "†" * mark, is_best=is_ranked and mean == best and not mark)
        for mean, mark in zip(means, marks, strict=True)
    ]
