"""The loop that a researcher would write: one client after another, each on every core."""

from collections.abc import Callable

import torch
from torch import nn

from benchmarks.contenders import networks
from benchmarks.contenders.fatcc import FatCC
from benchmarks.work import Tensors, Work


def train(
    work: Work, on_round: Callable[[], None], tune: Callable[[nn.Module], nn.Module] = lambda n: n
) -> Tensors:
    network, shards = networks.build(work), work.shards()
    called = tune(network)
    fatcc = FatCC(work, network.feature_count)
    weights = {name: value.clone() for name, value in network.state_dict().items()}
    for _ in range(work.rounds):
        average = {name: torch.zeros_like(value).float() for name, value in weights.items()}
        reports = []
        for x, y in shards:
            network.load_state_dict(weights)
            optimizer = torch.optim.SGD(network.parameters(), lr=work.lr)
            for rows in torch.randperm(len(x), device=x.device).split(work.batch_size):
                optimizer.zero_grad()
                fatcc.loss(called, x[rows], y[rows]).backward()
                optimizer.step()
            for name, value in network.state_dict().items():
                average[name].add_(value, alpha=len(x) / work.images)
            reports.append(fatcc.end_client())
        weights = average
        means, present = zip(*reports, strict=True)
        fatcc.end_round(sum(means), sum(present))
        on_round()
    return weights
