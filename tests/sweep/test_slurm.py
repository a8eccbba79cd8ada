"""Slurm jobs, through submitit's local executor and through stand-ins for Slurm's commands."""

import os
from pathlib import Path

import pytest

from muskox import MuskoxError
from muskox.sweep import runner
from muskox.sweep.execute import slurm
from tests.support.sweeps import OUT, TWO_RATES, make_jobs, plan, read_runs, skip_plots


@pytest.fixture
def run_here(monkeypatch):
    monkeypatch.setattr(slurm, "_CLUSTER", "local")
    monkeypatch.setattr(slurm, "_POLL_SECONDS", 0.1)
    skip_plots(monkeypatch)
    return lambda values: runner.run(plan(values), OUT, None, slurm.parse_options(["time=10"]))


def test_through_submitit(run_here):
    tables = [{"name": "bad", "evaluation.norm": "l2"}, {"name": "good"}]
    (job,) = run_here({"table": tables}).failed
    assert "L2 norm needs an eps" in job.failure()
    assert [row["status"] for row in read_runs()] == ["failed", "done"]


def test_a_slurm_job_that_dies_is_a_failed_run(monkeypatch, run_here):
    monkeypatch.setattr(slurm, "_WORKER", ["false"])
    first, second = run_here(TWO_RATES).failed
    assert all("ended before the run did" in job.failure() for job in (first, second))


def test_what_sbatch_is_asked_for(monkeypatch, tmp_path):
    for name in ("sbatch", "srun"):
        Path(name).write_text('#!/bin/sh\ncp "$1" script; echo "no such partition" >&2; exit 1\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    options = slurm.parse_options(["time=4:00:00", "--partition=big gpu", "cpus_per_task=5"])
    with pytest.raises(MuskoxError, match="Slurm refused the jobs: no such partition"):
        runner.run(plan(TWO_RATES), OUT, 1, options)
    wanted = {"--time=4:00:00", "--partition='big gpu'", "--cpus-per-task=5", "--array=0-1%1"}
    assert wanted <= {
        line.removeprefix("#SBATCH ") for line in Path("script").read_text().splitlines()
    }


def test_slurm_without_a_cluster(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MuskoxError, match="login node"):
        slurm.check()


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
    monkeypatch.setattr(slurm, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(slurm, "_MOST_SECONDS_BETWEEN_QUERIES", 0)

    def run(*states):
        Path("states").write_text("".join(f"{state}\n" for state in states))
        options = slurm.parse_options(["time=10", "cpus-per-task=5"])
        (job,) = slurm.run(make_jobs({}), None, options, tmp_path / "slurm")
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


@pytest.mark.parametrize(
    ("limit", "minutes"),
    [("240", 240), ("30:30", 31), ("4:00:00", 240), ("1-12", 2160), ("1-0:30", 1470)],
)
def test_slurm_times(limit, minutes):
    assert slurm.parse_minutes(limit) == minutes


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["partition=gpu"], "time limit"),
        (["time=4h"], "4:00:00"),
        (["time=1"], "3 minutes or more"),
        (["time=10", "gpu"], "KEY=VALUE"),
        (["time=10", "comment=a\ntouch b"], "KEY=VALUE"),
        (["time=10", "array=1-3"], "sets sbatch's array itself"),
    ],
)
def test_bad_slurm_options(texts, message):
    with pytest.raises(MuskoxError, match=message):
        slurm.parse_options(texts)
