"""A release's sweeps resume, and its leaderboard keeps a user's row."""

from pathlib import Path

from tests.released import harness
from tests.released.checks import QUIET, assert_ends_as, assert_holds, for_each_release, read_bytes

pytestmark = QUIET


def to_figures(row):
    return {key: float(cell) if key.endswith(" mean") else cell for key, cell in row.items()}


@for_each_release("sweep")
def test_a_sweep_keeps_its_results_and_runs_only_the_rest(expected):
    sweep = expected["sweep"]
    begun = read_bytes("sweep/runs/*/metrics.jsonl")
    finished = len(read_bytes("sweep/runs/*/model.safetensors"))
    harness.run_command(*sweep["command"])

    assert len([*Path("sweep/runs").iterdir()]) == len(sweep["table"])
    assert all(path.read_bytes().startswith(lines) for path, lines in begun.items())
    for run, ending in sweep["endings"].items():
        assert_ends_as(run, ending)
    table = harness.read_table("sweep/results/sweep/table.csv")
    assert_holds(table[:finished], sweep["table"][:finished])
    # On another kind of CPU, the new rows may differ by an image, and only 8 are attacked.
    clean = [{key: row[key] for key in ("status", "Clean mean")} for row in sweep["table"]]
    assert_holds([*map(to_figures, table)], [*map(to_figures, clean)], tolerance=1)


@for_each_release("leaderboard")
def test_a_leaderboard_still_ranks_the_row_that_was_added(expected):
    assert harness.read_added_row("board") == expected["leaderboard"]
