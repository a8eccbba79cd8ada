"""The one chain of codecs. A client's change goes through it forward, and their sum in reverse.

    client   update -> weighed -> clipped -> compressed -> fixed point, which is then masked
    server   mean change <- checked against the bound <- expanded <- fixed point <- unmasked sum

A change that is not masked arrives exactly as it was made, and the server weighs and clips it.
"""

from dataclasses import replace

import torch

from muskox.methods.checks import check_tensors
from muskox.state import State, Update, join_groups
from muskox.training.codecs.change import MEASURED, OBJECTIVE, RULE, Change, Scales
from muskox.training.codecs.clip import Clip
from muskox.training.codecs.compress import Compress
from muskox.training.codecs.fixed_point import FixedPoint
from muskox.training.job import Job


class Chain:
    def __init__(self, job: Job, state: State, scales: Scales, *, is_masked: bool = False) -> None:
        """For the round after `state`. Decoding the sum of encoded changes gives their mean."""
        self._job, self._state, self._scales = job, state, scales
        self.start = job.select_sent(state.weights)
        self.clip = Clip(job, state, self.start) if job.is_clipped else None
        self._codecs: list[Clip | Compress | FixedPoint] = [self.clip] if self.clip else []
        if job.compresses_changes:
            self._codecs.append(Compress(job, state, scales, is_masked))
        if is_masked:
            self._codecs.append(FixedPoint(job, scales, self.clip.longest if self.clip else None))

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
        capped = replace(update, examples=min(update.examples, self._scales.most_examples))
        with self._job.fork_rng("encode", self._state.round, update.client):
            share, sums = rule.encode(capped, self._job.visible_settings)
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

    def plan(self, like: Update, sizes: list[int]) -> Scales:
        """For a sum of clients with so many images, whose updates are otherwise `like` this one."""
        steps = {size: self._job.steps_on(size, self._state.round + 1) for size in sizes}
        shares = sum(self.weigh(replace(like, examples=n, steps=steps[n])).share for n in sizes)
        return self._scales.changed(shares=shares or 1.0, clients=len(sizes), stats=[*like.stats])
