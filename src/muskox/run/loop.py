"""The one round loop."""

import time
from collections.abc import Callable

from muskox import backends, schedules, server
from muskox.client import Job
from muskox.core import State, Task
from muskox.events import bar
from muskox.store import Json, RunFolder

Monitor = Callable[[State], Json]


def run_rounds(
    job: Job,
    state: State,
    folder: RunFolder,
    monitor: Monitor,
    on_round: Callable[[Json], object] | None,
) -> State:
    rounds, every, detail = job.settings.rounds, job.settings.evaluation.every, ""
    with backends.started(job) as backend, bar("Round", rounds, state.round) as advance:
        while state.round < rounds:
            started = time.perf_counter()
            tasks = schedules.plan(job.settings, state.round + 1)
            state, logged = server.aggregate(state, backend(state, tasks), job.objective)
            metrics = _metrics(tasks, logged) | {"seconds": round(time.perf_counter() - started, 3)}
            if every and (state.round % every == 0 or state.round == rounds):
                metrics |= monitor(state)
                detail = f"  accuracy {metrics['clean']:.1%}, under PGD {metrics['pgd']:.1%}"
            folder.commit(state, metrics)
            advance(state.round, f"loss {metrics['loss']:.3f}{detail}")
            if on_round:
                on_round(metrics)
    return state


def _metrics(tasks: list[Task], logged: dict[int, dict[str, float]]) -> Json:
    examples = sum(figures["examples"] for figures in logged.values())
    names = sorted({name for figures in logged.values() for name in figures} - {"examples"})
    means = {
        name: sum(each.get(name, 0) * each["examples"] for each in logged.values()) / examples
        for name in names
    }
    clients = [
        {
            "client": task.client,
            "loss": round(logged[task.client]["loss"], 5),
            "attacked": round(logged[task.client]["attacked"], 5),
            "corrupted": task.corrupted,
        }
        for task in tasks
    ]
    return means | {"round": tasks[0].round, "lr": tasks[0].lr, "clients": clients}
