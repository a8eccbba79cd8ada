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
R = TypeVar("R", messages.TrainReply, messages.EvaluateReply, messages.FinishReply)

# Far above any weight or loss of a model that works, and far below where float32 overflows.
_LARGEST = 1e9
_SPARE = 2**12 + stat_names.MOST_STATS * (stat_names.LONGEST_NAME + 100)  # bytes, for statistics
_SPARE_EACH = 160  # for a tensor's shape and type
_OTHER_TENSORS = "it holds other tensors than the model's"
_UNDUE = "it is not the reply that is due"
_FAILURES = {
    "settings": "the site refused the settings or the request",
    "error": "the site failed",
    "stale": "the site has no part in this attempt",
    "signed": "the site has signed for another such sum",
    "budget": "the site's privacy budget is spent",
    "lacking": "the site lacks the weights",
}


class BadReplyError(Exception):
    """Its text completes the sentence "The reply was dropped, because ..."."""

    def __init__(self, reason: str, code: str = "") -> None:
        super().__init__(reason)
        self.code = code  # as in a `Failure`


def read_header(packet: Packet, kind: type[H]) -> H:
    try:
        return kind.model_validate_json(packet.header)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    try:
        failure = messages.Failure.model_validate_json(packet.header).failed
    except ValidationError:
        field = next((name for name in kind.model_fields if (name,) == error["loc"][:1]), None)
        reason = f"its '{field}' is missing or absurd" if field else _UNDUE
        raise BadReplyError(reason) from None
    raise BadReplyError(f"{_FAILURES[failure]}; its own output says why", failure)


def read_tensors(packet: Packet) -> dict[str, Tensors]:
    try:
        return messages.unpack(packet.tensors)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError):
        raise BadReplyError("its tensors cannot be read") from None


def read_of_round(packet: Packet, kind: type[R], due: int) -> R:
    if (reply := read_header(packet, kind)).round != due:
        raise BadReplyError(f"it is for round {str(reply.round)[:20]}")
    return reply


def require_sound_tallies(score: Evaluation | None, classes: int) -> None:
    if score is None or score.tallies is None:
        return
    parts = (score.tallies.clean, score.images), (score.tallies.attacked, score.samples)
    for tally, images in ((tally, images) for tally, images in parts if tally):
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
        return size(*groups) + sum(len(k) + _SPARE_EACH for each in groups for k in each) + _SPARE

    def read_header(self, packet: Packet, task: Task, examples: int) -> messages.TrainReply:
        if (reply := read_of_round(packet, messages.TrainReply, task.round)).examples != examples:
            stated = str(reply.examples)[:20]
            raise BadReplyError(f"it counts {stated} examples, and the site joined with {examples}")
        return reply

    def read(self, packet: Packet, state: State, task: Task, examples: int) -> Update:
        """One that is not masked."""
        groups, like = read_tensors(packet), self.expect(state, examples)
        found = {part: groups.pop(part, {}) for part in messages.PARTS}
        stats = found["stats"]
        if groups or not stat_names.is_allowed(stats) or "loss" in stats.keys() ^ like.stats.keys():
            raise BadReplyError(_OTHER_TENSORS)
        like = replace(like, client=task.client, stats=dict.fromkeys(stats, torch.zeros(())))
        for part, expected in messages.select_tensors(like).items():
            _check_tensors(found[part], expected, state.weights if part == "weights" else {})
        return replace(like, **found)  # type: ignore[arg-type]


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
            raise BadReplyError(f"{name} holds {fault}", "diverged")
        if name.endswith("running_var") and (value < 0).any():
            raise BadReplyError(f"{name} holds a negative variance")
