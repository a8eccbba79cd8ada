import pytest

from muskox.sweep import runner
from tests.support.sweeps import OUT, plan, run_in_process


@pytest.fixture
def sweep(monkeypatch):
    """Runs a sweep file with these values, in this process."""
    run_in_process(monkeypatch)
    return lambda *given, **request: runner.run(plan(*given, **request), OUT)
