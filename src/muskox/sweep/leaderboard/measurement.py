"""Measuring methods: equal tries on validation images, then each one's best on the test set."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from muskox.events import note
from muskox.store.evaluations import ClassRow
from muskox.store.run_folder import RunFolder
from muskox.sweep import runner
from muskox.sweep.folder import SweepFolder
from muskox.sweep.leaderboard import fixed_split, terms
from muskox.sweep.leaderboard.entries import Entry, Trial, Try
from muskox.sweep.spec.study import Choice, Table
from muskox.sweep.tables.results import RowResult, SeedResult
from muskox.training.server_step import DIVERGED


def begin(method: Choice, stored: Sequence[Entry]) -> Entry:
    """What has been measured of this very method, which may be nothing."""
    code, name = terms.first_run(method=method).code, method.labels[0]
    new = Entry(name=name, settings=method.settings, terms=terms.hash_terms(), code=code)
    return next((each for each in stored if each.changed(tries=[], trials=[]) == new), new)


def lacks(entry: Entry, task: Table) -> bool:
    return all(trial.data != task.title for trial in entry.trials)


def measure(
    entries: Sequence[Entry], tasks: Sequence[Table], out: Path, at_once: int | None
) -> tuple[list[Entry], list[str]]:
    """The entries that now have all of these tasks, and why each of the others failed."""
    found, failures = {each.name: each for each in entries}, dict[str, str]()
    label = "-".join(re.findall(r"[a-z0-9]+", entries[0].name.lower()))[:40]
    label = "all" if entries[1:] else f"of-{label}"
    minutes = sum(terms.MINUTES[t.name] for t in tasks for each in entries if lacks(each, t))
    note(f"Expect about {minutes:,} minutes of one core, less for any runs that are done.")
    for given in tasks:
        due = [e for e in found.values() if e.name not in failures and lacks(e, given)]
        if not (methods := [Choice((each.name,), each.settings) for each in due]):
            continue
        task = _fix_split(given, SweepFolder(out))
        tuned = runner.run(terms.plan(task, methods, label, is_tuning=True), out, at_once).rows
        failures |= _find_failures(tuned)
        best = [_with_best_rate(m, tuned) for m in methods if m.labels[0] not in failures]
        tested = runner.run(terms.plan(task, best, label), out, at_once).rows if best else []
        failures |= _find_failures(tested)
        for row in (row for row in tested if row.labels[0] not in failures):
            entry = found[name := row.labels[0]]
            tries = [_make_try(task, each.outcomes[0]) for each in tuned if each.labels[0] == name]
            trials = [_make_trial(task, outcome) for outcome in row.outcomes]
            found[name] = entry.changed(tries=entry.tries + tries, trials=entry.trials + trials)
    return [each for name, each in found.items() if name not in failures], [*failures.values()]


def _fix_split(task: Table, folder: SweepFolder) -> Table:
    """Each seed would split a folder anew, and be tested on images that chose its rate."""
    if "data.test" not in task.settings:
        return task
    if not (path := folder.path / f"{task.name}.npz").exists():
        folder.create()
        fixed_split.save(terms.first_run(task).settings, path)
    return replace(task, settings=task.settings | {"data.source": str(path)})


def _find_failures(rows: list[RowResult]) -> dict[str, str]:
    """By method. A run that diverges has merely lost, as long as another works."""
    working = {row.labels[0] for row in rows if row.done}
    return {
        row.labels[0]: f"{row.labels[0]} failed on {row.table.title}. {failed.failure} "
        f"Log: {failed.run.log}"
        for row in rows
        for failed in row.failed
        if not (row.labels[0] in working and str(failed.failure).startswith(DIVERGED))
    }


def _with_best_rate(method: Choice, tuned: list[RowResult]) -> Choice:
    """By clean plus robust accuracy. A collapsed model is the last resort."""
    best = max(
        (row.done[0] for row in tuned if row.labels[:1] == method.labels and row.done),
        key=lambda run: (not run.final.is_collapsed, run.final.clean + (run.final.robust or 0)),
    )
    return Choice(method.labels, method.settings | {"training.lr": best.spec.settings.training.lr})


def _make_try(task: Table, outcome: SeedResult) -> Try:
    clean, robust = (outcome.final.clean, outcome.final.robust) if outcome.scores else (0, 0)
    rate = float(outcome.spec.settings.training.lr)
    return Try(data=task.title, lr=rate, clean=clean, robust=robust or 0)


def _make_trial(task: Table, outcome: SeedResult) -> Trial:
    settings, folder = outcome.spec.settings, RunFolder(outcome.run.path)
    samples, sent = int(settings.evaluation.samples), [m.bytes_sent for m in folder.metrics()]
    diverged = Trial(
        **dict(_make_try(task, outcome)),
        dirichlet=settings.data.dirichlet,
        seed=outcome.spec.seed,
        suite=settings.evaluation.suite,
        interval=(0, 0),
        samples=samples,
        withstood="0" * samples,
        worst_client=0,
        megabytes=sum(sent) / 1e6,
        seconds=outcome.stored.seconds,
        warnings=["collapsed"],
    )
    if not outcome.scores:
        return diverged
    score, record = outcome.final, folder.existing_record()
    assert score.interval is not None
    return diverged.changed(
        interval=(round(score.interval[0], 4), round(score.interval[1], 4)),
        samples=score.samples,
        withstood=score.withstood,
        worst_client=worst_client(record.classes, record.data.class_counts, score.by_class),
        warnings=score.codes,
    )


def worst_client(classes: list[str], counts: list[list[int]], by_class: list[ClassRow]) -> float:
    """Robust accuracy on test images that are mixed as a client's own are, at the worst client."""
    robust = {row.name: row.robust for row in by_class if row.robust is not None}
    mixes = [
        [(count, robust[name]) for name, count in zip(classes, own, strict=True) if name in robust]
        for own in counts
    ]
    return min(
        sum(count * share for count, share in mix) / images
        for mix in mixes
        if (images := sum(count for count, _ in mix))
    )
