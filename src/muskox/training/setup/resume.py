"""Resuming: a run goes on from the settings in its `run.json`. Only what was typed is checked."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

import safetensors.torch

from muskox import migrations, plugin_loader
from muskox.config import keys, names, recipes
from muskox.config.recipes import Recipe
from muskox.config.settings import Settings
from muskox.config.values import AUTO
from muskox.data.request import READING
from muskox.documents import digest
from muskox.errors import MuskoxError, some
from muskox.evaluation.runs import rescoring
from muskox.events import note
from muskox.methods import registry
from muskox.methods.registry import OwnLoss
from muskox.models import factory
from muskox.store import tensor_files
from muskox.store.records import RunRecord, ScheduleChange
from muskox.store.run_folder import RunFolder
from muskox.training.setup import auto, checks

NO_PRESET = "none"
_OF_THE_MACHINE = ("device", "backend", "workers")  # each command has its own
_PRIVACY = {"privacy.epsilon", "privacy.secure_aggregation"}


def restore_recipe(
    folder: RunFolder, recipe: Recipe, loss: OwnLoss | None = None, *, is_default: bool = False
) -> Recipe:
    """The recipe with the stored run's settings, if there is one. Another run is refused.

    In the command's `default` folder, rounds and scoring that are no longer typed go back to usual.
    """
    if (stored := folder.record()) is None:
        return recipe
    if stored.outside:
        raise MuskoxError(
            f"{folder.path} holds the scores of {stored.outside}. Choose another --out."
        )
    if stored.site:
        raise MuskoxError(f"{folder.path} holds a site's part of a run. Choose another --out.")
    if recipe.preset and stored.preset not in (None, recipe.preset):
        raise other_run(folder, [f"the preset is {stored.preset} there and {recipe.preset} here"])
    typed = _implied(recipe, stored, is_default=is_default) | recipe.typed
    settings = _overlay(stored, typed)
    _refuse_changes(folder, stored, settings, recipe, loss)
    if typed.get("evaluation.eps") == AUTO:
        settings = auto.with_scoring_threat(settings, recipe)
    asked, now = keys.table(recipe.settings), keys.table(settings)
    kept = [key for key in stored.typed if key not in typed and now.get(key) != asked.get(key)]
    if unsaid := [f"{key}={now[key]}" for key in kept if key in now and key != "data.source"]:
        note(f"{folder.path} keeps the settings that it began with: {some(unsaid, 8)}.")
    return Recipe(settings, recipe.typed, recipe.preset)


def _implied(recipe: Recipe, stored: RunRecord, *, is_default: bool) -> keys.Flat:
    """What the command asks for without typing it."""
    asked = keys.table(recipe.settings)
    # A preset that promises privacy never goes on with a run that has none.
    implied = [*_OF_THE_MACHINE, *registry.drop_defaults(asked).keys() & _PRIVACY]
    if is_default:
        was_typed = stored.typed if stored.preset else asked  # format 1 did not say
        implied += [key for key in was_typed if key in asked.keys() - _fixed(asked).keys()]
    found = {key: asked[key] for key in implied}
    if recipe.preset and not stored.preset:  # nor which preset it had, so all of that must fit
        then = migrations.released_presets(is_first=bool(stored.read_by_first_release))
        preset = then.get(recipe.preset) or keys.to_given(recipes.load(recipe.preset))
        found |= _fixed(recipes.overlay(preset, recipe.typed))
        if preset.get("data.source", recipes.NO_DATA) != recipes.NO_DATA:
            found["data.source"] = preset["data.source"]
    return found


def list_typed(recipe: Recipe, earlier: RunRecord | None) -> list[str]:
    """The settings that a person chose for this run, as opposed to a preset or `auto`."""
    chosen = {key: value for key, value in recipe.typed.items() if value != AUTO}
    if earlier is None:
        return sorted(chosen)
    return sorted({*earlier.typed, *chosen.keys() - _fixed(chosen).keys()})


def _overlay(stored: RunRecord, typed: keys.Flat) -> Settings:
    """A setting that is typed as `auto` is whatever the run made of `auto`."""
    is_free = (*_OF_THE_MACHINE, "evaluation.", "report.")
    changes = {k: v for k, v in typed.items() if v != AUTO or k.startswith(is_free)}
    if changes.get("attack.ramp", 0) > stored.settings.rounds:  # it became a share of them
        del changes["attack.ramp"]
    if "model.name" in changes:
        changes["model.name"] = factory.canonical_name(changes["model.name"])
    return keys.build(rescoring.apply_changes(stored.settings, changes))


def _refuse_changes(
    folder: RunFolder, stored: RunRecord, settings: Settings, recipe: Recipe, loss: OwnLoss | None
) -> None:
    idle: frozenset[str] = frozenset()
    if _methods(settings) == _methods(stored.settings):  # or else another's code would be loaded
        methods = registry.build_methods(settings, loss)
        idle, settings = methods.idle, checks.enforce(settings, methods)
    before, after = (
        _fixed(registry.option_defaults() | keys.table(each))
        for each in (stored.settings, settings)
    )
    after |= {k: AUTO for k, v in _fixed(recipe.typed).items() if v == AUTO and k in stored.typed}
    # These may answer a question that an earlier release did not ask. The data is compared later.
    free = () if stored.federation else READING
    changed = [key for key in after if before.get(key) != after[key] and key not in free]
    if idle.intersection(changed):  # in a new run, `attack.steps` would have picked another attack
        idle &= registry.build_methods(recipe.settings, loss).idle
    if differences := [
        f"{key} is {before.get(key, 'not set')} there and {after[key]} here"
        for key in changed
        if key not in idle
    ]:
        raise other_run(folder, differences)


def _methods(settings: Settings) -> list[str]:
    return [name for key, name in names.list_methods(settings) if key != names.SCORING]


def _fixed(flat: keys.Flat) -> keys.Flat:
    return {key: value for key, value in keys.select_binding(flat).items() if key != "rounds"}


def other_run(folder: RunFolder, differences: Sequence[str]) -> MuskoxError:
    return MuskoxError(
        f"{folder.path} holds a different run: {some([*differences], 6)}. Nothing was changed. "
        "Choose another --out, or give the same settings and data to resume it."
    )


def refuse_other_inputs(
    folder: RunFolder, earlier: RunRecord, now: RunRecord, *, same_code: bool
) -> None:
    """The data, the code and the first weights, which no setting holds."""
    if earlier.site or now.site or earlier.outside:  # a site's coordinator compares the rest
        if earlier.federation != now.federation:
            raise MuskoxError(f"{folder.path} holds another run. Choose another --out.")
        return
    differences = []
    if earlier.data.fingerprint != now.data.fingerprint:
        differences.append(f"the data differs ({_data(earlier)} there, {_data(now)} here)")
    elif earlier.data.class_counts != now.data.class_counts:
        differences.append("its images are now divided in another way")
    if differences and earlier.read_by_first_release:
        raise MuskoxError(
            f"The run in {folder.path} cannot go on: {differences[0]}. The first release of muskox "
            "began it, and read data in another way: it kept `Normal` apart from `normal`, ordered "
            "10 before 2, and passed over DICOM files. Nothing was changed. Train a new run with "
            f"another --out. If this one has a model, model.start={folder.path} starts from it."
        )
    differences += [
        f"the source of {name} has changed"
        for name, version in now.code.items()
        if earlier.code.get(name, version) != version and not same_code
    ]
    if len({earlier.start_weights, now.start_weights} - {None}) > 1:
        differences.append("model.start now holds other weights")
    if differences:
        raise other_run(folder, differences)
    if now.own and not same_code and (not now.own_code or earlier.own_code != now.own_code):
        raise MuskoxError(
            f"{folder.path} may hold a different run: muskox cannot tell that it had this "
            f"{' and '.join(now.own)}. Nothing was changed. Give another out. If you know that the "
            "code is the same, pass same_code=True."
        )


def hash_plugins(settings: Settings) -> dict[str, str]:
    """The plug-ins that decide the weights."""
    plugins = names.list_plugins(settings)
    return plugin_loader.hash_sources(name for key, name in plugins if key != names.SCORING)


def hash_start(start: str) -> str | None:
    """None where there is no start, or it is gone."""
    path = Path(start) if Path(start).is_file() else Path(start, "model.safetensors")
    with suppress(OSError, safetensors.SafetensorError):
        if path.is_absolute():
            return tensor_files.hash_weights(safetensors.torch.load_file(path))
    return None


def default_folder(root: Path, label: str, recipe: Recipe, data: str) -> Path:
    """The same command finds the same folder again, and another command gets its own."""
    flat, code = _fixed(keys.table(recipe.settings)), hash_plugins(recipe.settings)

    def place(given: keys.Flat) -> Path:
        return root / "runs" / f"{label}-{digest([given, data, code])[:6]}"

    given, name = registry.drop_defaults(flat), recipe.settings.model.name
    if name != AUTO and (recipe.preset or not factory.is_published(name)):
        return place(given)
    # Typing a default still overrules the preset for photos. Format 1 left that out of the name.
    of_photos = _fixed(recipe.typed).keys() & keys.to_given(recipes.load(recipes.PHOTOS)).keys()
    overruled = {key: flat[key] for key in of_photos if flat[key] != AUTO}
    older = RunFolder(place(given)).record()
    if older and not older.preset and overruled.items() <= keys.table(older.settings).items():
        return place(given)
    return place(given | overruled)


def find_unused_folder(folder: Path) -> Path:
    numbered = (folder.with_name(f"{folder.name}-{number}") for number in count(2))
    return next(path for path in numbered if not path.exists()) if folder.exists() else folder


def _data(record: RunRecord) -> str:
    return f"{record.data.images:,} images with fingerprint {record.data.fingerprint[:8]}"


def schedule_changes(earlier: RunRecord, done: int, rounds: int) -> list[ScheduleChange]:
    if rounds < done:
        raise MuskoxError(
            f"This run has already finished {done} rounds, but rounds is {rounds}. Set "
            f"rounds to {done} or more, or choose another --out."
        )
    change = ScheduleChange(after_round=done, before=earlier.settings.rounds, to=rounds)
    return [*earlier.schedule_changes, *[change] * (change.before != rounds)]
