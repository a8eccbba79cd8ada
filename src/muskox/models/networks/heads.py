"""Other last layers than a network's own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from muskox.errors import MuskoxError

SCALE = 30.0
_FLAT_FEATURES = 256


class Cosine(nn.Linear):
    """It compares directions, so that features can serve as an embedding."""

    def forward(self, input: Tensor) -> Tensor:
        directions = functional.normalize(input), functional.normalize(self.weight)
        return SCALE * functional.linear(*directions)


class OnUnitFeatures(nn.Linear):
    """Its logits start small, so an objective may multiply them and still take stable steps."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(functional.normalize(input))


def make_flat(network: Any, shape: Sequence[int], classes: int) -> None:
    """In an aligned face, place matters, and an average over the last map would lose it."""
    if type(network).__module__ != "timm.models.resnet":
        raise MuskoxError("model.head is 'flat', which is for timm's ResNets.")
    with torch.no_grad():
        width = network.eval().forward_features(torch.zeros(1, *shape)).numel()
    network.global_pool = nn.Flatten()
    network.fc = nn.Sequential(
        nn.Linear(width, _FLAT_FEATURES, bias=False),
        nn.BatchNorm1d(_FLAT_FEATURES),
        nn.Linear(_FLAT_FEATURES, classes),
    )


def replace_last(network: nn.Module, head: str, classes: int) -> None:
    """Puts a `cosine` or a `unit` head in the place of the last linear layer."""
    layers = [(n, layer) for n, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    if not layers or layers[-1][1].out_features != classes:
        raise MuskoxError(f"model.head is '{head}', but this model does not end in a linear layer.")
    name, width = layers[-1][0], layers[-1][1].in_features
    if head == "unit":
        network.set_submodule(name, OnUnitFeatures(width, classes))
    else:  # BatchNorm centres the features, which ReLU left positive
        cosine = Cosine(width, classes, bias=False)
        network.set_submodule(name, nn.Sequential(nn.BatchNorm1d(width), cosine))
