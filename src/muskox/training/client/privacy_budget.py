"""Training within a privacy budget: the accountant sets each round's noise, and charges for it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from muskox.documents import digest
from muskox.privacy.accountant import Accountant, PrivateRound
from muskox.state import Backend, ClientResult, State, Task
from muskox.training import measurements
from muskox.training.client.batches import find_rate
from muskox.training.job import Job

_MARKS = 32


def train_within_budget(
    accountant: Accountant, job: Job, backend: Backend, state: State, tasks: Sequence[Task]
) -> Iterator[ClientResult]:
    """Pays after the last result, so a round that is killed while it trains costs nothing.

    Exhaust it before anything leaves the machine.
    """
    plans = accountant.plan([describe_round(job, state, task) for task in tasks])
    noisy = [replace(task, noise=plan[0].noise) for task, plan in zip(tasks, plans, strict=True)]
    yield from backend(state, noisy)
    accountant.pay([charge for plan in plans for charge in plan])


def check_budget(accountant: Accountant, job: Job) -> None:
    """Before a site agrees to a run. Its images are known by their place, and by a few hashes."""
    marks = job.shards[0].hashes().sort().values[:_MARKS].tolist()
    accountant.link([digest(mark)[:16] for mark in (job.settings.data.source, *marks)])
    if job.settings.privacy.adds_noise and not accountant.has_spent():
        accountant.plan([describe_round(job, State(0, {}, {}), Task(1, 0, 0.0, lr=0.0, seed=0))])


def describe_round(job: Job, state: State, task: Task) -> PrivateRound:
    settings, (sums, later_sums) = job.settings, measurements.list_noises(job, state)
    return PrivateRound(
        client=task.client if len(job.shards) > 1 else 0,  # a site's number differs between runs
        rate=find_rate(job, task)[0],
        steps=job.steps(task),
        sums=sums,
        later_sums=later_sums,
        round=task.round,
        rounds=settings.rounds,
        epsilon=float(settings.privacy.epsilon),
        delta=settings.privacy.delta,
    )
