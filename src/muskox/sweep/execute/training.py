"""What a job does: it trains the rounds that are left, and scores those that are missing."""

import traceback
from pathlib import Path

import filelock

from muskox import events, migrations, plugin_loader
from muskox.config import keys, recipes
from muskox.config.recipes import Recipe
from muskox.config.settings import Settings, replace
from muskox.config.values import AUTO
from muskox.documents import digest
from muskox.errors import MuskoxError, first_line, some
from muskox.evaluation.runs import surrogates
from muskox.methods import registry
from muskox.state import State
from muskox.store.run_folder import RunFolder
from muskox.sweep.execute.jobs import SweepJob
from muskox.sweep.folder import SharedRun
from muskox.sweep.spec.run_specs import RunSpec
from muskox.training import simulation

# Small weights are kept unasked, so that a later study can score these rounds too.
_CHEAP_BYTES, _CHEAP_LAST, _CHEAP_EVERY = 4_000_000, 5, 10


def train_and_score(job: SweepJob, device: str | None = None) -> None:
    """Records a failure and does not raise it. The caller holds the run's lock."""
    for spec in job.specs:
        try:
            if job.run.missing_rounds(spec):
                with plugin_loader.permit(spec.code):
                    _complete(job, spec, _make_recipe(job.run, spec, device))
        except Exception as error:
            expected = isinstance(error, MuskoxError)
            reason = str(error) if expected else f"{type(error).__name__}: {first_line(error)}."
            events.note(f"Error: {reason}" if expected else traceback.format_exc())
            # The next spec tries again: what was refused may have been this one's scoring alone.
            job.run.update_scores(spec, failure=reason)


def _make_recipe(run: SharedRun, spec: RunSpec, device: str | None) -> Recipe:
    if edited := [k for k, v in plugin_loader.hash_sources(spec.code).items() if v != spec.code[k]]:
        raise MuskoxError(f"{some(edited)} was edited after this sweep began. Run it again.")
    settings = spec.settings
    if device and settings.device in {AUTO, "cuda"}:
        settings = replace(settings, device=device)
    scoring = replace(settings.evaluation, surrogate=_train_surrogate(run, settings))
    flat = keys.table(replace(settings, evaluation=scoring))
    # A resume checks the settings that the row changes, and takes its device and scoring anew.
    binding = keys.select_binding(flat)
    typed = registry.drop_defaults(flat) | {k: v for k, v in flat.items() if k not in binding}
    return Recipe(recipes.load(None, flat), typed, for_colour=run.snapshot.for_colour)


def _complete(job: SweepJob, spec: RunSpec, recipe: Recipe) -> None:
    run, last = job.run, spec.rounds[-1]

    def keeps(state: State) -> bool:
        is_likely = state.round > last - _CHEAP_LAST or state.round % _CHEAP_EVERY == 0
        is_cheap = sum(each.nbytes for each in state.weights.values()) <= _CHEAP_BYTES
        return state.round in job.kept_rounds or (is_likely and is_cheap)

    with simulation.start(run.path, recipe) as training:
        training.train(keeps=keeps)
        summary = simulation.finish(training)
        data, seconds = training.record.data, summary.training_seconds
        run.update_scores(
            spec, trained_on=data.train, fingerprint=data.fingerprint, seconds=seconds
        )
        scorer = training.scorer
        assert scorer is not None
        for round_ in run.missing_rounds(spec):
            events.note(f"Scoring round {round_}.")
            stored = run.read_scores(spec)
            if found := summary.evaluation if round_ == last else scorer.score_round(round_):
                run.update_scores(spec, rounds=stored.rounds | {round_: found})
            else:
                run.update_scores(spec, lost=[*stored.lost, round_])


def _train_surrogate(run: SharedRun, settings: Settings) -> str:
    """Every run with the same data and seed is attacked from one surrogate, trained once."""
    name = surrogates.choose(settings)
    if name == "none" or Path(name).is_absolute():
        return name
    given = keys.to_given(surrogates.make_recipe(settings, name))
    identity = {k: v for k, v in given.items() if (k, v) != ("clients", AUTO)} | {"device": None}
    hashes = [run.snapshot.key(identity), *map(digest, migrations.surrogate_keys(identity))]
    places = [run.path.parent.parent / "surrogates" / f"{name}-{each[:10]}" for each in hashes]
    out = next(filter(Path.exists, places), places[0])
    with filelock.FileLock(out.with_name(f".{out.name}.lock")):
        if not RunFolder(out).summary():
            events.note(f"Training {name} on the run's training images, as the surrogate.")
            began_with = registry.drop_defaults(run.snapshot.defaults)
            simulation.train_other(out, keys.build(began_with | given))
    return str(out)
