"""An exponential average of the global weights over rounds. Clients never see it."""

import torch

from muskox.core import State, Tensors

_PREFIX = "average/"


def updated(state: State, weights: Tensors, decay: float) -> Tensors:
    """It is the plain mean until there are enough rounds, so the first weights leave no trace."""
    if not decay:
        return {}
    share, before = max(1 - decay, 1 / (state.round + 1)), averaged(state)
    return {
        _PREFIX + name: torch.where(new.isfinite(), before.get(name, new).lerp(new, share), new)
        for name, new in weights.items()
        if new.is_floating_point()
    }


def averaged(state: State) -> Tensors:
    return {k.removeprefix(_PREFIX): v for k, v in state.server.items() if k.startswith(_PREFIX)}
