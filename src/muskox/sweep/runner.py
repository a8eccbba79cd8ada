"""A whole sweep: the runs that are missing, then the results of all that have finished."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from muskox.config import recipes
from muskox.data import sources
from muskox.errors import MuskoxError, some
from muskox.events import note
from muskox.store.run_folder import RunFolder
from muskox.sweep.execute import local, slurm
from muskox.sweep.execute.jobs import SweepJob, make_jobs
from muskox.sweep.folder import SweepFolder
from muskox.sweep.spec.plans import Plan
from muskox.sweep.tables import layout, markup, results, writer


@dataclass(frozen=True)
class SweepResult:
    tables: str  # in Markdown
    page: Path
    failed: list[SweepJob]
    rows: list[results.RowResult]  # those that were selected


def list_runs(plan: Plan, out: Path | None) -> Iterator[str]:
    """A line for each distinct run. Nothing is written."""
    jobs = make_jobs(plan, SweepFolder(out))
    states = [_state(job) if out else layout.NOT_RUN for job in jobs]
    width = max(len(job.run.path.name) for job in jobs)
    for job, state in zip(jobs, states, strict=True):
        yield f"{state:<9}{job.run.path.name:<{width}}  {job.label}"
    places, done = sum(1 for _ in plan.wanted()), states.count("done")
    yield f"{len(jobs):,} runs fill {places:,} places in the tables, and {done:,} are done."


def _state(job: SweepJob) -> str:
    if not job.pending():
        return "done"
    if job.failure():
        return layout.FAILED
    if (folder := RunFolder(job.run.path)).has_model:
        return "trained"
    return "begun" if folder.record() else layout.NOT_RUN


def run(
    plan: Plan, out: Path, at_once: int | None = None, sbatch: dict[str, str] | None = None
) -> SweepResult:
    """With `sbatch`, the jobs go to Slurm. With `at_once` of 0, none starts."""
    folder = SweepFolder(out)
    jobs = make_jobs(plan, folder)
    pending = [job for job in jobs if job.pending()]
    if plan.outdated:
        note(
            f"{out} keeps the presets that it began with, though this release has changed "
            f"{some(plan.outdated)}. For the new settings, give another --out."
        )
    note(f"{len(jobs):,} runs, of which {len(jobs) - len(pending):,} are done.")
    pending = [] if at_once == 0 else _keep_with_data(pending, any_done=len(jobs) > len(pending))
    folder.create()
    try:
        if pending:
            _execute(pending, at_once, sbatch, folder)
    finally:  # an interrupted sweep leaves its results so far
        for job in jobs:
            if (own := RunFolder(job.run.path)).path.exists() and own.row_name() is None:
                own.save_row_name(job.label)
        tables = results.gather(plan, folder)
        page = writer.write(plan, tables, folder.results(plan.name))
    selected = [
        results.TableResult(each.table, rows)
        for each in tables
        if (rows := [row for row in each.rows if row.selected])
    ]
    return SweepResult(
        "\n".join(markup.to_markdown(t) for each in selected for t in layout.lay_out(each, plan)),
        page,
        [job for job in jobs if job.failure()],
        [row for each in selected for row in each.rows],
    )


def _keep_with_data(pending: Sequence[SweepJob], *, any_done: bool) -> list[SweepJob]:
    """A study may leave its data to the user. A wrong path is refused."""
    ready = []
    for job in pending:
        source = job.specs[0].settings.data.source
        if Path(source).is_absolute() and not Path(source).exists():
            sources.check_exists(Path(source))
        if source != recipes.NO_DATA:
            ready.append(job)
    if lacking := len(pending) - len(ready):
        remedy = "Give a folder of images with --data PATH."
        if not ready and not any_done:
            raise MuskoxError(f"These runs name no data. {remedy}")
        note(f"{lacking:,} runs name no data, and are left out. {remedy}")
    return ready


def _execute(
    pending: list[SweepJob], at_once: int | None, sbatch: dict[str, str] | None, folder: SweepFolder
) -> None:
    note(f"Each run's progress is in {folder.path / 'logs'}.")
    if sbatch is None:
        ended = local.run(pending, at_once)
    else:
        ended = slurm.run(pending, at_once, sbatch, folder.path / "slurm")
    with closing(ended):
        for count, job in enumerate(ended, 1):
            outcome = f"FAILED. {reason}" if (reason := job.failure()) else "done"
            note(f"[{count}/{len(pending)}] {job.label}: {outcome}")
