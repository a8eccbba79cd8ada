"""Carrying out a job: training where that is unfinished, then the scores that are missing."""

import traceback
from pathlib import Path

import filelock

from muskox import events, plugin_loader
from muskox.config import keys, recipes
from muskox.config.keys import Flat
from muskox.config.recipes import Recipe
from muskox.core import State
from muskox.errors import MuskoxError, first_line, some
from muskox.evaluation.runs import surrogates
from muskox.methods import registry
from muskox.store.run_folder import RunFolder
from muskox.sweep.execute.jobs import SweepJob
from muskox.sweep.spec import needs
from muskox.sweep.spec.needs import Need
from muskox.training import simulation

# Small weights are kept unasked, so that a later study can score these rounds too.
_CHEAP_BYTES, _CHEAP_LAST, _CHEAP_EVERY = 4_000_000, 5, 10


def carry_out(job: SweepJob, device: str | None = None) -> None:
    """Records a failure and does not raise it. The caller holds the run's lock."""
    for need in job.needs:
        try:
            if job.run.missing(need):
                _meet(job, need, device)
        except Exception as error:
            expected = isinstance(error, MuskoxError)
            reason = str(error) if expected else f"{type(error).__name__}: {first_line(error)}."
            events.note(f"Error: {reason}" if expected else traceback.format_exc())
            # The next need tries again: what was refused may have been this one's scoring alone.
            job.run.note_failure(need, reason)


def _meet(job: SweepJob, need: Need, device: str | None) -> None:
    run, flat, last = job.run, need.settings, need.rounds[-1]
    if device and flat["device"] in {"auto", "cuda"}:
        flat["device"] = device

    def keeps(state: State) -> bool:
        is_likely = state.round > last - _CHEAP_LAST or state.round % _CHEAP_EVERY == 0
        is_cheap = sum(each.nbytes for each in state.weights.values()) <= _CHEAP_BYTES
        return state.round in job.kept or (is_likely and is_cheap)

    with plugin_loader.permitting(need.code):
        if edited := [k for k, v in plugin_loader.digests(need.code).items() if v != need.code[k]]:
            raise MuskoxError(f"{some(edited)} was edited after this sweep began. Run it again.")
        flat["evaluation.surrogate"] = _shared_surrogate(run.path.parent.parent, flat)
        # Only what a row changes is checked on a resume, so a default may improve meanwhile.
        typed = registry.unusual(flat) | {
            k: v for k, v in flat.items() if k not in keys.binding(flat)
        }
        recipe = Recipe(recipes.load(None, flat), typed)
        with simulation.start(run.path, recipe) as training:
            training.train(keeps=keeps)
            summary = simulation.finish(training)
            data, seconds = training.record.data, summary.training_seconds
            run.change_scores(
                need, trained_on=data.train, fingerprint=data.fingerprint, seconds=seconds
            )
            scorer = training.scorer
            assert scorer is not None
            for round_ in run.missing(need):
                events.note(f"Scoring round {round_}.")
                stored = run.scores(need)
                if found := summary.evaluation if round_ == last else scorer.of_round(round_):
                    run.change_scores(need, rounds=stored.rounds | {round_: found})
                else:
                    run.change_scores(need, lost=[*stored.lost, round_])


def _shared_surrogate(root: Path, flat: Flat) -> str:
    """Every run with the same data and seed is attacked from one surrogate, trained once."""
    settings = keys.build(flat)
    name = surrogates.named(settings)
    if name == "none" or Path(name).is_absolute():
        return name
    recipe = surrogates.recipe_for(settings, name)
    key = needs.key(registry.unusual(keys.table(recipe)) | {"device": None})
    out = root / "surrogates" / f"{name}-{key[:10]}"
    with filelock.FileLock(out.with_name(f".{out.name}.lock")):
        if not RunFolder(out).summary():
            events.note(f"Training {name} on the run's training images, as the surrogate.")
            simulation.train_other(out, recipe)
    return str(out)
