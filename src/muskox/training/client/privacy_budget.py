"""Training within a privacy budget: the accountant sets each round's noise, and charges for it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from muskox.privacy import dp_sgd
from muskox.privacy.accountant import Accountant, PrivateRound
from muskox.state import ClientResult, Task
from muskox.training.job import Job


def train_within_budget(
    accountant: Accountant,
    job: Job,
    tasks: Sequence[Task],
    train: Callable[[Sequence[Task]], Iterator[ClientResult]],
) -> Iterator[ClientResult]:
    """Pays after the last result, so a round that is killed while it trains costs nothing.

    Exhaust it before anything leaves the machine.
    """
    charges = accountant.plan([describe_round(job, task) for task in tasks])
    yield from train([replace(t, noise=c.noise) for t, c in zip(tasks, charges, strict=True)])
    accountant.pay(charges)


def check_budget(accountant: Accountant, job: Job) -> None:
    """Before a site agrees to a run that has spent nothing yet."""
    if job.settings.privacy.adds_noise and not accountant.has_spent():
        accountant.plan([describe_round(job, Task(1, 0, 0.0, lr=0.0, seed=0))])


def describe_round(job: Job, task: Task) -> PrivateRound:
    settings = job.settings
    return PrivateRound(
        client=task.client if len(job.shards) > 1 else 0,  # a site's number differs between runs
        rate=dp_sgd.sampling_rate(settings.training.batch_size, len(job.shard(task))),
        steps=job.steps(task),
        round=task.round,
        rounds=settings.rounds,
        epsilon=float(settings.privacy.epsilon),
        delta=settings.privacy.delta,
    )
