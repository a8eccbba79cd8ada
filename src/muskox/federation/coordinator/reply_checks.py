"""Reading a site's reply. Nothing in it is believed until it has passed these checks."""

import math
from dataclasses import replace
from typing import TypeVar

import safetensors
import torch
from pydantic import BaseModel, ValidationError

from muskox.config import settings
from muskox.data.images import Images
from muskox.federation.protocol import messages
from muskox.federation.transport.interface import Packet
from muskox.state import State, Task, Tensors, layout
from muskox.store.evaluations import Evaluation
from muskox.store.records import Holdings
from muskox.training import measurements
from muskox.training.backends import eager
from muskox.training.client import stat_names
from muskox.training.codecs.chain import Chain
from muskox.training.codecs.change import Change
from muskox.training.job import Job

H = TypeVar("H", bound=BaseModel)

# Far above any weight or loss of a model that works, and far below where float32 overflows.
_LARGEST = 1e9
_SPARE = 2**12 + stat_names.MOST_STATS * (stat_names.LONGEST_NAME + 100)  # bytes, for statistics
_SPARE_BY_CLASS = 64  # for the counts that later rounds measure
_OTHER_TENSORS = "it holds other tensors than the model's"
_FAILURES = {
    "settings": "the site refused the settings or the request",
    "error": "the site failed",
    "stale": "the site has no part in this attempt at the round",
    "diverged": "the site found its own update absurdly large",
    "budget": "the site's privacy budget is spent",
}


class BadReplyError(Exception):
    """Its text completes the sentence "The reply was dropped, because ..."."""


class DivergedError(BadReplyError):
    pass


class BudgetSpentError(BadReplyError):
    pass


def read_header(packet: Packet, kind: type[H]) -> H:
    try:
        return kind.model_validate_json(packet.header)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    try:
        failure = messages.Failure.model_validate_json(packet.header).failed
    except ValidationError:
        field = next((name for name in kind.model_fields if (name,) == error["loc"][:1]), None)
        raise BadReplyError(
            f"its '{field}' is missing or absurd" if field else "it is not the reply that is due"
        ) from None
    fault = {"diverged": DivergedError, "budget": BudgetSpentError}.get(failure, BadReplyError)
    raise fault(f"{_FAILURES[failure]}; its own output says why")


def require_round(stated: int, due: int) -> None:
    if stated != due:
        raise BadReplyError(f"it is for round {str(stated)[:20]}")


def require_sound_tallies(score: Evaluation | None, classes: int) -> None:
    if score is None or score.tallies is None:
        return
    for tally, images in (
        (score.tallies.clean, score.images),
        (score.tallies.attacked, score.samples),
    ):
        if tally is None:
            continue
        places = [*(max(row[:2]) for row in tally.answers), *(row[0] for row in tally.scores)]
        if sum(row[2] for row in tally.answers) != images or max(places) >= classes:
            raise BadReplyError("its counts by class do not fit its images or the classes")


def read_holdings(packet: Packet) -> Holdings:
    return Holdings(**dict(read_header(packet, messages.DescribeReply)))


class ChangeReader:
    def __init__(self, job: Job) -> None:
        """One step on blank images shows what an update looks like under these settings."""
        training = settings.replace(job.settings.training, steps=1)
        short = settings.replace(job.settings, training=training, precision="float32")
        pixels = torch.zeros(2, *job.model.input_shape, dtype=torch.uint8)
        blank = Images(pixels, torch.arange(2), torch.arange(2))
        train = eager.backend(replace(job, settings=short, shards=[blank]))
        task, first = Task(1, 0, adversarial_ratio=0.0, lr=training.lr, seed=0), job.first_state()
        self._job, self._like = job, next(train(first, [task])).update
        largest = messages.pack_change(Chain(job, first).weigh(self._like))  # it measures most
        self.size_limit = len(largest) + _SPARE + _SPARE_BY_CLASS * job.model.classes

    def expect(self, state: State, examples: int) -> Change:
        """It has the shapes of a site's change, and its share unless that depends on training."""
        job = self._job
        steps, measured = (
            job.steps_on(examples, state.round + 1),
            measurements.list_zeros(job, state),
        )
        like = replace(self._like, examples=examples, steps=steps, measured=measured)
        return Chain(job, state).weigh(like)

    def read(
        self, packet: Packet, chain: Chain, task: Task, examples: int, masked: Tensors | None = None
    ) -> tuple[Change, float | None]:
        """With the epsilon that the site has spent. `masked` is the layout of a masked change."""
        reply = read_header(packet, messages.TrainReply)
        require_round(reply.round, task.round)
        if reply.examples != examples:
            raise BadReplyError(
                f"it counts {str(reply.examples)[:20]} examples, and the site joined with "
                f"{examples}"
            )
        try:
            groups = messages.unpack(packet.tensors)
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError):
            raise BadReplyError("its tensors cannot be read") from None
        change = Change(
            start=chain.start,
            end=groups.pop("weights", {}),
            share=reply.share,
            examples=examples,
            stats=groups.pop("stats", {}),
            sums=groups.pop("sums", {}),
            client=task.client,
            steps=self._job.steps_on(examples, task.round),
        )
        if groups:
            raise BadReplyError(_OTHER_TENSORS)
        if masked is None:
            self._check_readable(change, chain, measurements.list_zeros(self._job, chain.state))
        elif change.end or change.stats or change.share or layout(change.sums) != layout(masked):
            raise BadReplyError("it is not a masked update of this model")
        return change, reply.epsilon

    def _check_readable(self, change: Change, chain: Chain, measured: Tensors) -> None:
        update, like = change.as_update(), self._like
        has_loss = "loss" in update.stats
        if not stat_names.is_allowed(update.stats) or has_loss != ("loss" in like.stats):
            raise BadReplyError(_OTHER_TENSORS)
        _check_tensors(update.weights, like.weights, change.start)
        _check_tensors(update.stats, dict.fromkeys(update.stats, torch.zeros(())), {})
        _check_tensors(update.sums, like.sums, {})
        _check_tensors(update.measured, measured, {})
        # A site must not choose its own weight in the mean. Machines may differ in the last bits.
        due = chain.weigh(update)
        if not (
            math.isclose(change.share, due.share, rel_tol=1e-4)
            and layout(change.sums) == layout(due.sums)
            and all(
                value.allclose(due.sums[name], 1e-4, 1e-6) for name, value in change.sums.items()
            )
        ):
            raise BadReplyError("it is not weighted as the server's rule asks")


def _check_tensors(found: Tensors, like: Tensors, start: Tensors) -> None:
    if found.keys() != like.keys():
        raise BadReplyError(_OTHER_TENSORS)
    for name, expected in like.items():
        value = found[name]
        if value.shape != expected.shape:
            shape = str(list(value.shape))[:40]
            raise BadReplyError(f"{name} has shape {shape}, not {list(expected.shape)}")
        if value.dtype != expected.dtype:
            raise BadReplyError(f"{name} is {value.dtype}, not {expected.dtype}")
        if name in start and value.equal(start[name]):  # such as a constant mask of infinities
            continue
        if not (value.float().abs() <= _LARGEST).all():
            fault = "absurdly large values" if value.isfinite().all() else "NaN or infinity"
            raise DivergedError(f"{name} holds {fault}")
        if name.endswith("running_var") and (value < 0).any():
            raise BadReplyError(f"{name} holds a negative variance")
