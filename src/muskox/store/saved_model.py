"""Loading a finished run's model."""

from contextlib import suppress
from os import PathLike

from torch import nn

from muskox import plugin_loader, rng
from muskox.config import names
from muskox.config.values import number
from muskox.errors import MuskoxError
from muskox.events import warn
from muskox.models import custom_models, factory, timm_models
from muskox.models.adviser import Adviser
from muskox.models.classifier import Classifier
from muskox.models.mixture import Mixture
from muskox.models.unknown_check import UnknownCheck
from muskox.store.run_folder import RunFolder
from muskox.store.trade_curves import THRESHOLDS


def load_model(
    run: str | PathLike[str], *, model: nn.Module | str | None = None, trade: float = 0
) -> Classifier | Mixture:
    """The run's classifier, in eval mode on the CPU: float [N,C,H,W] in [0, 1] to logits.

    Its `class_names` and `input_shape` say what it gives and takes. A run folder holds no code, so
    a run that trained your own model needs `model`: the name of its plug-in, or a module of the
    same kind, which is copied and left as it was. `trade` gives up at most so many points of
    robust accuracy for clean accuracy, by asking the run's adviser where the model is not sure.
    """
    return mix(RunFolder.existing(run), load_classifier(run, model), trade)


def mix(folder: RunFolder, classifier: Classifier, trade: object) -> Classifier | Mixture:
    if not (points := parse_trade(trade)):
        return classifier
    if (adviser := load_adviser(folder)) is None:
        raise MuskoxError(
            f"{folder.path} has no adviser, so it has nothing to trade. Runs on photos have one. "
            "Others get one from model.adviser."
        )
    if (curves := folder.trade()) is None:
        raise MuskoxError(
            f"The trade of {folder.path} has not been measured. Run: muskox evaluate {folder.path}"
        )
    if curves.validation is None:
        raise MuskoxError(
            f"{folder.path} has no validation images to fit a trade on. Train with "
            "data.validation above 0."
        )
    if step := curves.validation.fit(points):
        return Mixture(classifier, adviser, THRESHOLDS[step]).eval()
    warn(
        f"On {curves.validation.samples:,} validation images, no trade is sure to gain accuracy "
        f"for {points:g} robust points or fewer. This is the robust model alone."
    )
    return classifier


def parse_trade(typed: object) -> float:
    with suppress(MuskoxError):
        if 0 <= (points := number(typed.strip("% ") if isinstance(typed, str) else typed)) <= 100:
            return points
    raise MuskoxError(
        f"The trade is {typed}. Give the points of robust accuracy to give up, from 0 to 100."
    )


def load_adviser(folder: RunFolder) -> Adviser | None:
    backbone, head = folder.adviser()
    if not head:
        return None
    card = folder.card()
    name = timm_models.canonical_name(card.model.adviser)
    adviser = Adviser(name, card.input_shape, len(card.classes))
    adviser.load_backbone(backbone)
    adviser.head.load_state_dict(head)
    return adviser


def load_unknown_check(folder: RunFolder, adviser: Adviser | None = None) -> UnknownCheck | None:
    """`adviser` is the run's, where that is already loaded."""
    if (stored := folder.unknown()) is None:
        return None
    adviser = (adviser or load_adviser(folder)) if stored[1].uses_adviser else None
    return UnknownCheck(stored[0], adviser and adviser.reduce()).eval()


def load_classifier(run: str | PathLike[str], model: nn.Module | str | None = None) -> Classifier:
    weights, card = RunFolder.existing(run).model()
    name = card.model.name
    if model is None and name == names.OWN:
        raise MuskoxError(
            f"{run} trained a module of your own, whose code a run folder does not hold. Load it "
            "in Python with muskox.load_model(run, model=YourModule())."
        )
    if model is not None and not factory.is_own(name):
        raise MuskoxError(f"{run} trained the model {name}. Load it without `model`.")
    options, own = card.model, None
    if isinstance(model, str):
        options = options.model_copy(update={"name": factory.canonical_name(model)})
    elif model is not None:
        own = custom_models.copy_model(model)
    with rng.fork(0), plugin_loader.permit([model] if isinstance(model, str) else []):
        try:
            classifier = factory.build(options, card.input_shape, card.classes, own=own)
        except plugin_loader.NotPermittedError as error:
            raise MuskoxError(f"{error}, or in Python load_model(run, model='{name}').") from None
        if own is None and card.code and plugin_loader.hash_sources([options.name]) != card.code:
            warn(f"The source of {options.name} is not the one that {run} was trained with.")
    try:
        classifier.load_state_dict(weights)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:300]
        raise MuskoxError(f"The weights in {run} do not fit the model: {reason}") from error
    return classifier.eval()
