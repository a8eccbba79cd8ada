"""The contract between the client step and an objective."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from muskox.core import Tensors
from muskox.errors import MuskoxError


class LocalModel(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """The logits."""

    def features_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor]: ...

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]: ...


class Perturb(Protocol):
    def __call__(self, loss: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The batch, attacked to raise `loss(logits)`: cross-entropy unless one is given.

        Images that the schedule leaves clean come back as they are.
        """


@dataclass(frozen=True)
class Context:
    shared: Tensors
    prior: Tensor  # each class's share of this client's images
    weights: Tensors = field(default_factory=dict)  # the global parameters that the round began at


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


def checked(result: object) -> tuple[Tensor, Tensors]:
    match result:
        case (Tensor(ndim=0, requires_grad=True) as loss, dict() as stats) if all(
            isinstance(value, Tensor) for value in stats.values()
        ):
            return loss, stats
    raise MuskoxError(
        "An objective must return (loss, stats): a scalar tensor that depends on the model, and a "
        "dict of scalar tensors, which may be empty."
    )


def log_prior(prior: Tensor) -> Tensor:
    return (prior + 1e-7).log()


def divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    """Each image's KL divergence of the attacked prediction from the clean one, from logits."""
    log_clean = clean.log_softmax(1)
    return (log_clean.exp() * (log_clean - attacked.log_softmax(1))).sum(1)


def one_hot(y: Tensor, classes: int) -> Tensor:
    """Unlike PyTorch's own, it does not read the labels on the host."""
    return (y[:, None] == torch.arange(classes, device=y.device)).float()
