"""Encode, sum, decode. The server's step reads the sum alone, so a term may travel masked."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from muskox.core import Tensors, Update, prefixed, under
from muskox.errors import MuskoxError
from muskox.methods.functions import checked_tensors
from muskox.training.job import Job


@dataclass(frozen=True)
class Term:
    """It stands for `scale * weights` and `extras`. The product is left to whoever needs it."""

    scale: float
    weights: Tensors
    extras: Tensors


@dataclass(frozen=True)
class Totals:
    mean: Tensors  # of the weights, in float64
    stats: dict[str, float]  # means over all the clients' images
    of_objective: Tensors
    of_rule: Tensors


def encode(job: Job, update: Update) -> Term:
    rule = job.methods.rule
    share, extras = rule.encode(update, job.visible_settings)
    # A product of two float32 is exact in float64, so vector width cannot change the sum.
    scale = torch.tensor(float(share), dtype=torch.float32).item()
    stats = {name: value.double() * update.examples for name, value in update.stats.items()}
    return Term(
        scale,
        update.weights,
        {"counts": torch.tensor([scale, update.examples], dtype=torch.float64)}
        | prefixed("stats", stats)
        | prefixed("objective", update.sums)
        | prefixed("rule", checked_tensors(extras, f"What {rule.label}'s `encode` adds up")),
    )


class Sum:
    """Terms are added one at a time, so that none has to be held."""

    def __init__(self, terms: Iterable[Term] = ()) -> None:
        self._weights: Tensors = {}
        self._extras: Tensors = {}
        for term in terms:
            self.add(term)

    def add(self, term: Term) -> None:
        for name, weight in term.weights.items():
            if name not in self._weights:
                self._weights[name] = torch.zeros_like(weight, dtype=torch.float64)
            self._weights[name].add_(weight, alpha=term.scale)
        for name, value in term.extras.items():
            if name in self._extras and self._extras[name].shape != value.shape:
                raise MuskoxError(
                    f"Clients send '{name.partition('/')[2]}' in the shapes "
                    f"{list(self._extras[name].shape)} and {list(value.shape)}, which cannot be "
                    "added up. Give it one shape."
                )
            self._extras[name] = self._extras[name] + value if name in self._extras else value

    def decode(self) -> Totals:
        shares, examples = self._extras["counts"].tolist()
        return Totals(
            mean={name: total.div_(shares) for name, total in self._weights.items()},
            stats={k: v.item() / examples for k, v in sorted(under("stats", self._extras).items())},
            of_objective=under("objective", self._extras),
            of_rule=under("rule", self._extras),
        )
