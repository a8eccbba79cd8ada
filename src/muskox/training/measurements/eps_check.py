"""`attack.lower`: finding the largest eps that leaves a useful model, on validation images.

Most data bears the usual eps, so that is tried first. A collapsed model does not recover, so after
a failure training starts again at an eighth of eps, and doubles that whenever the model is useful.
After another, it goes back to the weights that were last useful, at their eps.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from muskox.attacks.gradient.losses import margin
from muskox.attacks.scoring.threat import Threat, pgd
from muskox.models.classifier import Classifier
from muskox.state import ADVISER_SCORE, EPS_SHARE, State, Task, Tensors, add_prefix, strip_prefix
from muskox.store.records import Lowered
from muskox.training.job import Job
from muskox.training.measurements.measurement import Measurement, count_by_class

FEWEST_ROUNDS = 30
_EVERY = 4  # rounds
# Of the rounds. Before the first, a failure may be slow learning. The rest are needed at one eps.
_FIRST_CHECK, _LAST_RISE, _LAST_CHECK = 0.22, 0.55, 0.75
_STEPS = 4  # one step would miss a model that has learnt to fool one-step attacks alone
_LEAST_SHARE = 1 / 8
_PASSES, _FAILURES = 2, 3  # in a row, that settle on an eps or give it up
_STREAK, _CEILING = "eps-streak", "eps-ceiling"  # in `State.pooled`. Failures count below zero
_FALLBACK = "fallback"  # among the server's tensors
_FEWEST_IMAGES, _FEWEST_OF_CLASS = 20, 8
_LEAST_GAIN = 0.25  # of the adviser's lead over chance
_STANDARD_ERRORS = 3
_GIVEN_UP = 0.1  # of the adviser's sensitivity


class EpsCheck(Measurement):
    by_class = ("images", "right", "robust")

    def is_due(self) -> bool:
        job, state = self.job, self.state
        first = max(job.settings.attack.ramp, _FIRST_CHECK * job.settings.rounds)
        is_time = state.round >= first and not state.round % _EVERY
        return bool(job.settings.attack.lower and is_time and not _is_settled(job, state))

    def add_up(self, sums: Tensors, task: Task, model: Classifier) -> Iterator[None]:
        threat = Threat(self.job.settings.attack.eps * min(task.eps_scale, self.state.eps_share))
        for x, y in self.validation_batches(task):
            with torch.no_grad(), self.job.autocast():
                is_right = model(x).argmax(1) == y
                attacked = pgd(
                    model, x, y, threat, steps=_STEPS, stride=0.4, loss=margin, random_start=False
                )
                is_robust = is_right & (model(attacked).argmax(1) == y)
            count_by_class(sums, y, right=is_right, robust=is_robust)
            yield

    def conclude(self, sums: Tensors) -> Tensors:
        share, ceiling = self.state.eps_share, float(self.state.pooled.get(_CEILING, 1))
        streak, rounds = int(self.state.pooled.get(_STREAK, 0)), self.job.settings.rounds
        if not is_useless(sums, strip_prefix(ADVISER_SCORE, self.state.pooled)):
            streak = max(0, streak) + 1
            if share < ceiling and self.state.round <= _LAST_RISE * rounds:
                share, streak = 2 * share, 0
        else:
            streak = min(0, streak) - 1
            is_over = streak <= -_FAILURES or self.state.round + _EVERY > _LAST_CHECK * rounds
            if is_over and share > _LEAST_SHARE:
                share, ceiling, streak = share / 2 if share < 1 else _LEAST_SHARE, share / 2, 0
        found = {EPS_SHARE: share, _CEILING: ceiling, _STREAK: streak}
        return {name: torch.tensor(value) for name, value in found.items()}


def start(job: Job, state: State) -> State:
    """With all of its figures, since a site takes only those that the first rounds can give."""
    first = {EPS_SHARE: 1.0, _CEILING: 1.0, _STREAK: 0.0} if job.settings.attack.lower else {}
    return replace(state, pooled={name: torch.tensor(value) for name, value in first.items()})


def summarise(state: State) -> Lowered | None:
    return Lowered(share=state.eps_share) if state.eps_share < 1 else None


def restore(state: State, lowered: Lowered | None) -> State:
    """For a finished model whose checkpoint is gone."""
    if lowered is None or EPS_SHARE in state.pooled:
        return state
    found = {EPS_SHARE: lowered.share, _CEILING: lowered.share}
    return replace(state, pooled={name: torch.tensor(value) for name, value in found.items()})


def keep_or_go_back(job: Job, before: State, after: State) -> State:
    fallback = strip_prefix(_FALLBACK, before.server)
    if after.eps_share > before.eps_share or (job.settings.attack.lower and not before.round):
        fallback = before.weights
    elif after.eps_share < before.eps_share:
        after = replace(after, weights=after.weights | fallback, server={})
    if _is_settled(job, after):
        return after
    return replace(after, server=after.server | add_prefix(_FALLBACK, fallback))


def _is_settled(job: Job, state: State) -> bool:
    has_passed = int(state.pooled.get(_STREAK, 0)) >= _PASSES
    return has_passed or state.round > _LAST_CHECK * job.settings.rounds


def is_useless(counts: Tensors, adviser: Tensors) -> bool:
    """Whether it is near chance, does worse under attack than a guess, or has given up a class.

    Each is held against the adviser. What that cannot tell apart either, eps has not erased.
    """
    images, held = counts["images"], counts["images"] > 0
    if images.sum() < _FEWEST_IMAGES or held.sum() < 2:
        return False
    right, robust = (counts[name][held] / images[held] for name in ("right", "robust"))
    adviser = adviser or {"images": images, "right": images}
    chance, lead = measure_lead(adviser)
    best = (adviser["right"] / adviser["images"].clamp(min=1)).cpu()[held]
    is_given_up = (images[held] >= _FEWEST_OF_CLASS) & (best > 0.5) & (right < _GIVEN_UP * best)
    is_poor = right.mean() - chance < _LEAST_GAIN * lead or robust.mean() <= chance
    return bool(lead and (is_poor or is_given_up.any()))


def measure_lead(counts: Tensors) -> tuple[float, float]:
    """Chance, and how far balanced accuracy is above it: 0, unless that is beyond the noise."""
    images, held = counts["images"], counts["images"] > 0
    if not held.any():
        return 0, 0
    chance = 1 / int(held.sum())
    lead = float((counts["right"][held] / images[held]).mean()) - chance
    noise = chance * math.sqrt(chance * (1 - chance) * float((1 / images[held]).sum()))
    return chance, lead * (lead > _STANDARD_ERRORS * noise)
