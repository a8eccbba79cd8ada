"""Clients on a Ray cluster that is already running. Each worker keeps its clients' images.

A run uses whichever of its workers have started, so runs that share a cluster cannot deadlock.
A result depends on no worker's past, so a lost worker's clients just go to the others.
"""

import copy
import logging
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError

from muskox import machine, plugin_loader
from muskox.data.images import Images
from muskox.errors import MuskoxError, counted
from muskox.events import note
from muskox.state import Backend, ClientResult, State, Task, Tensors
from muskox.training import backends
from muskox.training.job import Job

_MOST_TRIES = 3  # of one client in one round
_MOST_GPU_STREAMS = 8
_CPU = torch.device("cpu")


class _Worker:
    def __init__(self, job: Job, images: list[Any], device: str) -> None:
        where, self._images = machine.device(device), dict(enumerate(images))
        self._job = replace(job, device=where, adviser=job.adviser and job.adviser.to(where))
        self._stack = ExitStack()  # it ends with the process
        self._backend = self._stack.enter_context(backends.start(self._job))

    def start(self) -> None:
        """It returns once the worker is built."""

    def train(
        self, state: State, kept: dict[int, Tensors], tasks: list[Task]
    ) -> dict[int, ClientResult]:
        job = self._job
        for client in self._images.keys() & {task.client for task in tasks}:
            shard, validation = ray.get(self._images.pop(client))
            job.shards[client] = replace(shard, labels=shard.labels.to(job.device))
            job.validation[client : client + 1] = validation
        results = self._backend(job.place(replace(state, clients=kept)), tasks)
        return {each.update.client: _move(each, _CPU) for each in results}


class _Cluster:
    def __init__(self, job: Job) -> None:
        settings, nodes = job.settings, [n["Resources"] for n in ray.nodes() if n["Alive"]]
        gpus = sum(each.get("GPU", 0) for each in nodes) * (settings.device != "cpu")
        cores = max(1, min(settings.threads, max(each.get("CPU", 0) for each in nodes)))
        room = int(gpus or sum(each.get("CPU", 0) // cores for each in nodes))
        self._lanes = min(settings.workers, _MOST_GPU_STREAMS) if gpus else 1
        self._device = job.state_device
        empty = _compact(job.shards[0].take(slice(0)))
        bare = replace(
            job,
            settings=settings.model_copy(update={"backend": "tuned", "workers": self._lanes}),
            shards=[empty] * len(job.shards),
            validation=[empty] * len(job.validation),
            adviser=job.adviser and copy.deepcopy(job.adviser).to(_CPU),
        )
        for name in plugin_loader.list_modules():  # the workers do not have the user's files
            ray.cloudpickle.register_pickle_by_value(sys.modules[name])
        images = [
            ray.put((_compact(shard), [*map(_compact, job.validation[client : client + 1])]))
            for client, shard in enumerate(job.shards)
        ]
        self._arguments = ray.put(bare), images, "cuda" if gpus else "cpu"
        remote = ray.remote(num_cpus=0 if gpus else cores, num_gpus=1 if gpus else 0)
        self._actor: Any = remote(_Worker)
        self._starting: dict[Any, Any] = {}
        self._ready: list[Any] = []
        for _ in range(count := max(1, min(room, len(job.shards)))):
            self._add_worker()
        note(f"Training on {counted(count, 'Ray worker')}, on {'GPUs' if gpus else 'CPUs'}.")

    def run(self, state: State, tasks: Sequence[Task]) -> Iterator[ClientResult]:
        """Updates are summed in client order, so workers keep at most two waves ahead."""
        shared = ray.put(_move(replace(state, server={}, clients={}), _CPU))
        calls: dict[Task, tuple[Any, Any]] = {}
        done: dict[int, ClientResult] = {}
        tries, wave = Counter[Task](), self._lanes * len([*self._starting, *self._ready])

        def submit(wanted: list[Task]) -> None:
            workers = self._wait_for_workers()
            for place, worker in enumerate(workers):
                if own := [task for task in wanted if task.client % len(workers) == place]:
                    kept = {task.client: state.clients.get(task.client, {}) for task in own}
                    call = worker.train.remote(shared, kept, own)
                    calls.update(dict.fromkeys(own, (worker, call)))

        for at, task in enumerate(tasks):
            if at % wave == 0:
                submit([each for each in tasks[at : at + 2 * wave] if each not in calls])
            while task.client not in done:
                worker, call = calls[task]
                try:
                    done |= ray.get(call)
                except RayTaskError as error:
                    raise error.cause from None
                except RayError as error:
                    tries[task] += 1
                    self._replace_worker(worker, error, tries[task])
                    lost = [each for each, (owner, _) in calls.items() if owner is worker]
                    submit([each for each in lost if each.client not in done])
            del calls[task]
            yield _move(done.pop(task.client), self._device)

    def close(self) -> None:
        for worker in [*self._starting.values(), *self._ready]:
            ray.kill(worker)

    def _add_worker(self) -> None:
        worker = self._actor.remote(*self._arguments)
        self._starting[worker.start.remote()] = worker

    def _wait_for_workers(self) -> list[Any]:
        waiting = list(self._starting)
        if not self._ready and not ray.wait(waiting, timeout=60)[0]:
            note("Waiting for the Ray cluster to have room for a worker.")
            ray.wait(waiting)
        started = ray.wait(waiting, num_returns=len(waiting), timeout=0)[0]
        self._ready += map(self._starting.pop, started)  # one that failed says so at its first call
        return self._ready

    def _replace_worker(self, worker: Any, error: RayError, tries: int) -> None:
        if tries == _MOST_TRIES:
            raise MuskoxError(
                f"{tries} Ray workers were lost on one client. Check that every node has this "
                f"muskox, and enough memory. Ray says: {str(error).strip().splitlines()[-1]}"
            )
        note("A Ray worker was lost. The others take its clients until it is replaced.")
        self._ready.remove(worker)
        ray.kill(worker)
        self._add_worker()


@contextmanager
def backend(job: Job) -> Iterator[Backend]:
    with ExitStack() as stack:
        if not ray.is_initialized():
            try:  # "auto" reads RAY_ADDRESS, and never starts a cluster
                stack.enter_context(ray.init("auto", logging_level=logging.ERROR))
            except (ConnectionError, ValueError, RayError) as error:
                raise MuskoxError(
                    "backend is 'ray', but no Ray cluster answers. Run this on one of its nodes, "
                    "with RAY_ADDRESS set to its head, or start one with `ray start --head`."
                ) from error
        stack.callback((cluster := _Cluster(job)).close)
        yield cluster.run


def _compact(images: Images) -> Images:
    """A selection shares all the pixels of its data set, and only its own should travel."""
    pixels = images.pixels.index_select(0, images.rows).cpu()
    groups = None if images.groups is None else images.groups.clone()  # which privacy samples by
    labels = images.labels.cpu().clone()
    return Images(pixels, torch.arange(len(pixels)), labels, images.gains, groups=groups)


def _move(value: Any, device: torch.device) -> Any:
    """A state, or an update. What a client keeps is on the CPU everywhere."""
    if isinstance(value, ClientResult):
        return replace(value, update=_move(value.update, device))
    groups = {name: each for name, each in vars(value).items() if isinstance(each, dict)}
    moved = {name: {k: v.to(device) for k, v in each.items()} for name, each in groups.items()}
    return replace(value, **moved)
