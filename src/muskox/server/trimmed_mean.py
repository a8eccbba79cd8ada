"""The coordinate-wise trimmed mean (Yin et al., 2018), for sites that misbehave.

It holds every update, and ignores example counts, which a site could make up.
"""

from collections.abc import Iterable

import torch

from muskox.config.settings import Settings
from muskox.core import Tensors, Update


def combine(last: Tensors, updates: Iterable[Update], settings: Settings) -> Tensors:
    clients = [update.weights for update in updates]
    cut = trimmed(len(clients), settings.server.trim)
    kept = slice(cut, len(clients) - cut)
    return {
        name: torch.stack([each[name] for each in clients]).double().sort(0).values[kept].mean(0)
        for name in last
    }


def trimmed(clients: int, share: float) -> int:
    """Values dropped from each end: at least one, as long as one is left."""
    return min(max(1, int(clients * share + 1e-9)), (clients - 1) // 2)
