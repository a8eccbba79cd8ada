"""FedAdam (Reddi et al., 2021): Adam at the server, on the clients' mean change."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from muskox.plugins import Server, ServerRule, Tensors

_Decay = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class FedAdam(ServerRule):
    """As in the paper's Algorithm 2, it corrects no bias."""

    lr: Annotated[float, Field(gt=0)] = 0.01
    beta1: _Decay = 0.9
    beta2: _Decay = 0.99
    tau: Annotated[float, Field(gt=0)] = 1e-3

    needs_local_steps = True

    def decode(self, mean: Tensors, sums: Tensors, server: Server) -> Tensors:
        for name in server.learnt:
            change = (mean[name] - server.weights[name]).nan_to_num_()
            first = server.kept.get(f"first/{name}", 0.0)
            second = server.kept.get(f"second/{name}", self.tau**2)
            move = self.beta1 * first + (1 - self.beta1) * change
            size = self.beta2 * second + (1 - self.beta2) * change.square()
            server.kept.update({f"first/{name}": move.float(), f"second/{name}": size.float()})
            mean[name] = server.weights[name] + self.lr * move / (size.sqrt() + self.tau)
        return mean
