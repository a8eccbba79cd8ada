"""The leaderboard as tables, and the files that hold them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean, stdev

from muskox import files
from muskox.errors import counted
from muskox.sweep.leaderboard import significance
from muskox.sweep.leaderboard.boards import Board
from muskox.sweep.leaderboard.entries import Trial
from muskox.sweep.tables import markup
from muskox.sweep.tables.markup import Cell, TextTable

_FIGURES = ("clean", "robust", "worst_client")
_COSTS = {"MB sent": "megabytes", "Seconds": "seconds"}
_TEST = (
    "a paired t-test over seeds and images, at a false discovery rate of "
    f"{significance.FALSE_DISCOVERIES:.0%} over all pairs of rows"
)


def to_markdown(board: Board) -> str:
    """The means alone, since the other tables are too wide for a terminal."""
    return markup.to_markdown(_lay_out(board)["leaderboard"])


def write(boards: Sequence[Board], folder: Path) -> None:
    from muskox.sweep.leaderboard import chart

    for position, board in enumerate(boards):
        name = "leaderboard" + "-earlier" * position
        markup.save(_lay_out(board, name), folder, name)
        for suffix, content in zip(("svg", "pdf"), chart.draw(board), strict=True):
            files.write(folder / f"{name}.{suffix}", content)


def _lay_out(board: Board, label: str = "leaderboard") -> dict[str, TextTable]:
    """By their LaTeX labels."""
    entries, title = board.entries, "Leaderboard" + " on earlier terms" * board.is_earlier
    is_standard = all(trial.suite == "standard" for trial in entries[0].trials)
    heads = ["Clean", "AutoAttack" if is_standard else "Robust", "Worst client"]
    names, notes = [Cell(each.name) for each in entries], [*_list_notes(board)]
    columns = {"Method": names}
    for head, figure in zip(heads, _FIGURES, strict=True):
        columns[head] = _column([each.trials for each in entries], figure)
    for head, figure in _COSTS.items():
        columns[head] = [Cell(f"{each.mean(figure):,.0f}") for each in entries]
    own = ["MB and seconds are for training once. Seconds compare only rows from one machine."]
    by_task = [
        _column([each.on(task) for each in entries], figure, has_deviation=True)
        for task in board.tasks
        for figure in _FIGURES
    ]
    rows = [*map(list, zip(names, *by_task, strict=True))]
    each_heads = ["Method", *heads * len(board.tasks)]
    tasks = TextTable(f"{title}: each task", each_heads, 1, rows, notes, (*board.tasks,))
    others = {f"{label}:tasks": tasks}
    if (wins := significance.compare(board)) is not None:
        spans = [(1 + sum(row < 0), len(row) - sum(row > 0)) for row in wins]
        columns["Rank"] = [Cell(f"{a} to {b}" if a < b else str(a)) for a, b in spans]
        own.append(f"Rank spans the places that a row may have under attack, by {_TEST}.")
        others[f"{label}:pairs"] = _lay_out_pairs(board, wins.tolist(), title)
    title += f": the mean over {counted(len(board.tasks), 'task')}"
    rows = [*map(list, zip(*columns.values(), strict=True))]
    return {label: TextTable(title, [*columns], 1, rows, [*notes, *own])} | others


def _lay_out_pairs(board: Board, wins: list[list[int]], title: str) -> TextTable:
    means = [100 * each.mean("robust") for each in board.entries]
    rows = [
        [Cell(f"{a + 1}. {each.name}")]
        + [
            Cell("" if a == b else f"{means[a] - other:+.1f}", is_best=bool(wins[a][b]))
            for b, other in enumerate(means)
        ]
        for a, each in enumerate(board.entries)
    ]
    note = f"The row's lead over the column, in points. Bold is beyond the noise, by {_TEST}."
    heads = ["Method", *(str(number + 1) for number in range(len(means)))]
    return TextTable(f"{title}: differences under attack", heads, 1, rows, [note])


def _list_notes(board: Board) -> Iterator[str]:
    entries, first = board.entries, board.entries[0].trials
    seeds = len({trial.seed for trial in first})
    suites = {"standard": "AutoAttack", "quick": "the quick suite"}
    tasks = {f"{trial.data} by {suites.get(trial.suite, trial.suite)}": None for trial in first}
    yield (
        f"Accuracy in percent, over {counted(seeds, 'seed')}. Each run is attacked on "
        f"{first[0].samples:,} test images: {', '.join(tasks)}."
    )
    if seeds == 1:
        margin = max(t.interval[1] - t.interval[0] for each in entries for t in each.trials) * 50
        yield f"A task's 95% interval is up to {margin:.1f} points each way."
    if board.left_out:
        yield f"Left out, since not every row has it: {'; '.join(board.left_out)}."
    yield (
        "Worst client is robust accuracy on test images mixed as that client's own are. It rests "
        "on few images, so it is rough."
    )
    if any(each.is_collapsed for each in entries):
        yield "† A run collapsed or diverged, and counts as 0 under attack."
    warned = {code for each in entries for trial in each.trials for code in trial.warnings}
    for code in sorted(warned - {"collapsed"}):
        which = [e.name for e in entries if any(code in trial.warnings for trial in e.trials)]
        yield f"Warning, {code.replace('-', ' ')}: {', '.join(which)}."


def _column(rows: list[list[Trial]], figure: str, *, has_deviation: bool = False) -> list[Cell]:
    values = [[100 * getattr(trial, figure) for trial in row] for row in rows]
    best = max(round(fmean(each), 1) for each in values) if figure != "worst_client" else None
    cells = []
    for each, row in zip(values, rows, strict=True):
        spread = f" ± {stdev(each):.1f}" if has_deviation and each[1:] else ""
        mean, mark = round(fmean(each), 1), "†" * any(trial.is_collapsed for trial in row)
        cells.append(Cell(f"{mean:.1f}{spread}{mark}", is_best=mean == best and not mark))
    return cells
