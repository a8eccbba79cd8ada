"""Ways to carry out a round's tasks. All of them run the same client step."""

from collections.abc import Iterator
from contextlib import contextmanager

from muskox import extras, machine
from muskox.state import Backend
from muskox.training.backends import cuda_graphs, eager, threads
from muskox.training.job import Job


@contextmanager
def start(job: Job) -> Iterator[Backend]:
    with machine.threads(job.settings.threads):
        # A graph cannot replay a private step, whose batches differ in size.
        is_private = job.device.type == "cuda" and job.settings.privacy.adds_noise
        if job.settings.backend == "ray":
            extras.require("ray")
            from muskox.training.backends import ray_cluster

            with ray_cluster.backend(job) as backend:
                yield backend
        elif job.settings.backend == "eager" or job.device.type == "mps" or is_private:
            yield eager.backend(job)
        elif job.device.type == "cuda":
            with cuda_graphs.backend(job) as backend:
                yield backend
        else:
            with threads.backend(job) as backend:
                yield backend
