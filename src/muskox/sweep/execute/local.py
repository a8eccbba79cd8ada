"""Running jobs side by side on this machine's cores or GPUs."""

import os
import re
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from multiprocessing import Pipe

import loky
import torch

from muskox import cpu, machine
from muskox.errors import first_line
from muskox.events import note
from muskox.sweep.execute import worker
from muskox.sweep.execute.jobs import SweepJob

# Keeps Python from importing a file such as random.py from the user's folder as it starts.
_SAFE_PATH = "PYTHONSAFEPATH"


@dataclass
class Slot:
    """Room for one job. It has a pool of its own, since a crash fails every job in a pool."""

    cores: int
    device: str | None
    pool: loky.ProcessPoolExecutor | None = None

    def stop(self) -> None:
        if self.pool:
            self.pool.shutdown(kill_workers=True)
        self.pool = None


def make_slots(at_once: int | None, jobs: int, cores: int, gpus: Sequence[int]) -> list[Slot]:
    """By default a job for each GPU, or else for each core. The cores are shared out."""
    count = min(jobs, at_once or len(gpus) or cores)
    devices = cycle([f"cuda:{index}" for index in gpus])
    return [
        Slot(max(1, (cores + count - 1 - n) // count), next(devices, None)) for n in range(count)
    ]


def run(jobs: Sequence[SweepJob], at_once: int | None) -> Generator[SweepJob]:
    """Yields each job as it ends. Closing the generator stops the rest."""
    asked = {job.specs[0].settings.device for job in jobs}
    gpus = machine.gpus() if asked & {"auto", "cuda"} else []
    if apple := not gpus and asked & {"auto", "mps"} and torch.backends.mps.is_available():
        at_once = at_once or 1
    slots = make_slots(at_once, len(jobs), cpu.cores(), gpus)
    note(f"Running {len(slots):,} at a time, on the {'GPU' if gpus or apple else 'CPU'}.")
    # loky renews a worker whose memory has grown, as it does with larger data. That is no fault.
    warnings.filterwarnings("ignore", "A worker (was restarted|stopped)", module="loky")
    idle, waiting = deque(slots), deque((job, False) for job in jobs)
    running: dict[futures.Future[worker.Outcome], tuple[Slot, SweepJob]] = {}
    lifeline, held = Pipe(duplex=False)
    try:
        while waiting or running:
            while waiting and idle:
                slot, (job, wait) = idle.popleft(), waiting.popleft()
                job.prepare()
                running[_submit(slot, job, wait, lifeline)] = slot, job
            future = next(futures.as_completed(running))
            slot, job = running.pop(future)
            idle.append(slot)
            if error := future.exception():
                job.fail(_explain(error))
            if error or future.result() == "gpu failed":
                slot.stop()
            if not error and future.result() == "locked":  # by another sweep, so it goes last
                waiting.append((job, True))
                continue
            if not waiting:
                slot.stop()  # its memory may be needed by the jobs that are left
            yield job
    finally:
        with lifeline, held:
            for slot in slots:
                slot.stop()


def _submit(
    slot: Slot, job: SweepJob, wait: bool, lifeline: object
) -> futures.Future[worker.Outcome]:
    env = {"OMP_NUM_THREADS": str(slot.cores), _SAFE_PATH: "1"}
    with _safe_path():
        slot.pool = slot.pool or loky.ProcessPoolExecutor(
            1, initializer=worker.follow_parent, initargs=(lifeline,), env=env
        )
        future: futures.Future[worker.Outcome] = futures.Future()
        try:
            future = slot.pool.submit(worker.run_job, job.to_json(), slot.device, wait)
        except loky.BrokenProcessPool as error:  # its worker was killed between two jobs
            future.set_exception(error)
        return future


@contextmanager
def _safe_path() -> Iterator[None]:
    """For the resource trackers that loky starts, which take this process's environment."""
    before = os.environ.get(_SAFE_PATH)
    os.environ[_SAFE_PATH] = "1"
    try:
        yield
    finally:
        del os.environ[_SAFE_PATH]
        os.environ.update({} if before is None else {_SAFE_PATH: before})


def _explain(error: BaseException) -> str:
    if not isinstance(error, loky.BrokenProcessPool):
        return f"{type(error).__name__}: {first_line(error)}."
    if "SIGKILL" in str(error):
        return "Its process was killed, most often for lack of memory. Try a lower --jobs."
    status = re.search(r"\((-?\d+)\)}", str(error))
    return f"Its process ended with status {status[1]}." if status else "Its process ended."
