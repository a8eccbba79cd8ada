"""Clients side by side on the CPU's cores.

A worker trains one batch, then turns to whichever client has most left to do. Unequal clients then
end together, which handing out whole clients cannot achieve. PyTorch releases the GIL while it
computes, and threads share the images and need no pickling.
"""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass

import torch

from muskox import memory
from muskox.state import Backend, ClientResult, State, Steps, Task, advance
from muskox.training.client.trainer import Trainer
from muskox.training.job import Job

# Updates are summed in client order, so those that end early wait. These bound how many do.
_MOST_WAITING = 64
_WAITING_BYTES = 2**27


@contextmanager
def backend(job: Job) -> Iterator[Backend]:
    workers = job.settings.workers
    # Starting a few more clients than there are workers is what lets the load even out.
    at_once = min(len(job.shards), 1 if workers == 1 else 2 * workers + 1)
    trainers = [Trainer(job, tuned=True) for _ in range(at_once)]
    update_bytes = sum(value.nbytes for value in job.model.state_dict().values())
    window = max(at_once, min(_MOST_WAITING, _WAITING_BYTES // update_bytes))
    rounds: list[_Round] = []

    def run(state: State, tasks: Sequence[Task]) -> Iterator[ClientResult]:
        rounds[:] = [_Round(job, state, tasks, list(trainers), window)]
        for _ in range(workers):
            pool.submit(copy_context().run, rounds[0].work)  # so that its notes are shown
        return rounds[0].results()

    # Denormal gradients are common in a confident model, and many times slower to multiply.
    pool = ThreadPoolExecutor(workers, "muskox", torch.set_flush_denormal, (True,))
    with memory.keeping(), pool:
        try:
            yield run
        finally:
            for current in rounds:
                current.stop()


@dataclass(eq=False)
class _Client:
    task: Task
    work_left: float
    steps: Steps | None = None
    trainer: Trainer | None = None
    busy: bool = False
    result: ClientResult | None = None


class _Round:
    def __init__(
        self, job: Job, state: State, tasks: Sequence[Task], idle: list[Trainer], window: int
    ) -> None:
        self._job, self._state, self._idle, self._window = job, state, idle, window
        self._clients = [_Client(task, job.steps(task) * job.step_cost(task)) for task in tasks]
        self._delivered = 0
        self._stopped = False
        self._error: BaseException | None = None
        lock = threading.Lock()
        self._work_ready, self._result_ready = threading.Condition(lock), threading.Condition(lock)

    def results(self) -> Iterator[ClientResult]:
        for client in self._clients:
            with self._result_ready:
                while client.result is None and self._error is None:
                    self._result_ready.wait(timeout=1)  # Windows delivers Ctrl-C between waits
                if self._error is not None:
                    raise self._error
                result, client.result = client.result, None
                self._delivered += 1
                self._work_ready.notify_all()
            assert result is not None
            yield result

    def stop(self, error: BaseException | None = None) -> None:
        with self._work_ready:
            self._stopped, self._error = True, self._error or error
            self._work_ready.notify_all()
            self._result_ready.notify()

    def work(self) -> None:
        try:
            while client := self._claim():
                assert client.steps is not None
                self._release(client, advance(client.steps))
        except BaseException as error:
            self.stop(error)

    def _claim(self) -> _Client | None:
        with self._work_ready:
            while not self._stopped and self._delivered < len(self._clients):
                near = self._clients[self._delivered : self._delivered + self._window]
                if free := [c for c in near if not c.busy and (c.steps or self._idle)]:
                    client = max(free, key=lambda c: c.work_left)
                    if client.steps is None:
                        client.trainer = self._idle.pop()
                        client.steps = client.trainer.run(self._state, client.task)
                    client.busy = True
                    return client
                self._work_ready.wait()
        return None

    def _release(self, client: _Client, result: ClientResult | None) -> None:
        with self._work_ready:
            if result is None:
                client.work_left -= self._job.step_cost(client.task)
                client.busy = False
                if client.work_left < 0.5:  # only its update is left, which frees a trainer
                    client.work_left = float("inf")
            else:
                assert client.trainer is not None
                self._idle.append(client.trainer)
                client.result = result  # it stays busy, so that nobody claims it again
                self._result_ready.notify()
            self._work_ready.notify()
