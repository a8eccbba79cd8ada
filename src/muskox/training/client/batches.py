"""A client's batches in one round: shuffled, corrupted and augmented, with noise for an attack."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from muskox import rng
from muskox.core import Task
from muskox.data import transforms
from muskox.data.jitter import jitter
from muskox.methods import schedules
from muskox.training.client import poisoning
from muskox.training.job import Job


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    noise: Tensor
    attacked: int  # how many of the images, from the first


def batches(job: Job, task: Task) -> Iterator[Batch]:
    randomness = rng.generator(task.seed, "noise", device=job.device)
    return (prepared(job, task, rows, attacked, randomness) for rows, attacked in _rows(job, task))


def prepared(
    job: Job, task: Task, rows: Tensor, attacked: int, randomness: torch.Generator
) -> Batch:
    training, corruption = job.settings.training, job.settings.corruption
    x, y = job.shard(task).batch(rows, job.device)
    if task.corrupted:
        x = transforms.corrupt(x, corruption.kind, corruption.strength)
    x = transforms.augment(x, training.shift, training.flip, randomness)
    x = transforms.warp(x, training.warp, randomness)
    x = jitter(x, training.jitter, randomness)
    if task.client in job.hostile:
        hostile = job.settings.hostile
        x, y = poisoning.images(hostile, x), poisoning.labels(hostile, y, job.model.classes)
    noise = x.new_empty(x.shape)
    if attacked:
        noise.uniform_(-1, 1, generator=randomness)
    return Batch(x, y, noise, attacked)


def _rows(job: Job, task: Task) -> Iterator[tuple[Tensor, int]]:
    """Epoch after epoch. With `training.steps`, the last one may be cut short."""
    shard, mode, left = job.shard(task), job.settings.schedule.abr_mode, job.steps(task)
    whole = schedules.batch_sizes(len(shard), job.settings.training.batch_size)
    ordering = rng.generator(task.seed, "order")
    while sizes := whole[:left]:
        order = torch.randperm(len(shard), generator=ordering)[: sum(sizes)]
        order = order.to(shard.rows.device, non_blocking=True)
        counts = schedules.attacked_counts(sizes, task.adversarial_ratio, mode)
        yield from zip(order.split(sizes), counts, strict=True)
        left -= len(sizes)
