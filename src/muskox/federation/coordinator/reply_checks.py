"""Reading a site's reply. Nothing in it is believed until it has passed these checks."""

from dataclasses import replace
from typing import TypeVar

import safetensors
import torch
from pydantic import BaseModel, ValidationError

from muskox.config import settings
from muskox.data.images import Images
from muskox.federation.protocol import messages
from muskox.federation.transport.interface import Packet
from muskox.state import State, Task, Tensors, Update, size
from muskox.store.evaluations import Evaluation
from muskox.store.records import Holdings
from muskox.training import measurements
from muskox.training.backends import eager
from muskox.training.client import stat_names
from muskox.training.job import Job

H = TypeVar("H", bound=BaseModel)

# Far above any weight or loss of a model that works, and far below where float32 overflows.
_LARGEST = 1e9
_SPARE = 2**12 + stat_names.MOST_STATS * (stat_names.LONGEST_NAME + 100)  # bytes, for statistics
_SPARE_EACH = 160  # for a tensor's shape and type
_OTHER_TENSORS = "it holds other tensors than the model's"
_FAILURES = {
    "settings": "the site refused the settings or the request",
    "error": "the site failed",
    "stale": "the site has no part in this attempt",
    "signed": "the site has signed for another such sum",
    "diverged": "the site found its own update absurdly large",
    "budget": "the site's privacy budget is spent",
}


class BadReplyError(Exception):
    """Its text completes the sentence "The reply was dropped, because ..."."""


class DivergedError(BadReplyError):
    pass


class BudgetSpentError(BadReplyError):
    pass


class SignedError(BadReplyError):
    pass


_FAULTS = {"diverged": DivergedError, "budget": BudgetSpentError, "signed": SignedError}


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
    raise _FAULTS.get(failure, BadReplyError)(f"{_FAILURES[failure]}; its own output says why")


def read_tensors(packet: Packet) -> dict[str, Tensors]:
    try:
        return messages.unpack(packet.tensors)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError):
        raise BadReplyError("its tensors cannot be read") from None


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


class UpdateReader:
    def __init__(self, job: Job) -> None:
        """One step on blank images shows what an update looks like under these settings."""
        training = settings.replace(job.settings.training, steps=1)
        short = settings.replace(job.settings, training=training, precision="float32")
        pixels = torch.zeros(2, *job.model.input_shape, dtype=torch.uint8)
        blank = Images(pixels, torch.arange(2), torch.arange(2))
        train = eager.backend(replace(job, settings=short, shards=[blank]))
        task, first = Task(1, 0, adversarial_ratio=0.0, lr=training.lr, seed=0), job.first_state()
        self._job, self._like = job, next(train(first, [task])).update

    def expect(self, state: State, examples: int) -> Update:
        """It has the shapes of a site's update."""
        steps = self._job.steps_on(examples, state.round + 1)
        measured = measurements.list_zeros(self._job, state)
        return replace(self._like, examples=examples, steps=steps, measured=measured)

    def limit_size(self, state: State) -> int:
        like = self.expect(state, 1)
        groups = like.weights, like.sums, like.measured
        return (
            size(*groups)
            + sum(len(name) + _SPARE_EACH for each in groups for name in each)
            + _SPARE
        )

    def read_header(self, packet: Packet, task: Task, examples: int) -> messages.TrainReply:
        reply = read_header(packet, messages.TrainReply)
        require_round(reply.round, task.round)
        if reply.examples != examples:
            raise BadReplyError(
                f"it counts {str(reply.examples)[:20]} examples, and the site joined with "
                f"{examples}"
            )
        return reply

    def read(self, packet: Packet, state: State, task: Task, examples: int) -> Update:
        """One that is not masked."""
        groups, like = read_tensors(packet), self.expect(state, examples)
        weights, stats, sums, measured = (
            groups.pop(name, {}) for name in ("weights", "stats", "sums", "measured")
        )
        if (
            groups
            or not stat_names.is_allowed(stats)
            or ("loss" in stats) != ("loss" in like.stats)
        ):
            raise BadReplyError(_OTHER_TENSORS)
        _check_tensors(weights, like.weights, state.weights)
        _check_tensors(stats, dict.fromkeys(stats, torch.zeros(())), {})
        _check_tensors(sums, like.sums, {})
        _check_tensors(measured, like.measured, {})
        return replace(
            like, client=task.client, weights=weights, stats=stats, sums=sums, measured=measured
        )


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
