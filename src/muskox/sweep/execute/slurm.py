"""Running jobs as a Slurm job array, through submitit.

submitit is handed a command line and nothing else. Results come back through the run folders.
"""

import math
import operator
import os
import re
import shutil
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from muskox import extras
from muskox.errors import MuskoxError, first_line
from muskox.events import note
from muskox.sweep.execute.jobs import SweepJob

if TYPE_CHECKING:
    import submitit
    from submitit.core.core import InfoWatcher

# -P keeps a file such as random.py in the user's folder from being imported.
_WORKER = [sys.executable, "-P", "-m", "muskox.sweep.execute.worker"]
_CLUSTER = "slurm"
_LARGEST_ARRAY = 1000  # Slurm's default MaxArraySize
_POLL_SECONDS = 2.0
_MOST_SECONDS_BETWEEN_QUERIES = 600  # submitit's own, which spares the accounting database
# PREEMPTED is not among them, since such a job is put back in the queue.
_FINAL_STATES = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "TIMEOUT",
)
_SET_BY_SWEEP = {"array", "error", "nodes", "ntasks", "ntasks-per-node", "output", "signal", "wrap"}


def parse_options(texts: Sequence[str]) -> dict[str, str]:
    """Reads `--slurm KEY=VALUE` arguments, which become sbatch's long options."""
    found = {}
    for text in texts:
        key, _, value = (part.strip() for part in text.partition("="))
        key = key.lstrip("-").replace("_", "-")
        # A line break would end the #SBATCH line, and start a command.
        if not re.fullmatch(r"[a-z][a-z-]+", key) or not value or not value.isprintable():
            raise MuskoxError(
                f"--slurm takes an sbatch option as KEY=VALUE, such as partition=gpu, not {text!r}."
            )
        if key in _SET_BY_SWEEP:
            raise MuskoxError(f"The sweep sets sbatch's {key} itself. Leave it out.")
        found[key] = value
    if "time" not in found:
        raise MuskoxError("Slurm needs a time limit for each run. Add --slurm time=4:00:00, say.")
    parse_minutes(found["time"])
    return {"cpus-per-task": "1"} | found


def parse_minutes(limit: str) -> int:
    """sbatch's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if parts := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,7}(?::\d{1,2}){0,2})", limit):
        counts = [int(count) for count in parts[2].split(":")]
        units = (3600, 60, 1) if parts[1] or len(counts) == 3 else (60, 1)
        seconds = 86_400 * int(parts[1] or 0) + sum(map(operator.mul, counts, units))
        # submitit ends a job 90 seconds before its limit.
        if seconds > 120:
            return math.ceil(seconds / 60)
    raise MuskoxError(f"--slurm time is '{limit}'. Give 3 minutes or more, as 240 or 4:00:00.")


def check() -> None:
    extras.require("slurm")
    if _CLUSTER == "slurm" and not (shutil.which("sbatch") and shutil.which("srun")):
        raise MuskoxError(
            "Slurm's sbatch and srun are not on the PATH. Run this on the cluster's login node, "
            "or leave out --slurm."
        )


def run(
    jobs: Sequence[SweepJob], at_once: int | None, sbatch: dict[str, str], folder: Path
) -> Generator[SweepJob]:
    """Yields each job as it ends. Closing the generator cancels the rest."""
    import submitit

    executor = submitit.AutoExecutor(folder, cluster=_CLUSTER)
    executor.update_parameters(
        name="muskox",
        timeout_min=parse_minutes(sbatch["time"]),
        slurm_array_parallelism=at_once or _LARGEST_ARRAY,
        slurm_additional_parameters={key.replace("-", "_"): value for key, value in sbatch.items()},
        # From Slurm 22.05 to 23.11, srun does not inherit this from sbatch.
        slurm_srun_args=[f"--cpus-per-task={sbatch['cpus-per-task']}"],
    )
    for start in range(0, len(jobs), _LARGEST_ARRAY):
        batch = jobs[start : start + _LARGEST_ARRAY]
        yield from _watch(_submit(executor, batch, sbatch["cpus-per-task"]))


def _submit(
    executor: "submitit.AutoExecutor", jobs: Sequence[SweepJob], cores: str
) -> list[tuple[SweepJob, "submitit.Job[str]"]]:
    from submitit.core.utils import FailedJobError
    from submitit.helpers import CommandFunction

    for job in jobs:
        job.prepare()
    start = ["env", f"OMP_NUM_THREADS={cores}", *_WORKER]
    try:
        submitted = executor.submit_array(
            [CommandFunction([*start, job.to_json()], verbose=False) for job in jobs]
        )
    except FailedJobError as error:
        raise MuskoxError(
            f"Slurm refused the jobs: {first_line(error)}. Check the --slurm options."
        ) from None
    note(f"Submitted as job {submitted[0].job_id.partition('_')[0]}. Ctrl-C cancels it.")
    watcher = _make_watcher()
    for each in submitted:
        each.watcher = watcher
    return list(zip(jobs, submitted, strict=True))


def _make_watcher() -> "InfoWatcher":
    """submitit's takes a state that it does not know, such as SUSPENDED, for the job's last."""
    from submitit.slurm.slurm import SlurmInfoWatcher

    class FinalStateWatcher(SlurmInfoWatcher):
        def is_done(self, job_id: str, mode: str = "standard") -> bool:
            return self.get_state(job_id, mode).upper().startswith(_FINAL_STATES)

    return FinalStateWatcher(_MOST_SECONDS_BETWEEN_QUERIES)


def _watch(running: list[tuple[SweepJob, "submitit.Job[str]"]]) -> Iterator[SweepJob]:
    try:
        while running:
            time.sleep(_POLL_SECONDS)
            for job, submitted in [pair for pair in running if pair[1].done()]:
                running.remove((job, submitted))
                os.listdir(job.run.lock.parent)  # noqa: PTH208  # refreshes an NFS client's cache
                job.fail(
                    f"Slurm job {submitted.job_id} ended before the run did, perhaps at its time "
                    f"or memory limit. See {submitted.paths.stderr}."
                )
                yield job
    finally:
        for _, submitted in running:
            submitted.cancel(check=False)
