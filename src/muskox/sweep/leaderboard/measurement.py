"""Measuring methods: equal tries on validation images, then each one's best on the test set."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from muskox import migrations, plugin_loader
from muskox.config.keys import Flat
from muskox.config.settings import Settings
from muskox.documents import digest
from muskox.errors import MuskoxError
from muskox.methods import registry
from muskox.store.evaluations import ClassRow
from muskox.store.run_folder import RunFolder
from muskox.sweep import runner
from muskox.sweep.leaderboard.entries import Entry, Trial
from muskox.sweep.spec import grids, plans, snapshot, study_file
from muskox.sweep.spec.snapshot import Snapshot
from muskox.sweep.spec.study import Axis, Choice, Study, Table, join_choices
from muskox.sweep.tables.results import RowResult
from muskox.training.server_step import DIVERGED

_TERMS = Path(__file__).parent / "terms.toml"
_OPEN = (
    *("objective.", "server.", "schedule.", "attack.name", "attack.options.", "attack.step"),
    *("attack.ramp", "model.head", "rounds", "training.epochs", "training.steps"),
    *("training.momentum", "training.clip"),
)
_TRAINING_IMAGES, _PASSES = 3000, 40


@cache
def _study() -> Study:
    return study_file.load(str(_TERMS))


def built_in_methods() -> tuple[Choice, ...]:
    return _study().tables[0].axes[1].choices


def define_method(name: str, changes: Flat) -> Choice:
    if not (name := grids.make_label(" ".join(name.split()))):
        raise MuskoxError("--add needs a name for the row, such as --add Mine.")
    if name.casefold() in {method.labels[0].casefold() for method in built_in_methods()}:
        raise MuskoxError(f"The leaderboard has a row '{name}'. Give yours another name.")
    if not changes:
        raise MuskoxError("Say what your method is, as in --set objective.name=mine:blend.")
    if fixed := [key for key in changes if not _is_open(key)]:
        allowed = ", ".join(key + "*" * key.endswith(".") for key in _OPEN)
        raise MuskoxError(f"{fixed[0]} is the same for every row. A method may set {allowed}.")
    method = Choice((name,), grids.normalise(changes))
    for *_, spec in _plan(_with_methods(_study().tables[0], [method])).wanted():
        with plugin_loader.permit(spec.code):
            _refuse_an_advantage(spec.settings)
    return method


def _is_open(key: str) -> bool:
    return key in _OPEN or key.startswith(tuple(each for each in _OPEN if each.endswith(".")))


def _refuse_an_advantage(settings: Settings) -> None:
    methods, training = registry.build_methods(settings), settings.training
    if methods.attack and methods.attack.threat:
        raise MuskoxError(
            f"{settings.attack.name} is scored under a threat of its own, and every row is scored "
            "under the same one. Compare it in a sweep."
        )
    clients, rounds = int(settings.clients), range(1, settings.rounds + 1)
    if training.steps:
        passes = len(rounds) * training.steps * training.batch_size * clients / _TRAINING_IMAGES
    elif isinstance(training.epochs, int):
        passes = sum(methods.objective.local_epochs(training.epochs, r) for r in rounds)
    else:
        raise MuskoxError("Give training.epochs as a number, so that the passes can be counted.")
    if isinstance(settings.schedule.sampled, int):
        passes = passes * settings.schedule.sampled / clients
    if passes > _PASSES:
        raise MuskoxError(
            f"These settings make {passes:,.4g} passes over the images, and a row may have "
            f"{_PASSES}. Lower rounds, training.epochs or training.steps."
        )


@cache
def hash_terms() -> str:
    """It changes with anything that would change the plain method's runs or their scores."""
    tuning, final = _study().tables
    plain = _with_methods(tuning, [Choice(("",), {})])
    # Keyed by the first leaderboard's defaults, so that a change of a default shows.
    released = migrations.sweep_folder({"edition": 2}, 1)
    first = Snapshot(defaults=snapshot.current().defaults | released["defaults"], presets={})
    specs = [spec for table in (plain, final) for *_, spec in _plan(table).wanted()]
    scored = [(first.key(spec.training), spec.settings.evaluation) for spec in specs]
    return digest([[key, each.on, each.suite, each.samples] for key, each in scored])[:16]


def measure(
    methods: Sequence[Choice], out: Path, at_once: int | None
) -> tuple[list[Entry], list[str]]:
    """The entries of the methods that finished, and why each of the others did not."""
    tuning, final = _study().tables
    tuning = _with_methods(tuning, methods)
    name = "-".join(re.findall(r"[a-z0-9]+", methods[0].labels[0].lower()))[:40]
    name = "all" if methods[1:] else f"of-{name}"
    tries = runner.run(_plan(tuning, name), out, at_once).rows
    failures = _find_failures(tries, is_tuning=True)
    data, _, rates = (axis.choices for axis in tuning.axes)
    best = tuple(
        join_choices([each, method, _pick_rate(tries, (*each.labels, *method.labels), rates)])
        for method in methods
        if method.labels[0] not in failures
        for each in data
    )
    final = replace(final, axes=(Axis(tuning.columns, best), final.axes[-1]))
    rows = runner.run(_plan(final, name), out, at_once).rows if best else []
    failures |= _find_failures(rows, is_tuning=False)
    entries = [
        Entry(
            name=method.labels[0],
            settings=method.settings,
            terms=hash_terms(),
            trials=[_make_trial(row) for row in rows if row.labels[1] == method.labels[0]],
        )
        for method in methods
        if method.labels[0] not in failures
    ]
    return entries, [*failures.values()]


def _find_failures(rows: list[RowResult], *, is_tuning: bool) -> dict[str, str]:
    """By method. A rate at which it diverges has merely lost, as long as another works."""
    working = {row.labels[:2] for row in rows if row.done and is_tuning}
    return {
        row.labels[1]: f"{row.labels[1]} failed on {row.labels[0]}. {failed.failure} "
        f"Log: {failed.run.log}"
        for row in rows
        for failed in row.failed
        if not (row.labels[:2] in working and str(failed.failure).startswith(DIVERGED))
    }


def _with_methods(tuning: Table, methods: Sequence[Choice]) -> Table:
    data, usual, rates = tuning.axes
    return replace(tuning, axes=(data, replace(usual, choices=tuple(methods)), rates))


def _plan(table: Table, name: str = "") -> plans.Plan:
    study = replace(_study(), name=f"leaderboard-{table.name}-{name}", tables=(table,))
    return plans.plan(study, plans.SweepRequest())


def _pick_rate(tries: list[RowResult], labels: tuple[str, ...], rates: Sequence[Choice]) -> Choice:
    """By clean plus robust accuracy."""
    rows = [row for row in tries if row.labels[:-1] == labels]
    scores = {
        position: row.done[0].final.clean + (row.done[0].final.robust or 0)
        for position, row in enumerate(rows)
        if row.done
    }
    return rates[max(scores, key=scores.__getitem__)]


def _make_trial(row: RowResult) -> Trial:
    outcome = row.done[0]
    score, folder = outcome.final, RunFolder(outcome.run.path)
    record = folder.existing_record()
    assert score.robust is not None
    assert score.interval is not None
    assert score.samples is not None
    return Trial(
        data=row.labels[0],
        dirichlet=outcome.spec.settings.data.dirichlet,
        lr=float(outcome.spec.settings.training.lr),
        clean=score.clean,
        robust=score.robust,
        interval=(round(score.interval[0], 4), round(score.interval[1], 4)),
        samples=score.samples,
        worst_client=worst_client(record.classes, record.data.class_counts, score.by_class),
        megabytes=sum(each.bytes_sent for each in folder.metrics()) / 1e6,
        seconds=outcome.stored.seconds,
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
