"""What clients measure beside their training, and what the server works out from the sums.

The sums travel with a round's change, so masking hides them too. What is worked out goes into
`State.pooled`. A measurement that a void round loses is asked for again.
"""

from collections.abc import Generator
from dataclasses import replace

from muskox.models.classifier import Classifier
from muskox.privacy import dp_sgd
from muskox.state import State, Task, Tensors, add_prefix, join_groups, strip_prefix
from muskox.training.job import Job
from muskox.training.measurements import eps_check
from muskox.training.measurements.adviser import AdviserAccuracy, AdviserHead, NoisyAdviserHead
from muskox.training.measurements.class_counts import ClassCounts
from muskox.training.measurements.class_floor import ClassFloor
from muskox.training.measurements.eps_check import EpsCheck
from muskox.training.measurements.measurement import Measurement
from muskox.training.measurements.setback import Setback
from muskox.training.measurements.unknown import ClassSpread, DistanceThreshold

_EVERY: dict[str, type[Measurement]] = {
    "counts": ClassCounts,
    "adviser": AdviserHead,
    "noisy-adviser": NoisyAdviserHead,
    "floor": ClassFloor,
    "adviser-accuracy": AdviserAccuracy,
    "eps": EpsCheck,
    "spread": ClassSpread,
    "distances": DistanceThreshold,
    "setback": Setback,
}
_EVERY_FIRST_BY = 8  # rounds, within which each is first due, unless it waits for the last


def _due(job: Job, state: State) -> dict[str, Measurement]:
    noisy = job.settings.privacy.adds_noise
    allowed = {k: kind(job, state) for k, kind in _EVERY.items() if kind.budget_share or not noisy}
    return {name: each for name, each in allowed.items() if each.is_due()}


def list_noises(job: Job, state: State) -> tuple[list[float], list[float]]:
    """Of those that the round after `state` takes, and of those that wait for the end."""
    left = job.settings.rounds - 1 - state.round
    last = _due(job, replace(state, round=job.settings.rounds - 1)).values()
    later = [each.noise for each in last for _ in range(min(each.last_rounds, left))]
    return [each.noise for each in _due(job, state).values()], later


def list_zeros(job: Job, state: State) -> Tensors:
    """In the shapes of what a client sends in the round after `state`."""
    return join_groups({name: each.zeros() for name, each in _due(job, state).items()})


def measure(
    job: Job, state: State, task: Task, model: Classifier
) -> Generator[None, None, Tensors]:
    """One client's sums. It pauses after each batch. `model` has the round's first weights."""
    found: Tensors = {}
    for name, each in _due(job, state).items():
        sums = {key: value.to(job.device) for key, value in each.zeros().items()}
        yield from each.add_up(sums, task, model)
        if noise := each.noise:
            noisy = {k: v.cpu() + noise * dp_sgd.secret_normal(v) for k, v in sums.items()}
            sums = {key: value.to(sums[key]) for key, value in noisy.items()}
        found |= add_prefix(name, sums)
    return found


def conclude(job: Job, state: State, sums: Tensors) -> Tensors:
    """The next `State.pooled`. Without `sums`, eps rises unchecked, and the rest stays due."""
    pooled = dict(state.pooled)
    for name, each in _due(job, state).items():
        if own := strip_prefix(name, sums) or (each.zeros() if name == "eps" else {}):
            found = each.conclude({k: v.cpu().double() for k, v in own.items()})
            pooled |= {key: value.float().to(job.state_device) for key, value in found.items()}
    return pooled


def list_conclusions(job: Job) -> Tensors:
    """In the shapes of all that they can put into `State.pooled`."""
    state = eps_check.start(job, State(0, {}, {}))
    for round_ in [*range(min(last := job.settings.rounds - 1, _EVERY_FIRST_BY)), last]:
        state = replace(state, round=round_)
        state = replace(state, pooled=conclude(job, state, list_zeros(job, state)))
    return state.pooled
