"""`muskox.train`: from settings and data to a finished run folder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from muskox import events, machine, objectives, rng
from muskox.client import Job
from muskox.config import keys, recipes
from muskox.config.settings import Settings, chosen
from muskox.core import State
from muskox.data.images import Images, Pool, Source
from muskox.data.sources import open_source
from muskox.data.splits import Division, divide
from muskox.errors import MuskoxError
from muskox.events import note
from muskox.models import catalogue
from muskox.models.classifier import Classifier
from muskox.objectives.base import Loss, Objective
from muskox.run import identity, loading, loop, reporting, scoring, surrogates
from muskox.run.choices import Choices
from muskox.run.monitor import monitor
from muskox.store import Json, RunFolder, write_tensors

Data = str | PathLike[str] | Mapping[str, Any] | Sequence[Any]


@dataclass(frozen=True)
class Run:
    """A finished run. `robust` is None where `evaluation.suite` was "none"."""

    path: Path
    clean: float
    robust: float | None
    summary: Json = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    recipe: str | PathLike[str] | None = None,
    *,
    data: Data | None = None,
    out: str | PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    model: nn.Module | None = None,
    objective: Loss | None = None,
    on_round: Callable[[Json], object] | None = None,
    progress: bool = True,
) -> Run:
    """Trains a federation and scores the result. The same call again resumes it.

    Args:
        recipe: A preset's name or a TOML file. Without one, the tuned defaults apply.
        data: A data set's name, a folder or an `.npz`; or arrays, as `(x, y)`, as
            `(x_train, y_train, x_test, y_test)` or as a dict with those names.
        out: The run folder. By default, one under `runs/` named after the settings.
        settings: Changes to the recipe, such as `{"rounds": 10, "attack.eps": "8/255"}`.
        model: Your own module, from float [N,C,H,W] in [0, 1] to logits. A copy is trained.
        objective: Your own loss: `(model, x, y, perturb, context) -> (loss, stats)`.
        on_round: Called with each round's line of `metrics.jsonl`, once the round is saved.
        progress: Show notes and a progress bar on standard error.
    """
    own, arrays = loading.own_copy(model), _arrays(data)
    given = _settings(recipe, settings, recipes.NO_DATA if arrays else data, own, objective)
    device = machine.device(given.device)
    with events.shown(progress), torch.inference_mode(False), torch.enable_grad():
        source = open_source(given.data.source if arrays is None else arrays, given.data.split)
        survey = source.survey()
        own_code = identity.own_code(own, objective)
        if out is None:
            content = source.load(survey.channels, survey.size).fingerprint() if arrays else None
            label = Path(recipe or ("arrays" if arrays else given.data.source)).stem
            out = identity.default_folder(label, given, own_code, content)
        folder = RunFolder(Path(out).expanduser())
        with folder.locked():
            earlier = folder.record()
            choices = Choices(given, earlier["settings"] if earlier else {})
            choices.from_survey(survey)
            choices.for_model()
            pool, division = _read(source, choices.settings)
            choices.from_division(sum(map(len, division.shards)), device)
            resolved = choices.settings
            record = _record(resolved, pool, division, own_code)
            if earlier:
                identity.refuse_other_run(folder.path, earlier, record)
            state = folder.checkpoint()
            record["schedule_changes"] = _schedule_changes(earlier, state, resolved.rounds)
            held_out = scoring.held_out(resolved, pool, division)
            scored_with = surrogates.named(resolved)
            scoring.threat_of(resolved)
            job = Job(
                settings=resolved,
                model=_model(resolved, pool, own, fresh=state is None),
                objective=Objective(objective)
                if objective
                else objectives.build(resolved.objective),
                shards=_on_device(pool, division, device),
                device=device,
            )
            _announce(record, choices.picked(), job, folder, state)
            folder.begin(record, recipes.to_toml(resolved, "The settings of this run"))
            if not folder.seen.exists():
                seen = pool.select(np.concatenate([*division.shards, division.validation]))
                write_tensors(folder.seen, {"hashes": seen.hashes()}, {})
            state = _train(job, state, folder, pool, division, on_round)

            def train_surrogate(out: Path, recipe: dict[str, Any]) -> None:
                train(data=arrays, out=out, settings=recipe, progress=progress)

            job.model.load_state_dict(state.weights)
            folder.save_model(
                state.weights, loading.describe(job.model, resolved.model, state.round)
            )
            other = surrogates.surrogate(folder, scored_with, job.model, train_surrogate)
            summary = _finish(scored_with, job.model, other, folder, record, held_out)
    return Run(folder.path, summary["clean"], summary["robust"], summary)


def _arrays(data: Data | None) -> Mapping[str, Any] | None:
    if data is None or isinstance(data, str | PathLike):
        return None
    if isinstance(data, Mapping) and data:
        return data
    if isinstance(data, tuple | list) and len(data) in (2, 4):
        return dict(zip(("x_train", "y_train", "x_test", "y_test"), data, strict=False))
    raise MuskoxError(
        "data must be a name, a path, (x, y), (x_train, y_train, x_test, y_test) or a dict with "
        f"those names, not {type(data).__name__}."
    )


def _settings(
    recipe: str | PathLike[str] | None,
    overrides: Mapping[str, Any] | None,
    source: object,
    model: nn.Module | None,
    objective: Loss | None,
) -> Settings:
    flat = keys.flatten(overrides or {})
    if source is not None:
        flat["data.source"] = source
    if model is not None:
        flat = {"model.pretrained": False} | flat | {"model.name": catalogue.OWN}
    if objective is not None:
        if not callable(objective):
            raise MuskoxError(
                "objective must be a function. Choose one by name with objective.name."
            )
        flat["objective.name"] = "custom"
    settings = recipes.load(recipe, flat)
    for kind, name, own in (
        ("model", settings.model.name, model),
        ("objective", settings.objective.name, objective),
    ):
        if name == "custom" and own is None:
            raise MuskoxError(f"{kind}.name is 'custom', so pass yours: muskox.train({kind}=...).")
    return settings


def _read(source: Source, settings: Settings) -> tuple[Pool, Division]:
    height, width = chosen(settings.image_size)
    pool = source.load(chosen(settings.data.channels), (height, width))
    return pool, divide(pool, settings.data, chosen(settings.clients), settings.seed)


def _record(settings: Settings, pool: Pool, division: Division, own: Json) -> Json:
    classes = len(pool.classes)
    return {
        "settings": keys.table(settings),
        "own": own,
        "classes": pool.classes,
        "data": {
            "fingerprint": pool.fingerprint(),
            "images": len(pool.labels),
            "train": sum(map(len, division.shards)),
            "validation": len(division.validation),
            "test": len(division.test),
            "skipped": pool.skipped,
            "sites": pool.site_names,
            "class_counts": [
                np.bincount(pool.labels[rows], minlength=classes).tolist()
                for rows in division.shards
            ],
        },
    }


def _schedule_changes(earlier: Json | None, state: State | None, rounds: int) -> list[Json]:
    if earlier is None or state is None:
        return []
    if rounds < state.round:
        raise MuskoxError(
            f"This run has already finished {state.round} rounds, but rounds is {rounds}. Set "
            f"rounds to {state.round} or more, or choose another --out."
        )
    changes: list[Json] = earlier["schedule_changes"]
    if (before := earlier["settings"]["rounds"]) != rounds:
        return [*changes, {"after_round": state.round, "from": before, "to": rounds}]
    return changes


def _model(settings: Settings, pool: Pool, own: nn.Module | None, *, fresh: bool) -> Classifier:
    options = settings.model
    weights = (
        catalogue.pretrained_weights(options.name)[0] if fresh and options.pretrained else None
    )
    with rng.borrowed(rng.derive(settings.seed, "weights")):
        model = catalogue.build(
            options, pool.pixels.shape[1:], pool.classes, own=own, weights=weights
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise MuskoxError("The model has no parameter to train. Call model.requires_grad_(True).")
    return model


def _on_device(pool: Pool, division: Division, device: torch.device) -> list[Images]:
    """Pixels stay on the GPU where they take under a quarter of its free memory."""
    fits = device.type == "cuda" and 4 * pool.pixels.nbytes < torch.cuda.mem_get_info(device)[0]
    pixels = pool.pixels.to(device) if fits else pool.pixels
    shards = map(pool.select, division.shards)
    return [Images(pixels, s.rows.to(pixels.device), s.labels.to(device)) for s in shards]


def _announce(record: Json, picked: str, job: Job, folder: RunFolder, state: State | None) -> None:
    data = record["data"]
    note(
        f"Data: {data['train']:,} training images of {len(record['classes']):,} classes, across "
        f"{len(job.shards):,} clients; {data['validation']:,} for validation, {data['test']:,} for testing."
    )
    if picked:
        note(f"Picked: {picked}. Change any with --set.")
    if state is None:
        note(f"Training on {job.device} into {folder.path}.")
    elif state.round < job.settings.rounds:
        note(f"Resuming {folder.path} after round {state.round} of {job.settings.rounds}.")
    else:
        note(f"{folder.path} has finished its {state.round} rounds.")


def _train(
    job: Job,
    state: State | None,
    folder: RunFolder,
    pool: Pool,
    division: Division,
    on_round: Callable[[Json], object] | None,
) -> State:
    if state is None:
        shared = job.objective.start(job.model.classes, job.model.feature_count)
        state = State(0, {k: v.clone() for k, v in job.model.state_dict().items()}, shared)
    folder.rewind(state.round)
    if state.round == job.settings.rounds:
        return state
    state = replace(
        state,
        weights={name: value.to(job.device) for name, value in state.weights.items()},
        shared={name: value.to(job.device) for name, value in state.shared.items()},
    )
    part = "validation" if len(division.validation) else "test"
    watch = monitor(job, pool.select(getattr(division, part)), part)
    return loop.run_rounds(job, state, folder, watch, on_round)


def _finish(
    settings: Settings,
    model: Classifier,
    surrogate: nn.Module | None,
    folder: RunFolder,
    record: Json,
    held_out: Images,
) -> Json:
    evaluation = scoring.score_run(
        folder, settings, model, held_out, settings.rounds, surrogate=surrogate
    )
    scoring.save_examples(folder, settings, model, held_out, settings.rounds)
    for warning in evaluation.get("warnings", []):
        events.warn(warning["message"])
    metrics = folder.metrics()
    summary = {
        "classes": record["classes"],
        "clean": evaluation["clean"],
        "robust": evaluation["robust"],
        "rounds": settings.rounds,
        "schedule_changes": record["schedule_changes"],
        "skipped": len(record["data"]["skipped"]),
        "training_seconds": round(sum(line["seconds"] for line in metrics), 1),
        "evaluation": evaluation,
    }
    folder.save_summary(summary)
    reporting.write_report([folder], folder.report)
    return folder.summary() or summary
