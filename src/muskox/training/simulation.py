"""`muskox.train`: a run whose clients all train on this machine."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from muskox import events, plugin_loader
from muskox.config import keys, names, recipes
from muskox.config.recipes import Recipe
from muskox.config.settings import Settings
from muskox.config.values import AUTO
from muskox.data.pool import View
from muskox.data.readers import python_objects
from muskox.data.readers.image_sets import ImageSet
from muskox.data.request import Request
from muskox.data.sources import open_source
from muskox.errors import MuskoxError
from muskox.methods.registry import OwnLoss
from muskox.models import custom_models
from muskox.store.records import Summary
from muskox.store.run_folder import RunFolder
from muskox.training import local_baseline, result, verdict
from muskox.training.result import Run
from muskox.training.run import TrainingRun, within_memory
from muskox.training.setup import resume
from muskox.training.setup.prepared_run import NO_OBJECTS, UserObjects
from muskox.training.setup.run_data import SimulatedData


def train(
    recipe: str | PathLike[str] | None = None,
    *,
    data: Any = None,
    out: str | PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    model: nn.Module | None = None,
    objective: OwnLoss | None = None,
    on_round: Callable[[dict[str, Any]], object] | None = None,
    progress: bool = True,
    same_code: bool = False,
) -> Run:
    """Trains a federation and scores the result. The same call again resumes it.

    Args:
        recipe: A preset's name or a TOML file. Without one, the tuned defaults apply.
        data: A data set's name, a folder, an `.npz` or a CSV; arrays, as `(x, y)`, as
            `(x, y, client_ids)`, as `(x_train, y_train, x_test, y_test)` or as a dict with those
            names; a Dataset, a DataLoader or a Hugging Face data set; a dict of those by part; or
            a list of clients, or a dict of them by name.
        out: The run folder. By default, one under `runs/` named after the settings.
        settings: Changes to the recipe, such as `{"rounds": 10, "attack.eps": "8/255"}`.
        model: Your own module, from float [N,C,H,W] in [0, 1] to logits. A copy is trained.
        objective: Your own loss: `(model, x, y, perturb, context) -> (loss, stats)`.
        on_round: Called with each round's line of `metrics.jsonl`, once the round is saved.
        progress: Show notes and a progress bar on standard error.
        same_code: Your word that the run in `out` had this `model`, `objective` and plug-ins.
            Without it, a resume compares hashes of them.
    """
    private = None if model is None else custom_models.copy_model(model)
    own = UserObjects(private, objective, same_code)
    arrays = not (data is None or isinstance(data, str | PathLike))

    asked = _recipe(recipe, settings, recipes.NO_DATA if arrays else data, own)
    with (
        events.shown(progress),
        plugin_loader.permit(plugin_loader.list_plugins(asked.settings)),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        image_sets: list[ImageSet] = []
        if arrays:
            image_sets += python_objects.read(data, Request.from_settings(asked.settings))
        label = Path(recipe or ("arrays" if arrays else asked.settings.data.source)).stem
        if out is None:
            folder = _default_folder(label, asked, image_sets, own)
        else:
            folder = Path(out).expanduser()
        with start(folder, asked, own, image_sets, is_default=out is None) as run:
            run.train(on_round=(lambda line: on_round(line.plain())) if on_round else None)
            summary = finish(run)
    for warning in summary.evaluation.warnings if summary.evaluation else ():
        events.warn(warning.message)
    verdict.refuse_useless(run, summary)
    return result.from_summary(run.folder, summary)


@contextmanager
def start(
    out: Path,
    recipe: Recipe,
    own: UserObjects = NO_OBJECTS,
    image_sets: Sequence[ImageSet] = (),
    *,
    is_default: bool = False,
) -> Iterator[TrainingRun]:
    """Starts or resumes the run in `out`, and holds its lock. `image_sets` come from Python."""
    folder = RunFolder(out)
    with folder.locked(), within_memory():
        if (stored := folder.record()) and not stored.outside:
            _refuse_missing_objects(stored.settings, own)
        recipe = resume.restore_recipe(folder, recipe, own.loss, is_default=is_default)
        request = Request.from_settings(recipe.settings)
        source = open_source([*image_sets] or recipe.settings.data.source, request)
        provider = SimulatedData(source, partial(train_other, image_sets=image_sets))
        run = TrainingRun(folder, recipe, provider, own)
        run.begin()
        yield run


def finish(run: TrainingRun) -> Summary:
    run.save_model()
    evaluation, earlier = run.score()
    return run.finish(evaluation, earlier, local_baseline.add_baselines(run, evaluation))


def train_other(out: Path, settings: Settings, image_sets: Sequence[ImageSet] = ()) -> None:
    """A run that another needs, such as a surrogate."""
    with start(out, Recipe.from_settings(settings), image_sets=image_sets) as run:
        run.train()
        finish(run)


def _default_folder(
    label: str, recipe: Recipe, image_sets: list[ImageSet], own: UserObjects
) -> Path:
    known_as = recipe.settings.data.source
    if image_sets:
        with warnings.catch_warnings(action="ignore"), events.shown(False):
            source = open_source(image_sets, Request.from_settings(recipe.settings))
            survey = source.survey()
            known_as = source.load(View(survey.channels, survey.size)).fingerprint()
    known_as += recipe.settings.data.labels.removeprefix(AUTO)
    folder = resume.default_folder(Path(), label, recipe, known_as)
    # An object may read what no hash covers, so only an `out` asks for a resume.
    return resume.find_unused_folder(folder) if own.names else folder


def _recipe(
    recipe: str | PathLike[str] | None,
    overrides: Mapping[str, Any] | None,
    source: object,
    own: UserObjects,
) -> Recipe:
    flat = keys.flatten(overrides or {})
    if source is not None:
        flat["data.source"] = source
    if own.model is not None:
        flat = {"model.pretrained": False} | flat | {"model.name": names.OWN}
    if own.loss is not None:
        if not callable(own.loss):
            raise MuskoxError(
                "objective must be a function. Choose one by name, or a plug-in of yours, with "
                "settings={'objective.name': ...}."
            )
        flat["objective.name"] = names.OWN
    found = recipes.read(recipe, flat)
    _refuse_missing_objects(found.settings, own)
    return found


def _refuse_missing_objects(settings: Settings, own: UserObjects) -> None:
    for kind, name in (("model", settings.model.name), ("objective", settings.objective.name)):
        if name == names.OWN and kind not in own.names:
            raise MuskoxError(f"{kind}.name is 'custom', so pass yours: muskox.train({kind}=...).")
