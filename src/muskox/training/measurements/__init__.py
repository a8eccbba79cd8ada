"""What clients measure beside their training, and what the server works out from the sums.

The sums travel with a round's change, so masking hides them too. What is worked out goes into
`State.pooled`. A measurement that a void round loses is asked for again.
"""

from collections.abc import Generator, Iterator
from dataclasses import replace

from muskox.models.classifier import Classifier
from muskox.privacy import dp_sgd
from muskox.state import State, Task, Tensors, add_prefix, strip_prefix
from muskox.training.job import Job
from muskox.training.measurements import eps_check
from muskox.training.measurements.adviser import AdviserAccuracy, AdviserHead, NoisyAdviserHead
from muskox.training.measurements.class_counts import ClassCounts
from muskox.training.measurements.class_floor import ClassFloor
from muskox.training.measurements.eps_check import EpsCheck
from muskox.training.measurements.measurement import Measurement, find_noise
from muskox.training.measurements.setback import Setback
from muskox.training.measurements.unknown import ClassSpread, DistanceThreshold

_EVERY: dict[str, Measurement] = {
    "counts": ClassCounts(),
    "adviser": AdviserHead(),
    "noisy-adviser": NoisyAdviserHead(),
    "floor": ClassFloor(),
    "adviser-accuracy": AdviserAccuracy(),
    "eps": EpsCheck(),
    "spread": ClassSpread(),
    "distances": DistanceThreshold(),
    "setback": Setback(),
}
_EVERY_FIRST_BY = 8  # rounds, within which each is first due, unless it waits for the last


def _due(job: Job, state: State) -> Iterator[tuple[str, Measurement]]:
    for name, each in _EVERY.items():
        is_allowed = hasattr(each, "budget_share") or not job.settings.privacy.adds_noise
        if is_allowed and each.is_due(job, state):
            yield name, each


def list_noises(job: Job, state: State) -> tuple[list[float], list[float]]:
    """Of those that the round after `state` takes, and of those that only the last one will."""
    now, last = (dict(_due(job, s)) for s in (state, replace(state, round=job.settings.rounds - 1)))
    later = [each for name, each in last.items() if name not in now]
    return [find_noise(job, m) for m in now.values()], [find_noise(job, m) for m in later]


def list_zeros(job: Job, state: State) -> Tensors:
    """In the shapes of what a client sends in the round after `state`."""
    return {
        key: value
        for name, each in _due(job, state)
        for key, value in add_prefix(name, each.zeros(job)).items()
    }


def measure(
    job: Job, state: State, task: Task, model: Classifier
) -> Generator[None, None, Tensors]:
    """One client's sums. It pauses after each batch. `model` has the round's first weights."""
    found: Tensors = {}
    for name, each in _due(job, state):
        sums = {key: value.to(job.device) for key, value in each.zeros(job).items()}
        yield from each.add_up(sums, job, state, task, model)
        if noise := find_noise(job, each):
            noisy = {k: v.cpu() + noise * dp_sgd.secret_normal(v) for k, v in sums.items()}
            sums = {key: value.to(sums[key]) for key, value in noisy.items()}
        found |= add_prefix(name, sums)
    return found


def conclude(job: Job, state: State, sums: Tensors) -> Tensors:
    """The next `State.pooled`. Without `sums`, eps rises unchecked, and the rest stays due."""
    pooled = dict(state.pooled)
    for name, each in _due(job, state):
        if own := strip_prefix(name, sums) or (each.zeros(job) if name == "eps" else {}):
            found = each.conclude({k: v.cpu().double() for k, v in own.items()}, job, state)
            pooled |= {key: value.float().to(job.state_device) for key, value in found.items()}
    return pooled


def list_conclusions(job: Job) -> Tensors:
    """In the shapes of all that they can put into `State.pooled`."""
    state = eps_check.start(job, State(0, {}, {}))
    for round_ in [*range(min(last := job.settings.rounds - 1, _EVERY_FIRST_BY)), last]:
        state = replace(state, round=round_)
        state = replace(state, pooled=conclude(job, state, list_zeros(job, state)))
    return state.pooled
