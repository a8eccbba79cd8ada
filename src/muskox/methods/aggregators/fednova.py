"""FedNova (Wang et al., 2020): a client does not count for more because it took more steps."""

from collections.abc import Mapping
from typing import Any

import torch

from muskox.plugins import Server, ServerRule, Tensors, Update


class FedNova(ServerRule):
    """`last + tau * sum(p * (client - last) / a)`, where `tau` is `sum(p * a)`."""

    needs_local_steps = True

    def encode(self, update: Update, settings: Mapping[str, Any]) -> tuple[float, Tensors]:
        has_momentum = settings["training.optimizer"] == "sgd"
        reach = gradient_weight(update.steps, settings["training.momentum"] * has_momentum)
        share = torch.tensor(update.examples / reach).item()  # in float32, as the mean takes it
        counts = [update.examples, update.examples * reach, share]
        return share, {"counts": torch.tensor(counts, dtype=torch.float64)}

    def decode(self, mean: Tensors, sums: Tensors, server: Server) -> Tensors:
        examples, work, shares = sums["counts"].tolist()
        stretch = work / examples * shares / examples
        for name in server.learnt:
            mean[name] += (stretch - 1) * (mean[name] - server.weights[name]).nan_to_num_()
        return mean


def gradient_weight(steps: int, rho: float) -> float:
    """The paper's `a`: how many gradients a client's change adds up, with momentum's repeats."""
    return (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)
