"""Loading an outside model: a plug-in, or a timm network with a file of weights."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from inspect import Parameter, signature
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from muskox import plugin_loader, rng
from muskox.attacks.gradient.loop import Network
from muskox.config.options import Signature
from muskox.config.values import Window
from muskox.errors import MuskoxError
from muskox.evaluation.external.preprocessing import Crop, Preprocessing, Scaling
from muskox.models import timm_models
from muskox.state import Tensors
from muskox.store import tensor_files

_FILLED = ("shape", "classes", "num_classes")


@dataclass(frozen=True, kw_only=True)
class ExternalModel:
    """Whatever is None here is taken from the data."""

    name: str
    version: str  # tells it from another model of that name
    build: Callable[[Tensor, int], Network]  # for inputs like these, and the data's classes
    channels: int | None = None
    size: tuple[int, int] | None = None
    largest: tuple[int, int] | None = None  # larger pictures are shrunk to this
    classes: Sequence[str] = ()
    window: Window | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)


def load_plugin(name: str, file: Path | None, options: dict[str, object]) -> ExternalModel:
    """A module, a class or function that makes one, or a function from images to logits."""
    found, weights = plugin_loader.load(name), read_weights(file) if file else None
    if not callable(found):
        raise MuskoxError(f"{name} must be a module, a class or a function, not {found!r}.")

    def make(known: dict[str, object], seed: int) -> object:
        takes = Signature(found)
        asked = {key: value for key, value in known.items() if key in takes.named}
        arguments = takes.bound(asked | options, "model", name)
        try:
            with rng.fork(seed):
                return found(**arguments)
        except Exception as error:  # it is the user's code, and may raise anything
            reason = plugin_loader.describe_error(error)
            raise MuskoxError(f"Cannot build {name}. {reason}") from error

    def build(x: Tensor, classes: int) -> Network:
        made, known = found, dict(zip(_FILLED, (tuple(x.shape[1:]), classes, classes), strict=True))
        if _is_factory(found, options):
            made = make(known, 0)
        if weights is not None:
            _load_weights(made, weights, name)
        elif made is not found and _hash(made) != _hash(make(known, 1)):
            raise MuskoxError(f"{name} starts with random weights. Give its own with --weights.")
        model: Network = made
        return model

    shape = getattr(found, "input_shape", None)
    code = plugin_loader.hash_sources([name])[name]
    return ExternalModel(
        name=name,
        version=repr((code, options, weights and tensor_files.hash_weights(weights))),
        build=build,
        channels=shape[0] if shape else None,
        size=(shape[1], shape[2]) if shape else None,
        classes=[*map(str, getattr(found, "class_names", ()))],
    )


def _hash(model: object) -> str:
    weights = dict(model.named_parameters()) if isinstance(model, nn.Module) else {}
    return tensor_files.hash_weights({k: v.data for k, v in weights.items()})


def _is_factory(function: Callable[..., object], options: dict[str, object]) -> bool:
    """A function that needs an argument which we cannot fill takes images."""
    if isinstance(function, nn.Module | type):
        return isinstance(function, type)
    kinds = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    needed = {
        each.name
        for each in signature(function).parameters.values()
        if each.default is each.empty and each.kind in kinds
    }
    return needed <= {*_FILLED, *options}


def load_timm(typed: str, file: Path | None) -> ExternalModel:
    import timm

    name = timm_models.canonical_name(typed)
    if file is None:
        raise MuskoxError(f"{name} is a timm model. Give its trained weights with --weights FILE.")
    weights, config = read_weights(file), timm.models.get_pretrained_cfg(name)
    assert config is not None
    first, last = (
        weights.get(f"{layer if isinstance(layer, str) or not layer else layer[0]}.weight")
        for layer in (config.first_conv, config.classifier)
    )
    if last is None:
        raise MuskoxError(f"{file} has no {config.classifier}.weight, so it is not for {name}.")
    channels, size = 3 if first is None else first.shape[1], config.input_size[1:]

    def build(x: Tensor, classes: int) -> Network:
        sized = {"img_size": tuple(x.shape[2:])} if config.fixed_input_size else {}
        with rng.fork(0):
            network = timm.create_model(name, num_classes=len(last), in_chans=channels, **sized)  # type: ignore[arg-type]
        _load_weights(network, weights, name)
        return network

    mean, std = (
        tuple(each) if len(each) == channels else (sum(each) / len(each),)
        for each in (config.mean, config.std)
    )
    crop = Crop(config.crop_pct, config.interpolation, config.crop_mode != "squash")
    return ExternalModel(
        name=f"{name} from {file.name}",
        version=tensor_files.hash_weights(weights),
        build=build,
        channels=channels,
        size=size if config.fixed_input_size else None,
        largest=size,
        preprocessing=Preprocessing(Scaling(mean, std), crop),
    )


def read_weights(file: Path) -> Tensors:
    if not file.is_file():
        raise MuskoxError(f"--weights is {file}, which is not a file.")
    try:
        stored = load_file(file)
    except (OSError, SafetensorError):
        raise MuskoxError(
            f"{file} is not a safetensors file. muskox unpickles nothing, so convert a .pt or .pth "
            "file with safetensors.torch.save_file(torch.load(...), ...)."
        ) from None
    # DataParallel and torch.compile each put a word of their own in front.
    return {re.sub(r"^(?:(?:module|_orig_mod)\.)+", "", k): v for k, v in stored.items()}


def _load_weights(model: object, weights: dict[str, Tensor], name: str) -> None:
    if not isinstance(model, nn.Module):
        raise MuskoxError(f"{name} is a function, so --weights cannot be loaded into it.")
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:300]
        raise MuskoxError(f"The weights do not fit {name}: {reason}") from None
