"""Who trains in a round, who is attacked or corrupted, and at what learning rate and eps."""

import math

import torch

from muskox import rng
from muskox.config.resolved import Resolved
from muskox.state import Task

_STEP_DECAY = 0.1


def plan(settings: Resolved, round_: int) -> list[Task]:
    """The tasks of a round, counted from 1, in client order."""
    schedule, corruption, seed = settings.schedule, settings.corruption, settings.seed
    everyone = list(range(settings.clients))
    # Round 1 sums up the federation's images, for the adviser and the prior.
    is_census = round_ == 1 and (settings.model.adviser != "none" or settings.shares_prior)
    sampled = _draw(everyone, "all" if is_census else schedule.sampled, seed, "sampled", round_)
    if schedule.method == "I":
        adversarial = set(_draw(sampled, schedule.n_a, seed, "adversarial", round_))
    else:
        adversarial = set(_draw(everyone, schedule.n_a, seed, "adversarial"))
    hit = 0 if corruption.kind == "none" else corruption.clients
    corrupted = set(_draw(everyone, hit, seed, "corrupted", round_ if corruption.redraw else 0))
    return [
        task(settings, round_, each, is_attacked=each in adversarial, corrupted=each in corrupted)
        for each in sampled
    ]


def task(
    settings: Resolved, round_: int, client: int, *, is_attacked: bool, corrupted: bool
) -> Task:
    return Task(
        round=round_,
        client=client,
        adversarial_ratio=settings.schedule.abr if is_attacked else 0.0,
        lr=learning_rate(settings, round_),
        seed=rng.derive(settings.seed, "client", round_, client),
        eps_scale=min(1.0, round_ / max(1, settings.attack.ramp)),
        corrupted=corrupted,
    )


def hostile(settings: Resolved) -> list[int]:
    count = settings.hostile.clients * (settings.hostile.kind != "none")
    return _draw(list(range(settings.clients)), count, settings.seed, "hostile") if count else []


def _draw(clients: list[int], count: int | str, seed: int, *purpose: str | int) -> list[int]:
    if isinstance(count, str):
        return clients
    order = torch.randperm(len(clients), generator=rng.generator(seed, *purpose))
    return sorted(clients[index] for index in order[:count].tolist())


def learning_rate(settings: Resolved, round_: int) -> float:
    peak = settings.training.lr
    if settings.training.lr_schedule == "constant":
        return peak
    if settings.training.lr_schedule == "step":
        done = (round_ - 1) / settings.rounds
        return peak * _STEP_DECAY ** sum(done >= each for each in settings.training.milestones)
    return peak * (1 + math.cos(math.pi * (round_ - 1) / settings.rounds)) / 2


def batch_sizes(images: int, batch_size: int, fewest: int = 2) -> list[int]:
    """A last batch of under `fewest` images joins the one before it."""
    full, rest = divmod(images, batch_size)
    if rest < fewest and full:
        return [batch_size] * (full - 1) + [batch_size + rest]
    return [batch_size] * full + [rest] * (rest > 0)


def attacked_counts(sizes: list[int], ratio: float, mode: str) -> list[int]:
    """How many images of each batch are attacked. A ratio above 0 always attacks some."""

    def part(whole: int) -> int:
        return max(1, math.floor(whole * ratio + 0.5)) if ratio else 0

    if mode == "images":
        return [part(size) for size in sizes]
    clean = len(sizes) - part(len(sizes))
    return [0] * clean + sizes[clean:]
