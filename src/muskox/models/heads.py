"""A last layer that compares directions, so that features can serve as an embedding."""

from torch import Tensor, nn
from torch.nn import functional

from muskox.errors import MuskoxError

SCALE = 30.0


class Cosine(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        directions = functional.normalize(input), functional.normalize(self.weight)
        return SCALE * functional.linear(*directions)


def make_cosine(network: nn.Module, classes: int) -> None:
    """Replaces the last linear layer. BatchNorm centres the features, which ReLU left positive."""
    layers = [(n, layer) for n, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    if not layers or layers[-1][1].out_features != classes:
        raise MuskoxError("model.head is 'cosine', but this model does not end in a linear layer.")
    name, width = layers[-1][0], layers[-1][1].in_features
    head = nn.Sequential(nn.BatchNorm1d(width), Cosine(width, classes, bias=False))
    network.set_submodule(name, head)
