"""What runs in a worker process. Under Slurm it is a program, whose argument is one job.

PyTorch is imported late, so that a new worker watches its parent from the start.
"""

import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Literal

import filelock

from muskox import events

Outcome = Literal["ended", "locked", "gpu failed"]


def follow_parent(lifeline: Connection) -> None:
    """Ends this process once the sweep is gone, even by kill -9. A run can stop at any moment."""

    def watch() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv_bytes()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the sweep, and fails no run
    threading.Thread(target=watch, daemon=True).start()


def run_job(text: str, device: str | None = None, wait: bool = True) -> Outcome:
    """Without `wait`, it leaves a run alone that another sweep has locked."""
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # as `cli.main` does, and for its reason
    from muskox import machine
    from muskox.sweep.execute import jobs, training

    job = jobs.SweepJob.from_json(text)
    try:
        with filelock.FileLock(job.run.lock, blocking=wait), events.shown(True):
            job.run.log.parent.mkdir(exist_ok=True)
            with job.run.log.open("ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            events.note(f"== {job.label}")
            training.train_and_score(job, device)
            sys.stdout.flush()
    except filelock.Timeout:
        return "locked"
    return "gpu failed" if machine.has_broken_gpu() else "ended"


if __name__ == "__main__":
    run_job(sys.argv[1])
