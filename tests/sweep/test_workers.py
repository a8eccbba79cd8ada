"""Worker processes and Slurm jobs, with stand-ins for the runs, the GPUs and the cluster."""

import os
import sys
from pathlib import Path

import pytest
import torch

from muskox import cpu, machine
from muskox.sweep.execute import jobs, local, slurm
from muskox.sweep.folder import SweepFolder
from muskox.sweep.spec import plans, study_file

# The real worker, whose GPU breaks in its second run.
WORKER = """
import os, sys, types
runs = []

def carry_out(job, device):
    runs.append(job)
    listens_elsewhere = os.path.samestat(os.fstat(0), os.stat(os.devnull))
    with open("runs.txt", "a") as file:
        print(os.getpid(), device, listens_elsewhere, file=file)

import muskox
from muskox.sweep import execute
muskox.machine = types.SimpleNamespace(has_broken_gpu=lambda: len(runs) == 2)
execute.work = types.SimpleNamespace(carry_out=carry_out)
from muskox.sweep.execute import worker
worker.main()
"""


def planned(count, device="cpu"):
    rates = [0.01 * (n + 1) for n in range(count)]
    Path("mine.toml").write_text(
        f'data.source = "sample"\ndevice = "{device}"\n[grid]\n"training.lr" = {rates}'
    )
    plan = plans.plan(study_file.load("mine.toml"), plans.SweepRequest())
    return jobs.of_plan(plan, SweepFolder(Path("out")))


@pytest.fixture
def carried_out(monkeypatch):
    """Runs jobs, and gives the columns of what the workers noted."""
    monkeypatch.setattr(local, "WORKER", [sys.executable, "-c", WORKER])

    def run(pending, at_once):
        assert not any(job.failure() for job in local.run(pending, at_once))
        lines = Path("runs.txt").read_text().splitlines()
        return list(zip(*map(str.split, lines), strict=True))

    return run


def test_a_worker_is_kept_until_its_gpu_breaks(carried_out):
    first, second, third = carried_out(planned(3), 1)[0]
    assert first == second != third


def test_a_run_never_shares_standard_input_with_the_listening_thread(carried_out):
    assert carried_out(planned(1), 1)[2] == ("True",)


def test_only_usable_gpus_get_jobs(monkeypatch, carried_out):
    monkeypatch.setattr(machine, "gpus", lambda: [2])
    assert carried_out(planned(2, "auto"), None)[1] == ("cuda:2", "cuda:2")


def test_apples_gpu_takes_one_job_at_a_time(monkeypatch, carried_out):
    monkeypatch.setattr(machine, "gpus", list)
    monkeypatch.setattr(cpu, "cores", lambda: 8)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    asked, slots = [], local.slots
    monkeypatch.setattr(local, "slots", lambda *given: asked.extend(slots(*given)) or asked)
    carried_out(planned(2, "auto"), None)
    assert asked == [local.Slot(8, None)]


@pytest.mark.parametrize(("faulty", "broken"), [(1, True), (0, False), (None, False)])
def test_only_gpus_in_use_are_asked_whether_they_work(monkeypatch, faulty, broken):
    def synchronize(index):
        if index == faulty:
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_reserved", [0, 2**21].__getitem__)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    assert machine.has_broken_gpu() == broken


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    """Runs one job on a Slurm whose sacct gives these states in turn, and gives those unread."""
    scripts = {
        "sbatch": 'cp "$1" script; echo "Submitted batch job 7"',
        "sacct": "echo 'JobID|State'; echo \"7|$(head -n 1 states)\"; "
        "tail -n +2 states > rest; mv rest states",
        "srun": "",
        "scancel": "",
    }
    for name, body in scripts.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "_SECONDS_BETWEEN_LOOKS", 0.01)
    monkeypatch.setattr(slurm, "_MOST_SECONDS_BETWEEN_QUERIES", 0)

    def run(*states):
        Path("states").write_text("".join(f"{state}\n" for state in states))
        options = slurm.options(["time=10", "cpus-per-task=5"])
        (job,) = slurm.run(planned(1), None, options, tmp_path / "slurm")
        assert "ended before the run did" in job.failure()
        return Path("states").read_text().split()

    return run


@pytest.mark.parametrize("last", ["TIMEOUT", "CANCELLED by 1000", "OUT_OF_MEMORY"])
def test_a_job_is_waited_for_until_its_state_is_final(cluster, last):
    passing = ["PENDING", "CONFIGURING", "SUSPENDED", "RESIZING", "REQUEUE_HOLD", "STOPPED"]
    assert cluster(*passing, "RUNNING", last, "FAILED") == ["FAILED"]


def test_srun_is_told_the_cores_again(cluster):
    cluster("FAILED")
    (line,) = (line for line in Path("script").read_text().splitlines() if line.startswith("srun"))
    assert "--cpus-per-task=5" in line.split()
