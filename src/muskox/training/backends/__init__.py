"""Ways to carry out a round's tasks. All of them run the same client step."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from muskox import extras, machine
from muskox.state import Backend
from muskox.training.backends import cuda_graphs, eager, threads
from muskox.training.job import Job


@contextmanager
def start(job: Job) -> Iterator[Backend]:
    with machine.threads(job.settings.threads), _choose(job) as backend:
        yield backend


def _choose(job: Job) -> AbstractContextManager[Backend]:
    if job.settings.backend == "ray":
        extras.require("ray")
        from muskox.training.backends import ray_cluster

        return ray_cluster.backend(job)
    # A graph cannot replay a private step, whose batches differ in size.
    is_private = job.device.type == "cuda" and job.settings.privacy.adds_noise
    if job.settings.backend == "eager" or job.device.type == "mps" or is_private:
        return nullcontext(eager.backend(job))
    return cuda_graphs.backend(job) if job.device.type == "cuda" else threads.backend(job)
