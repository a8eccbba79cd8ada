"""Whether a request is one that the agreed run would make."""

import math
from collections import defaultdict
from dataclasses import replace

import torch
from safetensors import SafetensorError

from muskox.config.resolved import Resolved
from muskox.config.settings import MAX_CLIENTS
from muskox.documents import digest
from muskox.federation.protocol import downloads, messages
from muskox.federation.protocol.run_config import RefusedSettingsError
from muskox.methods import schedules
from muskox.state import BOUND, EPS_SHARE, State, Task, Tensors, layout
from muskox.training import loop, measurements
from muskox.training.codecs import compress, steps
from muskox.training.job import Job

_DAMAGED = "Refused a request whose tensors are damaged."


class RequestReader:
    def __init__(self, job: Job, first: State) -> None:
        self._job, self._weights = job, layout(first.weights)
        self._receiver = downloads.Receiver(steps.make_zeros(job))
        self._pooled = measurements.list_conclusions(job) | compress.make_pooled(job)
        self._pooled |= {BOUND: torch.ones(2)} if job.is_clipped else {}

    def read(self, request: messages.ModelRequest, tensors: bytes) -> tuple[State, str]:
        """What came with it, and a hash of that, which is the same however the weights came."""
        if fault := _find_fault(request, self._job.settings):
            raise RefusedSettingsError(f"Refused a request {fault}.")
        sent, held = defaultdict(Tensors, unpack(tensors)), self._receiver
        try:
            weights, pooled = held.complete(sent)
        except ValueError:
            raise RefusedSettingsError(_DAMAGED) from None
        if layout(weights) != self._weights:
            raise RefusedSettingsError("Refused weights that are not the agreed model's.")
        # A run that was cut short may have figures that one of this length would not.
        pooled = {k: v for k, v in pooled.items() if k in self._pooled}
        if not (
            layout(pooled).items() <= layout(self._pooled).items()
            and all(value.isfinite().all() for value in pooled.values())
            and 0 < pooled.get(EPS_SHARE, 1) <= 1
            and (pooled.get(BOUND, torch.ones(())) > 0).all()
        ):
            raise RefusedSettingsError("Refused figures that the agreed run's sums cannot give.")
        rest = {k: v for k, v in weights.items() if k not in held.stepped}, sent["shared"], pooled
        done = request.task.round - 1 if isinstance(request, messages.Train) else request.round
        state = State(done, weights, sent["shared"], pooled=pooled)
        return state, digest([held.hash, *map(downloads.hash_tensors, rest)])


def unpack(tensors: bytes) -> dict[str, Tensors]:
    try:
        return messages.unpack(tensors)
    except SafetensorError:
        raise RefusedSettingsError(_DAMAGED) from None


def _find_fault(request: messages.ModelRequest, settings: Resolved) -> str | None:
    match request:
        case messages.Train() if bool(request.cohort and request.scales) != settings.privacy.masks:
            return "to train that does not mask as agreed"
        case messages.Train() if not _is_scheduled(request.task, settings):
            return "to train outside the agreed schedule"
        case messages.Evaluate() if not loop.is_evaluated(settings, request.round):
            return "to score outside the agreed schedule"
        case messages.Finish() if request.round < settings.rounds:
            return "to finish before the last round"
    return None


def _is_scheduled(task: Task, settings: Resolved) -> bool:
    """Where only some are attacked or corrupted, that depends on who else is there."""
    if not (1 <= task.round <= settings.rounds and 0 <= task.client < MAX_CLIENTS):
        return False
    n_a, corrupted = settings.schedule.n_a, task.corrupted and settings.corruption.kind != "none"
    is_attacked = n_a == "all" or bool(n_a and task.adversarial_ratio)
    due = schedules.task(
        settings, task.round, task.client, is_attacked=is_attacked, corrupted=corrupted
    )
    return math.isclose(task.lr, due.lr) and replace(task, lr=due.lr) == due
