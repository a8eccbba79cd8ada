"""The one round loop."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from muskox.config.settings import Settings
from muskox.methods import schedules
from muskox.privacy.accountant import Accountant
from muskox.state import Backend, ClientResult, State, Task, Tensors, size
from muskox.store.records import ClientRow, Point, RoundRecord
from muskox.store.run_folder import RunFolder
from muskox.training import server_step
from muskox.training.client import privacy_budget
from muskox.training.guard import Guard
from muskox.training.job import Job
from muskox.training.learning_curves import LearningCurves
from muskox.training.server_step import EPSILON, RoundResult


class Clients(Protocol):
    """Simulated clients, or sites. Sites come and go, so a task may bring no result."""

    @property
    def left_out(self) -> dict[str, str] | None:
        """The sites that the last round went without, and why."""

    def name(self, client: int) -> str: ...

    def plan(self, round_: int) -> list[Task]: ...

    def run_round(self, state: State, tasks: Sequence[Task]) -> RoundResult:
        """Trains the clients, and takes the server's step on what they send."""

    def evaluate(self, state: State) -> Point:
        """A point of the learning curves."""


@dataclass(frozen=True)
class LocalClients:
    job: Job
    backend: Backend
    monitor: LearningCurves
    accounts: Accountant
    left_out: None = None

    def name(self, client: int) -> str:
        return f"client {client}"

    def plan(self, round_: int) -> list[Task]:
        return schedules.plan(self.job.settings, round_)

    def train(self, state: State, tasks: Sequence[Task]) -> Iterator[ClientResult]:
        if self.job.settings.privacy.adds_noise:
            return privacy_budget.train_within_budget(
                self.accounts, self.job, self.backend, state, tasks
            )
        return self.backend(state, tasks)

    def run_round(self, state: State, tasks: Sequence[Task]) -> RoundResult:
        return server_step.step(self.job, state, self.train(state, tasks))

    def evaluate(self, state: State) -> Point:
        return self.monitor.point(state)


def rounds(
    job: Job, state: State, clients: Clients, folder: RunFolder
) -> Iterator[tuple[State, RoundRecord]]:
    guard, steps = Guard(job, state, clients.name, folder), Tensors()
    while state.round < job.settings.rounds:
        started, tasks = time.perf_counter(), clients.plan(state.round + 1)
        result = clients.run_round(state, tasks)
        bytes_down = len(tasks) * size(state.weights | steps, state.shared, state.pooled)
        state, steps = guard.review(state, result), result.steps
        line = make_record(tasks, result.stats, result.by_client, started)
        line = line.changed(bytes_down=bytes_down, bytes_up=result.bytes_up, void=result.void)
        point = clients.evaluate(state) if is_evaluated(job.settings, state.round) else Point()
        yield state, line.changed(left_out=clients.left_out, **dict(point))
        if guard.error:
            raise guard.error


def is_evaluated(settings: Settings, round_: int) -> bool:
    """Whether the learning curves have a point after this round."""
    last, every = settings.rounds, settings.evaluation.every
    return every > 0 and 1 <= round_ <= last and (round_ % every == 0 or round_ == last)


def make_record(
    tasks: Sequence[Task],
    stats: dict[str, float],
    by_client: dict[int, dict[str, float]],
    started: float,
) -> RoundRecord:
    clients = [
        ClientRow(
            client=task.client,
            loss=round(own["loss"], 5) if "loss" in own else None,
            epsilon=own.get(EPSILON),
            attacked=round(own["attacked"], 5),
            corrupted=task.corrupted,
        )
        for task in tasks
        if (own := by_client.get(task.client))
    ]
    seconds = round(time.perf_counter() - started, 3)
    return RoundRecord.model_validate(
        stats | {"round": tasks[0].round, "lr": tasks[0].lr, "clients": clients, "seconds": seconds}
    )
