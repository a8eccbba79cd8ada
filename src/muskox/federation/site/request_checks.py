"""Whether a request is one that the agreed run would make."""

import math
from dataclasses import replace

import torch
from safetensors import SafetensorError

from muskox.config.resolved import Resolved
from muskox.config.settings import MAX_CLIENTS
from muskox.federation.protocol import messages
from muskox.federation.protocol.run_config import RefusedSettingsError
from muskox.methods import schedules
from muskox.state import BOUND, EPS_SHARE, State, Task, Tensors, layout
from muskox.training import loop, measurements
from muskox.training.job import Job


def check(
    request: messages.ModelRequest, tensors: bytes, job: Job, like: State
) -> dict[str, Tensors]:
    """Gives the tensors that came with it. `like` has the shapes of the agreed run's."""
    if fault := _find_fault(request, job.settings):
        raise RefusedSettingsError(f"Refused a request {fault}.")
    sent = {group: Tensors() for group in ("weights", "shared", "pooled")} | unpack(tensors)
    if layout(sent["weights"]) != layout(like.weights):
        raise RefusedSettingsError("Refused weights that are not the agreed model's.")
    # A run that was cut short may have figures that one of this length would not.
    sent["pooled"] = pooled = {k: v for k, v in sent["pooled"].items() if k in like.pooled}
    if not (
        layout(pooled).items() <= layout(like.pooled).items()
        and all(value.isfinite().all() for value in pooled.values())
        and 0 < pooled.get(EPS_SHARE, 1) <= 1
        and (pooled.get(BOUND, torch.ones(())) > 0).all()
    ):
        raise RefusedSettingsError("Refused figures that the agreed run's sums cannot give.")
    return sent


def list_pooled(job: Job) -> Tensors:
    """In the shapes of all that a round's sums can put into `State.pooled`."""
    return measurements.list_conclusions(job) | ({BOUND: torch.ones(2)} if job.is_clipped else {})


def unpack(tensors: bytes) -> dict[str, Tensors]:
    try:
        return messages.unpack(tensors)
    except SafetensorError:
        raise RefusedSettingsError("Refused a request whose tensors are damaged.") from None


def _find_fault(request: messages.ModelRequest, settings: Resolved) -> str | None:
    match request:
        case messages.Train() if bool(request.masking) != settings.privacy.masks:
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
    is_attacked = settings.schedule.n_a == "all" or bool(
        settings.schedule.n_a and task.adversarial_ratio
    )
    corrupted = task.corrupted and settings.corruption.kind != "none"
    due = schedules.task(
        settings, task.round, task.client, is_attacked=is_attacked, corrupted=corrupted
    )
    return math.isclose(task.lr, due.lr) and replace(task, lr=due.lr) == due
