"""Which runs get the preset for photos unasked, and how large their images are."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from muskox.config import keys, recipes
from muskox.config.recipes import Recipe
from muskox.config.settings import Settings
from muskox.config.values import AUTO, SMALL_SIDE, pick
from muskox.data.pool import Survey

if TYPE_CHECKING:  # `muskox data` needs no PyTorch
    from muskox.methods.registry import Methods
    from muskox.training.setup.warm_start import Start

_SEEN_SIDE, _SEEN_ON_A_GPU = 68, 128  # of a square with the area that a backbone sees


def with_preset(
    recipe: Recipe, methods: Methods | None, survey: Survey, start: Start | None
) -> Settings:
    """It fills only what was left out, or left on `auto`."""
    given = recipe.settings
    if recipe.for_colour is not None:
        is_due = is_open(given) and pick(given.data.channels, survey.channels) == 3
        return recipes.fill_from(recipe.for_colour, given) if is_due else given
    preset = keys.to_given(recipes.load(recipes.PHOTOS))
    part = select(preset, given, methods, start, has_preset=recipe.preset is not None)
    return recipes.fill_from(part, given) if part and are_photos(given, survey) else given


def are_photos(given: Settings, survey: Survey) -> bool:
    """Small grey images, such as digits, do as well on a CNN that needs no download."""
    return pick(given.data.channels, survey.channels) == 3 or max(survey.size) > SMALL_SIDE


def select(
    preset: keys.Flat,
    given: Settings,
    methods: Methods | None,
    start: Start | None,
    *,
    has_preset: bool,
) -> keys.Flat:
    """All of it where no model is named, and all but its network for another with trained weights.

    Someone who names both a model and an optimiser, or a preset that does, has another recipe.
    """
    if methods and methods.needs_local_steps:
        preset = {key: value for key, value in preset.items() if key != "training.optimizer"}
    if is_open(given):
        return preset
    from muskox.models import factory

    model = given.model
    name = pick(model.name, start.card.model.name if start and start.card else AUTO)
    is_pretrained = model.pretrained is not False and model.small_stem is not True
    is_backbone = name != AUTO and factory.is_published(name) and (start or is_pretrained)
    if has_preset or not is_backbone or given.training.optimizer not in {AUTO, "muon"}:
        return {}
    part = {k: v for k, v in preset.items() if k == "model.adviser" or not k.startswith("model.")}
    if start and part:  # which needs no hub, so neither does its adviser
        part["model.adviser"] = start.card.model.adviser if start.card else "none"
        part["data.pad"] = start.card.pad if start.card else part["data.pad"]
    return part


def is_open(given: Settings) -> bool:
    model = given.model
    is_unnamed = model.name == model.widths == model.small_stem == AUTO
    return is_unnamed and model.start == "none" and model.pretrained is not False


def choose_enlargement(size: list[int], stages: int, *, has_gpu: bool) -> float:
    """A long strip must still be as wide as the network's stride."""
    seen, stride = _SEEN_ON_A_GPU if has_gpu else _SEEN_SIDE, 2 * 2**stages
    return round(min(32, max(seen / math.sqrt(math.prod(size)), stride / min(size))), 3)
