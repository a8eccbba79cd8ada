"""Turning a round's updates into the next state."""

from collections.abc import Iterable

import torch

from muskox.core import State, Tensors, Update
from muskox.errors import MuskoxError
from muskox.objectives.base import Objective


def aggregate(
    state: State, updates: Iterable[Update], objective: Objective
) -> tuple[State, dict[int, dict[str, float]]]:
    """FedAvg, one update at a time. Also gives each client's logged figures."""
    sums: Tensors = {}
    reports: Tensors = {}
    logged: dict[int, dict[str, float]] = {}
    for update in updates:
        _refuse_divergence(update, state.round)
        for name, weight in update.weights.items():
            if name not in sums:
                sums[name] = torch.zeros_like(weight, dtype=torch.float64)
            # In float64 each product is exact, so vector width and threads cannot change the sum.
            sums[name].add_(weight, alpha=update.examples)
        logged[update.client] = {"examples": update.examples}
        for name, value in update.stats.items():
            if value.ndim == 0:
                logged[update.client][name] = value.item()
            else:
                reports[name] = reports[name] + value if name in reports else value
    examples = sum(figures["examples"] for figures in logged.values())
    weights = {}
    for name, old in state.weights.items():
        mean = sums.pop(name).div_(examples)
        weights[name] = (mean if old.is_floating_point() else mean.round_()).to(old.dtype)
    return State(state.round + 1, weights, objective.merge(state.shared, reports)), logged


def _refuse_divergence(update: Update, finished: int) -> None:
    values = [*update.weights.values(), *update.stats.values()]
    if (
        not torch.stack([value.sum() for value in values if value.is_floating_point()])
        .isfinite()
        .all()
    ):
        kept = f" The checkpoint of round {finished} is kept." if finished else ""
        raise MuskoxError(
            f"Training diverged in round {finished + 1}: client {update.client}'s loss or weights "
            f"are no longer finite.{kept} Lower training.lr or set training.clip, in a new run."
        )
