"""The values that pass between the round loop, the backends and the clients."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class State:
    """The whole checkpoint, after `round` rounds."""

    round: int
    weights: Tensors
    shared: Tensors  # what the objective keeps between rounds, such as FatCC's prototypes
    server: Tensors = field(default_factory=dict)  # what no client needs, such as momentum


@dataclass(frozen=True)
class Task:
    """One client's orders for one round."""

    round: int
    client: int
    adversarial_ratio: float
    lr: float
    seed: int
    eps_scale: float = 1.0
    corrupted: bool = False


@dataclass(frozen=True)
class Update:
    """All that leaves a client. Scalars in `stats` are means over its images, for the log."""

    client: int
    examples: int
    weights: Tensors
    stats: Tensors


Backend = Callable[[State, Sequence[Task]], Iterator[Update]]
"""Carries out the tasks, and yields their updates in the order of the tasks."""

Steps = Generator[None, None, Update]
"""A client's round, which pauses after each batch so that a backend can interleave clients."""


def advance(steps: Steps) -> Update | None:
    """Trains on one batch. Gives the update once there is no batch left."""
    try:
        next(steps)
    except StopIteration as end:
        update: Update = end.value
        return update
    return None
