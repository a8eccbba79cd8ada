"""`muskox.run_sweep`: the `sweep` command, from Python."""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from muskox import events
from muskox.config import keys
from muskox.config.values import Whole, validated
from muskox.sweep import runner
from muskox.sweep.spec import plans, study_file
from muskox.sweep.spec.study import MAX_RUNS
from muskox.sweep.tables.results import RowResult


def run_sweep(
    study: str | PathLike[str],
    *,
    out: str | PathLike[str],
    settings: Mapping[str, Any] | None = None,
    data: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
    only: str | Sequence[str] = (),
    seeds: int | str | None = None,
    small: bool = False,
    jobs: int | None = None,
    progress: bool = True,
) -> list[dict[str, Any]]:
    """Runs what is missing, writes the results, and gives a dict for each row of each table.

    A row has `table`, `axes` (each axis's value), `seeds` and `failed` (counts of runs), and
    `mean` and `deviation` (each measure's, in percent). A run that fails gives a warning.

    Args:
        study: A built-in study's name, or a sweep file.
        out: The sweep's folder.
        settings: Changes to every run.
        data: The images, as PATH or NAME=PATH, or a list of those.
        only: The rows to run, each as AXIS=VALUE,VALUE.
        seeds: A count, or the seeds, as "10-12" or "0,5,7".
        small: Run the scaled-down form.
        jobs: Runs at once. 0 only gathers the results so far.
        progress: Say on standard error as each run ends.
    """
    place = Path(out).expanduser()
    request = plans.SweepRequest(
        changes=keys.flatten(settings or {}),
        data=[fspath(each) for each in ([data] if isinstance(data, str | PathLike) else data)],
        only=[only] if isinstance(only, str) else only,
        seeds=None if seeds is None else str(seeds),
        small=small,
    )
    plan = plans.plan(study_file.load(fspath(study)), request, place)
    at_once = None if jobs is None else validated(Annotated[Whole, Field(ge=0, le=MAX_RUNS)], jobs)
    with events.shown(progress):
        result = runner.run(plan, place, at_once)
    for job in result.failed:
        events.warn(job.describe_failure())
    return [*map(_to_dict, result.rows)]


def _to_dict(row: RowResult) -> dict[str, Any]:
    names = {name: None for each in row.done for scored in each.figures.values() for name in scored}
    figures = {name: figure for name in names if (figure := row.estimate(name))}
    return {
        "table": row.table.name,
        "axes": dict(zip(row.table.columns, row.labels, strict=True)),
        "seeds": len(row.done),
        "failed": len(row.failed),
        "mean": {name: figure.mean for name, figure in figures.items()},
        "deviation": {name: figure.deviation for name, figure in figures.items()},
    }
