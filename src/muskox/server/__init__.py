"""Turning a round's updates into the next state."""

from collections.abc import Iterable, Iterator

import torch

from muskox.config.settings import Settings
from muskox.core import State, Tensors, Update
from muskox.errors import MuskoxError
from muskox.objectives.base import Objective
from muskox.server import averaging, fedavg, fednova, momentum, sfat, trimmed_mean

# Each gives float64 weights, from the last global ones and the updates.
_AGGREGATORS = {
    "fedavg": fedavg.combine,
    "fednova": fednova.combine,
    "sfat": sfat.combine,
    "trimmed-mean": trimmed_mean.combine,
}


def aggregate(
    state: State, updates: Iterable[Update], objective: Objective, settings: Settings
) -> tuple[State, dict[int, dict[str, float]]]:
    """The next state, and each client's logged figures."""
    reports: Tensors = {}
    logged: dict[int, dict[str, float]] = {}

    def received() -> Iterator[Update]:
        for update in updates:
            _refuse_divergence(update, state)
            logged[update.client] = {"examples": update.examples}
            for name, value in update.stats.items():
                if value.ndim == 0:
                    logged[update.client][name] = value.item()
                else:
                    reports[name] = reports[name] + value if name in reports else value
            yield update

    options = settings.server
    combined = _AGGREGATORS[options.aggregator](state.weights, received(), settings)
    combined, kept = momentum.carry_on(state, combined, options.momentum)
    weights = {}
    for name, old in state.weights.items():
        new = combined.pop(name)
        weights[name] = (new if old.is_floating_point() else new.round_()).to(old.dtype)
    kept |= averaging.updated(state, weights, options.average)
    return State(state.round + 1, weights, objective.merge(state.shared, reports), kept), logged


def delivered(state: State) -> Tensors:
    """The weights that are scored and saved as the model."""
    return state.weights | averaging.averaged(state)


def _refuse_divergence(update: Update, state: State) -> None:
    values = update.weights | {f"stats/{name}": value for name, value in update.stats.items()}
    names = [name for name, value in values.items() if value.is_floating_point()]
    finite = torch.stack([values[name].sum() for name in names]).isfinite().tolist()
    for name, fine in zip(names, finite, strict=True):
        # A model may hold a constant mask of infinities.
        if not fine and not (name in state.weights and values[name].equal(state.weights[name])):
            kept = f" The checkpoint of round {state.round} is kept." if state.round else ""
            raise MuskoxError(
                f"Training diverged in round {state.round + 1}: client {update.client}'s loss or "
                f"weights are no longer finite.{kept} Lower training.lr or set training.clip, in "
                "a new run."
            )
