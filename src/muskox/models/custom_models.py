"""The user's own module: a plug-in, or an object from Python."""

import copy
from collections.abc import Sequence

import torch
from torch import nn

from muskox import plugin_loader
from muskox.config.options import Signature
from muskox.config.resolved import ResolvedModel
from muskox.errors import MuskoxError, first_line


def build_plugin(model: ResolvedModel, shape: Sequence[int], classes: int) -> nn.Module:
    made = plugin_loader.load(model.name)
    if isinstance(made, nn.Module):  # its first weights would not follow the seed
        raise MuskoxError(f"model.name: {model.name} is a module. Name the class that makes it.")
    if callable(made):
        signature = Signature(made)
        known = {"shape": tuple(shape), "classes": classes, "num_classes": classes}
        asked = {name: value for name, value in known.items() if name in signature.named}
        arguments = signature.bound(asked | model.options, "model", model.name)
        try:
            made = made(**arguments)
        except Exception as error:  # it is the user's code, and may raise anything
            raise MuskoxError(
                f"Cannot build {model.name}. {plugin_loader.describe_error(error)}"
            ) from error
    if not isinstance(made, nn.Module):
        raise MuskoxError(
            f"model.name: {model.name} must be a subclass of nn.Module, or a function that "
            "returns a module."
        )
    return copy_model(made)


def copy_model(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise MuskoxError(
            f"model must be an nn.Module, not {model!r}. Choose one by name with "
            "settings={'model.name': ...}."
        )
    if isinstance(model, torch.jit.ScriptModule) or hasattr(model, "range_constraints"):
        raise MuskoxError(
            "The model is a TorchScript or torch.export module, which muskox can score but not "
            "train. Pass the nn.Module that it was made from."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise MuskoxError("The model has lazy layers. Call it once on a batch, then pass it.")
    try:
        private = copy.deepcopy(model).cpu()
    except (RuntimeError, TypeError) as error:
        raise MuskoxError(
            f"Each client needs a copy of the model, and copy.deepcopy fails: {first_line(error)}. "
            "For weight_norm, use the one in torch.nn.utils.parametrizations."
        ) from error
    return private.float()  # updates are too small for half precision. `precision` gives its speed
