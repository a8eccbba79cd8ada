"""The contract between the client step and an objective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from muskox.core import Tensors


class LocalModel(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """The logits."""

    def features_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor]: ...


class Perturb(Protocol):
    def __call__(self, loss: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The batch, attacked to raise `loss(logits)`: cross-entropy unless one is given.

        Images that the schedule leaves clean come back as they are.
        """


@dataclass(frozen=True)
class Context:
    shared: Tensors
    prior: Tensor  # each class's share of this client's images


Loss = Callable[[LocalModel, Tensor, Tensor, Perturb, Context], tuple[Tensor, Tensors]]
"""Gives the loss and statistics. Scalars are logged; the others are summed over the round."""


@dataclass(frozen=True)
class Objective:
    loss: Loss
    # The shared state before round 1, from the numbers of classes and features.
    start: Callable[[int, int], Tensors] = lambda classes, features: {}
    # What leaves a client, from its summed statistics.
    report: Callable[[Tensors], Tensors] = lambda totals: {}
    # The next shared state, from the last one and the sum of the clients' reports.
    merge: Callable[[Tensors, Tensors], Tensors] = lambda shared, reports: shared


def one_hot(y: Tensor, classes: int) -> Tensor:
    """Unlike PyTorch's own, it does not read the labels on the host."""
    return (y[:, None] == torch.arange(classes, device=y.device)).float()
