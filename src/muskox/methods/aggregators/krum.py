"""Krum (Blanchard et al., 2017): the update that lies closest to its neighbours."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field

from muskox.methods.aggregators._robust import change, median
from muskox.plugins import Server, ServerRule, Tensors, Update


@dataclass(frozen=True)
class Krum(ServerRule):
    """Its guarantee needs more than `2 * hostile + 2` clients. `keep` above 1 is Multi-Krum."""

    hostile: Annotated[int, Field(ge=0)] = 1
    keep: Annotated[int, Field(ge=1)] = 1

    def combine(self, updates: Iterable[Update], server: Server) -> Tensors:
        clients = [update.weights for update in updates]
        squares = torch.zeros(len(clients), len(clients), dtype=torch.float64)
        for name in server.learnt:
            changes = torch.stack([change(each, server, name).reshape(-1) for each in clients])
            squares += torch.cdist(changes, changes).square().cpu()
        neighbours = max(1, len(clients) - self.hostile - 2)
        scores = squares.sort(1).values[:, : neighbours + 1].sum(1)  # the nearest is itself
        keep = self.keep if len(clients) > 2 else len(clients)  # two always tie
        best = [clients[n] for n in scores.argsort(stable=True)[:keep].tolist()]
        return {
            name: torch.stack([each[name] for each in best]).double().mean(0)
            if name in server.learnt
            else median([each[name] for each in clients])  # the scores did not look at these
            for name in server.weights
        }
