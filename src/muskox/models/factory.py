"""Building a classifier from its settings, whichever kind of network they name."""

from collections.abc import Sequence

from torch import nn

from muskox.config import names
from muskox.config.resolved import ResolvedModel
from muskox.config.values import CNN_MIN_SIDE, MAX_SIDE
from muskox.errors import MuskoxError
from muskox.models import custom_models, downloads, hub_models, timm_models
from muskox.models.classifier import Classifier
from muskox.models.networks import alexnet, cnn, embedder, heads, preact, resnet9

_WITHOUT_WEIGHTS = ("cnn", "alexnet", "resnet9", "preact-resnet18", embedder.NAME)
_LEAST_SIDES = {"cnn": CNN_MIN_SIDE, "resnet9": resnet9.MIN_SIDE}


def is_own(name: str) -> bool:
    """Whether the user wrote it."""
    return name == names.OWN or names.is_plugin("model.name", name)


def is_published(name: str) -> bool:
    """Whether it is timm's or on the hub, and so may have pretrained weights."""
    return not (name in _WITHOUT_WEIGHTS or preact.wide_name(name) or is_own(name))


def canonical_name(typed: str) -> str:
    spelt = names.make_speller("model.name")(typed)
    if spelt in names.BUILT_IN["model.name"] or is_own(spelt) or hub_models.is_name(spelt):
        return spelt
    return preact.wide_name(spelt) or timm_models.canonical_name(spelt)


def normalisation(name: str, start: str | None) -> tuple[list[float], list[float]] | None:
    """The mean and deviation that a model's pretrained weights expect."""
    if hub_models.is_name(name):
        return hub_models.normalisation(name, start)
    return timm_models.normalisation(name)


def patch(name: str, config: str) -> int:
    """The side of the patches that it cuts an image into. Pixels past the last one are lost."""
    if hub_models.is_name(name):
        return hub_models.patch(config)
    return timm_models.patch(name) if is_published(name) else 1


def pretrained_weights(name: str) -> str:
    """Fetches a model's safetensors file, and gives its path."""
    return downloads.download(name, name) if hub_models.is_name(name) else timm_models.weights(name)


def build(
    model: ResolvedModel,
    shape: Sequence[int],
    classes: Sequence[str],
    *,
    own: nn.Module | None = None,
    weights: str | None = None,
) -> Classifier:
    """`weights` is a published model's file. Any others are drawn from the global generator."""
    if {len(model.mean), len(model.std)} - {1, shape[0]}:
        raise MuskoxError(f"model.mean and model.std take 1 value or {shape[0]}, one a channel.")
    if model.options and not names.is_plugin("model.name", model.name):
        raise MuskoxError(f"model.options.{min(model.options)} is set, but only a plug-in has any.")
    inner = (shape[0], *model.enlarge_size(shape[1:]))
    if max(inner[1:]) > 2 * MAX_SIDE:
        raise MuskoxError(f"model.enlarge takes the images past {2 * MAX_SIDE:,} px. Lower it.")
    network = _network(model, inner, len(classes), weights) if own is None else own
    if model.head in {"cosine", "unit"}:
        heads.replace_last(network, model.head, len(classes))
    elif model.head == "flat":
        heads.make_flat(network, inner, len(classes))
    classifier = Classifier(network, shape, classes, model.mean, model.std, inner[1:])
    classifier.freeze(model.freeze)
    return classifier


def _network(
    model: ResolvedModel, shape: Sequence[int], classes: int, weights: str | None
) -> nn.Module:
    name = canonical_name(model.name)
    if min(shape[1:]) < (least := _LEAST_SIDES.get(name, 0)):
        raise MuskoxError(f"The model {name} needs an image_size of at least {least}.")
    if name == "cnn":
        return cnn.CNN(shape, model.widths, classes)
    if name == "resnet9":
        return resnet9.build(shape, classes)
    if name == "alexnet":
        return alexnet.build(shape, classes)
    if name == embedder.NAME:
        return embedder.build(model.config, shape, classes)
    if is_own(name):
        return custom_models.build_plugin(model, shape, classes)
    if not is_published(name):
        return preact.build(name, shape[0], classes)
    if hub_models.is_name(name):
        return hub_models.build(model.config, shape, classes, weights)
    return timm_models.build(model, shape, classes, weights)
