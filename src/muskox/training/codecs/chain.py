"""The one chain of codecs. A client runs it forward, and the server in reverse on the sum.

    client   update -> change -> fixed point -> masked
    server   mean change <- fixed point <- masked sum

Without secure aggregation the chain is empty, and a change arrives exactly as it was made.
"""

from collections.abc import Sequence
from typing import Protocol

import torch

from muskox.methods.function_adapters import check_tensors
from muskox.state import State, Update, join_groups
from muskox.training.codecs.change import MEASURED, OBJECTIVE, RULE, Change
from muskox.training.job import Job


class Codec(Protocol):
    """Decoding the sum of encoded changes must give their mean."""

    def encode(self, change: Change) -> Change: ...

    def decode(self, total: Change) -> Change: ...


class Chain:
    def __init__(self, job: Job, state: State, masking: Sequence[Codec] = ()) -> None:
        """For the round after `state`. Masks hide the rest, so `masking` stays last."""
        self._job, self.state = job, state
        self.start = job.select_sent(state.weights)
        self._codecs = [*masking]

    def encode(self, update: Update) -> Change:
        change = self.weigh(update)
        for codec in self._codecs:
            change = codec.encode(change)
        return change

    def decode(self, total: Change) -> Change:
        for codec in reversed(self._codecs):
            total = codec.decode(total)
        return total

    def weigh(self, update: Update) -> Change:
        """The update as a change, with the share and the sums that the server's rule gives it."""
        rule = self._job.methods.rule
        with self._job.fork_rng("encode", self.state.round, update.client):
            share, sums = rule.encode(update, self._job.visible_settings)
        sums = check_tensors(sums, f"What {rule.label}'s `encode` adds up")
        return Change(
            start=self.start,
            end=update.weights,
            # A product of two float32 is exact in float64, so vector width cannot change the sum.
            share=torch.tensor(float(share), dtype=torch.float32).item(),
            examples=update.examples,
            stats=update.stats,
            sums=join_groups({OBJECTIVE: update.sums, RULE: sums, MEASURED: update.measured}),
            client=update.client,
            steps=update.steps,
        )
