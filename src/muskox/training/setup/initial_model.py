"""The model that a run begins with."""

from collections.abc import Iterable

from torch import nn

from muskox import rng
from muskox.config.resolved import Resolved
from muskox.errors import MuskoxError
from muskox.events import warn
from muskox.models import factory, timm_models
from muskox.models.adviser import Adviser
from muskox.models.classifier import Classifier
from muskox.store.run_folder import RunFolder
from muskox.training.setup import warm_start

_NO_ADVISER = "or set model.adviser=none to do without it"


def build(
    settings: Resolved,
    classes: list[str],
    own: nn.Module | None,
    start: warm_start.Start | None,
    *,
    is_new: bool,
) -> Classifier:
    """Unless it `is_new`, its weights are about to be replaced, so none are fetched."""
    options, start = settings.model, start if is_new else None
    file = start.file if start and factory.is_published(options.name) else None
    if is_new and options.pretrained:
        file = factory.pretrained_weights(options.name)
    with rng.fork(rng.derive(settings.seed, "weights")):
        model = factory.build(options, settings.input_shape, classes, own=own, weights=file)
    if start and not file:
        warm_start.load_into(model, start)
    if is_new and factory.is_own(options.name):
        _warn_of_lost_pixels(model)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise MuskoxError(
            "The model has no parameter to train. Freeze less, or call model.requires_grad_(True)."
        )
    return model


def build_adviser(
    settings: Resolved, classes: int, folders: Iterable[RunFolder], *, fetches: bool
) -> Adviser | None:
    """Its backbone is the first that one of the `folders` holds. A site gets it sent."""
    if (name := settings.model.adviser) == "none":
        return None
    stored = next(filter(None, (folder.adviser()[0] for folder in folders)), None)
    file = timm_models.weights(name, _NO_ADVISER) if fetches and not stored else None
    adviser = Adviser(timm_models.canonical_name(name), settings.input_shape, classes, file)
    if stored:
        adviser.load_backbone(stored)
    return adviser


def _warn_of_lost_pixels(model: Classifier) -> None:
    side, (height, width) = timm_models.patch_size(model.network), model.inner_size
    if height % side or width % side:
        warn(
            f"The model cuts images of {height}x{width} into patches of {side} px, and never sees "
            f"the pixels past the last whole one. Set model.patch={side}, or another image_size."
        )
