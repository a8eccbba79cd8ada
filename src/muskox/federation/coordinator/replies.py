"""Reading a site's reply. Nothing in it is believed until it has passed these checks."""

from dataclasses import replace
from typing import TypeVar

import safetensors
import torch
from pydantic import ValidationError

from muskox.core import ClientResult, State, Task, Tensors, Update
from muskox.data.images import Images
from muskox.federation.protocol import messages
from muskox.federation.transport.interface import Packet
from muskox.store.evaluations import Evaluation
from muskox.store.records import Holdings
from muskox.training.backends import eager
from muskox.training.client import statistics
from muskox.training.codecs import sums
from muskox.training.codecs.sums import Term
from muskox.training.job import Job

H = TypeVar("H", bound=messages.Header)

# Far above any weight or loss of a model that works, and far below where float32 overflows.
_LARGEST = 1e9
_FOR_STATS = 2**12 + statistics.MOST_STATS * (statistics.LONGEST_NAME + 100)  # bytes
_FAILURES = {
    "settings": "the site refused the settings or the order",
    "error": "the site failed",
    "stale": "the site has no part in this attempt at the round",
    "diverged": "the site found its own update absurdly large",
    "budget": "the site's privacy budget is spent",
}


class BadReplyError(Exception):
    """Its text completes the sentence "The reply was dropped, because ..."."""


class DivergedError(BadReplyError):
    pass


class SpentError(BadReplyError):
    pass


def header(packet: Packet, kind: type[H]) -> H:
    try:
        return kind.model_validate_json(packet.header)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    try:
        failure = messages.Failed.model_validate_json(packet.header).failed
    except ValidationError:
        field = next((name for name in kind.model_fields if (name,) == error["loc"][:1]), None)
        raise BadReplyError(
            f"its '{field}' is missing or absurd" if field else "it is not the reply that is due"
        ) from None
    fault = {"diverged": DivergedError, "budget": SpentError}.get(failure, BadReplyError)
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


def holdings(packet: Packet) -> Holdings:
    return Holdings(**dict(header(packet, messages.Declared)))


class UpdateReader:
    def __init__(self, job: Job) -> None:
        """One step on blank images shows what an update looks like under these settings."""
        self._training = job.settings.training
        pixels = torch.zeros(2, *job.model.input_shape, dtype=torch.uint8)
        blank = Images(pixels, torch.arange(2), torch.arange(2))
        short = {
            "training": self._training.model_copy(update={"steps": 1}),
            "precision": "float32",
        }
        train = eager.backend(
            replace(job, settings=job.settings.model_copy(update=short), shards=[blank])
        )
        task = Task(1, 0, adversarial_ratio=0.0, lr=self._training.lr, seed=0)
        self._job = job
        self._like = like = next(train(job.first_state(), [task])).update
        self.size_limit = len(messages.pack(weights=like.weights, sums=like.sums)) + _FOR_STATS

    def term(self, declared: Holdings, round_: int) -> Term:
        """It has the shapes of this site's term, and its scale unless that depends on training."""
        steps = self._job.steps_on(declared.train, round_)
        with self._job.seeded("encode"):
            return sums.encode(self._job, replace(self._like, examples=declared.train, steps=steps))

    def result(self, packet: Packet, task: Task, declared: Holdings, sent: State) -> ClientResult:
        stated, groups = trained(packet, task, declared)
        weights, stats, added = (groups.pop(name, {}) for name in ("weights", "stats", "sums"))
        if (
            groups
            or not statistics.is_allowed(stats)
            or ("loss" in stats) != ("loss" in self._like.stats)
        ):
            raise BadReplyError("it holds other tensors than the model's")
        update = Update(
            client=task.client,
            examples=declared.train,
            steps=self._job.steps_on(declared.train, task.round),
            weights=_checked(weights, self._like.weights, sent.weights),
            stats=_checked(stats, dict.fromkeys(stats, torch.zeros(())), {}),
            sums=_checked(added, self._like.sums, {}),
        )
        return ClientResult(update, spent=stated.epsilon)


def trained(
    packet: Packet, task: Task, declared: Holdings
) -> tuple[messages.Trained, dict[str, Tensors]]:
    stated = header(packet, messages.Trained)
    require_round(stated.round, task.round)
    if stated.examples != declared.train:
        raise BadReplyError(
            f"it counts {str(stated.examples)[:20]} examples, and the site joined with "
            f"{declared.train}"
        )
    try:
        return stated, messages.unpack(packet.tensors)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError):
        raise BadReplyError("its tensors cannot be read") from None


def _checked(found: Tensors, like: Tensors, sent: Tensors) -> Tensors:
    if found.keys() != like.keys():
        raise BadReplyError("it holds other tensors than the model's")
    for name, expected in like.items():
        value = found[name]
        if value.shape != expected.shape:
            shape = str(list(value.shape))[:40]
            raise BadReplyError(f"{name} has shape {shape}, not {list(expected.shape)}")
        if value.dtype != expected.dtype:
            raise BadReplyError(f"{name} is {value.dtype}, not {expected.dtype}")
        if name in sent and value.equal(sent[name]):  # such as a constant mask of infinities
            continue
        if not (value.float().abs() <= _LARGEST).all():
            fault = "absurdly large values" if value.isfinite().all() else "NaN or infinity"
            raise DivergedError(f"{name} holds {fault}")
        if name.endswith("running_var") and (value < 0).any():
            raise BadReplyError(f"{name} holds a negative variance")
    return {name: found[name] for name in like}
