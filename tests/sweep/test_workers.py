"""Worker processes, with stand-ins for the runs and the GPUs."""

import os
import time
from pathlib import Path

import filelock
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from muskox import cpu, machine
from muskox.sweep.execute import local, worker
from tests.support.sweeps import make_jobs


def plan_jobs(count, device="cpu"):
    return make_jobs({"device": device, "grid": {"rounds": [*range(1, count + 1)]}})


@pytest.fixture
def run_with(monkeypatch):
    """Runs jobs in real workers, where `act(rounds, wait)` stands in for each run.

    Gives the jobs as they ended, and each call's process, device and threads.
    """

    def run(jobs, at_once, act=lambda rounds, wait: None):
        def run_job(text, device, wait):  # a closure travels whole, and imports no PyTorch
            with Path("calls.txt").open("a") as file:
                print(os.getpid(), device, os.environ["OMP_NUM_THREADS"], file=file)
            return act(int(text[2]), wait) or "ended"

        monkeypatch.setattr(worker, "run_job", run_job)
        ended = list(local.run(jobs, at_once))
        calls = map(str.split, Path("calls.txt").read_text().splitlines())
        return ended, *zip(*calls, strict=True)

    return run


@pytest.mark.parametrize(
    ("crash", "reason"),
    [
        (lambda: os.kill(os.getpid(), 9), "lack of memory"),
        (lambda: os._exit(3), "ended with status 3."),
        (lambda: 1 / 0, "ZeroDivisionError: division by zero."),
    ],
)
def test_a_crashed_worker_fails_its_own_run_and_is_replaced(run_with, crash, reason):
    def act(rounds, _):
        if rounds == 1:
            crash()
        if rounds == 3:
            Path("third").touch()
        while not Path("third").exists():  # so the second is running as the first crashes
            time.sleep(0.01)

    run_with(jobs := plan_jobs(3), 2, act)
    assert reason in jobs[0].failure()
    assert [job.failure() for job in jobs[1:]] == [None, None]


def test_a_worker_is_kept_until_its_gpu_fails(run_with):
    ended, processes, *_ = run_with(plan_jobs(3), 1, lambda rounds, _: rounds == 2 and "gpu failed")
    assert processes[0] == processes[1] != processes[2]
    assert not any(job.failure() for job in ended)


def test_a_run_that_another_sweep_holds_goes_last(run_with):
    first, second = jobs = plan_jobs(2)
    ended, *_ = run_with(jobs, 1, lambda rounds, wait: rounds == 1 and not wait and "locked")
    assert ended == [second, first]


def test_a_worker_tells_of_a_locked_run_and_of_a_failed_gpu(monkeypatch, sweep):
    (job,) = plan_jobs(1)
    job.prepare()
    with monkeypatch.context() as patch:
        patch.setattr(os, "dup2", lambda *_: None)
        with filelock.FileLock(job.run.lock):
            assert worker.run_job(job.to_json(), wait=False) == "locked"
        assert job.pending()
        assert worker.run_job(job.to_json(), wait=False) == "ended"
        assert not job.pending()
        patch.setattr(machine, "has_broken_gpu", lambda: True)
        assert worker.run_job(job.to_json()) == "gpu failed"


def test_jobs_get_their_share_of_the_cores_and_a_gpu_each(monkeypatch, run_with):
    monkeypatch.setattr(cpu, "cores", lambda: 6)
    monkeypatch.setattr(machine, "gpus", lambda: [0, 1])
    *_, devices, threads = run_with(plan_jobs(2, "auto"), None)
    assert (sorted(devices), threads) == (["cuda:0", "cuda:1"], ("3", "3"))


def test_only_usable_gpus_get_jobs(monkeypatch, run_with):
    monkeypatch.setattr(machine, "gpus", lambda: [2])
    assert run_with(plan_jobs(2, "auto"), None)[2] == ("cuda:2", "cuda:2")


def test_apples_gpu_takes_one_job_at_a_time(monkeypatch, run_with):
    monkeypatch.setattr(machine, "gpus", list)
    monkeypatch.setattr(cpu, "cores", lambda: 8)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    _, processes, devices, threads = run_with(plan_jobs(2, "auto"), None)
    assert (len(set(processes)), devices, threads) == (1, ("None", "None"), ("8", "8"))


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


@given(st.none() | st.integers(1, 40), st.integers(1, 40), st.integers(1, 64), st.integers(0, 8))
def test_slots_fill_the_machine(at_once, waiting, cores, gpus):
    slots = local.make_slots(at_once, waiting, cores, range(gpus))
    assert len(slots) == min(waiting, at_once or gpus or cores)
    assert sum(slot.cores for slot in slots) == max(cores, len(slots))
    devices = {slot.device for slot in slots}
    assert devices == ({f"cuda:{n}" for n in range(min(gpus, len(slots)))} if gpus else {None})
