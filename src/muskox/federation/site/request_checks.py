"""Whether a request is one that the agreed run would make."""

import math

from safetensors import SafetensorError

from muskox.config.resolved import Resolved
from muskox.config.settings import MAX_CLIENTS
from muskox.federation.protocol import messages
from muskox.federation.protocol.run_config import RefusedSettingsError
from muskox.methods import schedules
from muskox.state import Task, Tensors, layout
from muskox.training import loop

_MASKING_REQUESTS = messages.Advertise | messages.Distribute | messages.Confirm | messages.Unmask


def check(
    request: messages.AnyRequest, tensors: bytes, settings: Resolved, weights: Tensors
) -> dict[str, Tensors]:
    """Gives the tensors that came with it. `weights` have the agreed model's shapes."""
    if fault := _find_fault(request, settings):
        raise RefusedSettingsError(f"Refused a request {fault}.")
    if not isinstance(request, messages.ModelRequest):
        return {}
    if layout((sent := unpack(tensors)).get("weights", {})) != layout(weights):
        raise RefusedSettingsError("Refused weights that are not the agreed model's.")
    return sent


def unpack(tensors: bytes) -> dict[str, Tensors]:
    try:
        return messages.unpack(tensors)
    except SafetensorError:
        raise RefusedSettingsError("Refused a request whose tensors are damaged.") from None


def _find_fault(request: messages.AnyRequest, settings: Resolved) -> str | None:
    is_masked = settings.privacy.secure_aggregation
    match request:
        case messages.Train() | messages.TrainMasked():
            if isinstance(request, messages.TrainMasked) != is_masked:
                return "to train that does not mask as agreed"
            if not _is_scheduled(request.task, settings):
                return "to train outside the agreed schedule"
        case messages.Evaluate() if not loop.is_evaluated(settings, request.round):
            return "to score outside the agreed schedule"
        case messages.Finish() if request.round < settings.rounds:
            return "to finish before the last round"
    if isinstance(request, _MASKING_REQUESTS) and not is_masked:
        return "for a masked run, which this is not"
    return None


def _is_scheduled(task: Task, settings: Resolved) -> bool:
    """Who is attacked or corrupted depends on who else is there, which a site cannot know."""
    if not (1 <= task.round <= settings.rounds and 0 <= task.client < MAX_CLIENTS):
        return False
    due = schedules.task(settings, task.round, task.client, is_attacked=True, corrupted=False)
    return (
        (task.seed, task.eps_scale) == (due.seed, due.eps_scale)
        and math.isclose(task.lr, due.lr)
        and task.adversarial_ratio in (0, due.adversarial_ratio)
        and not (task.corrupted and settings.corruption.kind == "none")
    )
