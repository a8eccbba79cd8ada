"""Server momentum (FedAvgM; Hsu et al., 2019)."""

from muskox.core import State, Tensors
from muskox.server.fedavg import changes


def carry_on(state: State, combined: Tensors, momentum: float) -> tuple[Tensors, Tensors]:
    """The weights with part of the last round's move added, and the move to keep for the next."""
    kept: Tensors = {}
    for name, change in changes(state.weights, combined).items() if momentum else ():
        carried = momentum * state.server.get(f"velocity/{name}", change.new_zeros(()))
        combined[name] += carried
        kept[f"velocity/{name}"] = (change + carried).float()
    return combined, kept
