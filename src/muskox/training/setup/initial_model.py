"""The model that a run begins with."""

from torch import nn

from muskox import rng
from muskox.config.resolved import Resolved
from muskox.errors import MuskoxError
from muskox.events import warn
from muskox.models import downloads, factory, timm_models
from muskox.models.adviser import Adviser
from muskox.models.classifier import Classifier
from muskox.store.run_folder import RunFolder
from muskox.training.setup import warm_start

_NO_ADVISER = "or set model.adviser=none to do without it"


def build(
    folder: RunFolder,
    settings: Resolved,
    classes: list[str],
    own: nn.Module | None,
    start: warm_start.Start | None,
    *,
    is_new: bool,
    follows: bool,
) -> tuple[Classifier, Adviser | None, dict[str, str]]:
    """The model, its adviser, and what was downloaded for them.

    Unless it `is_new`, the model's weights are about to be replaced. A run that `follows` another
    is sent its adviser too.
    """
    options, fetched = settings.model, dict[str, str]()
    file: str | None = None
    if is_new and options.pretrained:
        file = fetched[options.name] = factory.pretrained_weights(options.name)
    if is_new and start and factory.is_published(options.name):
        file = start.file
    with rng.fork(rng.derive(settings.seed, "weights")):
        model = factory.build(options, settings.input_shape, classes, own=own, weights=file)
    if is_new and start and not file:
        warm_start.load_into(model, start)
    if is_new and factory.is_own(options.name):
        _warn_of_lost_pixels(model)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise MuskoxError(
            "The model has no parameter to train. Freeze less, or call model.requires_grad_(True)."
        )
    adviser = None
    if (name := options.adviser) != "none":
        stored = folder.adviser()[0] or (start.find_adviser(name) if start else {})
        if file := None if stored or follows else timm_models.weights(name, _NO_ADVISER):
            fetched[name] = file
        name = timm_models.canonical_name(name)
        adviser = Adviser(name, settings.input_shape, model.classes, file)
        if stored:
            adviser.load_backbone(stored)
    return model, adviser, {name: downloads.describe(path) for name, path in fetched.items()}


def _warn_of_lost_pixels(model: Classifier) -> None:
    side, (height, width) = timm_models.patch_size(model.network), model.inner_size
    if height % side or width % side:
        warn(
            f"The model cuts images of {height}x{width} into patches of {side} px, and never sees "
            f"the pixels past the last whole one. Set model.patch={side}, or another image_size."
        )
