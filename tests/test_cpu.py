"""How many cores muskox takes."""

import pytest

from muskox import cpu
from tests.support.common import make_job


@pytest.fixture
def machine(monkeypatch):
    """Makes this a machine of 16 cores, with the given limits."""

    def limit(affinity=16, quota=16, threads=""):
        monkeypatch.setattr("os.cpu_count", lambda: 16)
        monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(affinity)), raising=False)
        monkeypatch.setattr("loky.backend.context._cpu_count_cgroup", lambda _: quota)
        monkeypatch.setenv("OMP_NUM_THREADS", threads)

    return limit


@pytest.mark.parametrize(
    ("limits", "cores"),
    [
        ({}, 16),
        ({"affinity": 5}, 5),
        ({"quota": 3}, 3),
        ({"threads": "4"}, 4),
        ({"threads": "4", "quota": 2}, 2),
        ({"threads": "0"}, 16),
        ({"threads": "4,2"}, 16),
    ],
)
def test_the_tightest_limit_holds(machine, limits, cores):
    machine(**limits)
    assert cpu.cores() == cores


@pytest.mark.parametrize(
    ("limits", "expected"), [({"affinity": 1}, (1, 1)), ({"quota": 2}, (2, 1)), ({}, (3, 5))]
)
def test_workers_and_threads_follow_the_cores_that_may_be_used(machine, limits, expected):
    machine(**limits)
    chosen = make_job()[0].settings
    assert (chosen.workers, chosen.threads) == expected
