"""A whole sweep: the runs that are missing, then the results of all that have finished."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from muskox.errors import MuskoxError
from muskox.events import note
from muskox.store.run_folder import RunFolder
from muskox.sweep.execute import jobs, local, slurm
from muskox.sweep.execute.jobs import SweepJob
from muskox.sweep.folder import SweepFolder
from muskox.sweep.spec.plans import Plan
from muskox.sweep.tables import markup, publication, results, sheets


@dataclass(frozen=True)
class Ending:
    tables: str  # in Markdown
    page: Path
    failed: list[SweepJob]
    rows: list[results.RowResult]  # those that were asked for


def listing(plan: Plan, out: Path | None) -> Iterator[str]:
    """A line for each distinct run. Nothing is written."""
    every = jobs.of_plan(plan, SweepFolder(out))
    states = [_state(job) if out else sheets.NOT_RUN for job in every]
    width = max(len(job.run.path.name) for job in every)
    for job, state in zip(every, states, strict=True):
        yield f"{state:<9}{job.run.path.name:<{width}}  {job.label}"
    places = sum(1 for _ in plan.wanted())
    done = states.count("done")
    yield f"{len(every):,} runs fill {places:,} places in the tables, and {done:,} are done."


def _state(job: SweepJob) -> str:
    if not job.pending():
        return "done"
    if job.failure():
        return sheets.FAILED
    if (folder := RunFolder(job.run.path)).has_model:
        return "trained"
    return "begun" if folder.record() else sheets.NOT_RUN


def run(plan: Plan, out: Path, at_once: int | None, sbatch: dict[str, str] | None) -> Ending:
    """With `sbatch`, the jobs go to Slurm. With `at_once` of 0, none starts."""
    folder = SweepFolder(out)
    every = jobs.of_plan(plan, folder)
    pending = [job for job in every if job.pending()]
    note(f"{len(every):,} runs, of which {len(every) - len(pending):,} are done.")
    pending = [] if at_once == 0 else _with_data(pending, anything_else=len(every) > len(pending))
    folder.create()
    try:
        if pending:
            _carry_out(pending, at_once, sbatch, folder)
    finally:  # an interrupted sweep leaves its results so far
        for job in every:
            if (own := RunFolder(job.run.path)).path.exists() and own.row_name() is None:
                own.save_row_name(job.label)
        gathered = results.gather(plan, folder)
        publication.write(plan, gathered, folder.results(plan.name))
    asked = list(_asked_for(gathered, plan))
    shown = [markup.markdown(sheet) for result in asked for sheet in sheets.of(result, plan)]
    rows = [line for result in asked for line in result.lines]
    page = folder.results(plan.name) / publication.PAGE
    return Ending("\n".join(shown), page, [job for job in every if job.failure()], rows)


def _asked_for(gathered: list[results.TableResult], plan: Plan) -> Iterator[results.TableResult]:
    for result, (_, rows) in zip(gathered, plan.tables, strict=True):
        if lines := [line for line, row in zip(result.lines, rows, strict=True) if row.selected]:
            yield results.TableResult(result.table, lines)


def _with_data(pending: Sequence[SweepJob], *, anything_else: bool) -> list[SweepJob]:
    ready = [job for job in pending if jobs.has_data(job)]
    if lacking := len(pending) - len(ready):
        remedy = "Give a folder of images with --data PATH."
        if not ready and not anything_else:
            raise MuskoxError(f"These runs name no data. {remedy}")
        note(f"{lacking:,} runs name no data, and are left out. {remedy}")
    return ready


def _carry_out(
    pending: list[SweepJob], at_once: int | None, sbatch: dict[str, str] | None, folder: SweepFolder
) -> None:
    note(f"Each run's progress is in {folder.path / 'logs'}.")
    ended = (
        local.run(pending, at_once)
        if sbatch is None
        else slurm.run(pending, at_once, sbatch, folder.path / "slurm")
    )
    with closing(ended):
        for count, job in enumerate(ended, 1):
            outcome = f"FAILED. {reason}" if (reason := job.failure()) else "done"
            note(f"[{count}/{len(pending)}] {job.label}: {outcome}")
