"""Loading a finished run's model."""

from os import PathLike

from torch import nn

from muskox import plugin_loader, rng
from muskox.config import names
from muskox.errors import MuskoxError
from muskox.events import warn
from muskox.models import custom_models, factory
from muskox.models.classifier import Classifier
from muskox.store.run_folder import RunFolder


def load_model(run: str | PathLike[str], *, model: nn.Module | str | None = None) -> Classifier:
    """The run's classifier, in eval mode on the CPU: float [N,C,H,W] in [0, 1] to logits.

    Its `class_names` and `input_shape` say what it gives and takes. A run folder holds no code, so
    a run that trained your own model needs `model`: the name of its plug-in, or a module of the
    same kind, which is copied and left as it was.
    """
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
