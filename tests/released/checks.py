"""Comparing what today's code gives with what a release gave."""

import math
from pathlib import Path

import pytest

from tests.released.harness import RELEASES, read_json, read_metrics, sketch

QUIET = pytest.mark.filterwarnings("ignore::muskox.MuskoxWarning")


def for_each_release(having):
    return pytest.mark.parametrize("release", [r for r in RELEASES if having in RELEASES[r]])


def for_each_in(section):
    cases = [(r, name) for r, expected in RELEASES.items() for name in expected.get(section, ())]
    return pytest.mark.parametrize(("release", "name"), cases)


def read_bytes(pattern):
    found = {path: path.read_bytes() for path in Path().glob(pattern) if path.is_file()}
    assert found, pattern
    return found


def assert_holds(now, then, tolerance=0.002, where="it"):
    """All that a release gave is still there. There may be more."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, f"{where} has lost {key}"
            assert_holds(now[key], value, tolerance, f"{where}.{key}")
    elif isinstance(then, float) and where.endswith((".epsilon", ".epsilon_ever")):
        # Those releases counted by RDP, whose bound is looser than PRV's.
        assert 0.85 * then <= now <= 1.01 * then, f"{where} is {now}, and was {then}"
    elif isinstance(then, list):
        assert len(now) == len(then), f"{where} has {len(now)} items, and had {len(then)}"
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, tolerance, f"{where}[{index}]")
    elif isinstance(then, float):
        assert now == pytest.approx(then, abs=tolerance), f"{where} is {now}, and was {then}"
    else:
        assert now == then, f"{where} is {now!r}, and was {then!r}"


def assert_ends_as(run, ending):
    assert_holds(read_json(Path(run, "summary.json")), ending["summary"], 0.01, "summary")
    assert_holds(read_metrics(run), ending["metrics"], 0.01, "metrics")
    # Another kind of CPU rounds otherwise, and an attack's signs magnify that. Under differential
    # privacy two endings lie 1.4 times as far apart as each travelled, and a new run 14 times.
    allowed = 3 if ending["summary"].get("privacy", {}).get("epsilon") else 0.05
    share = math.dist(sketch(run), ending["sketch"]) / ending["travelled"]
    assert share <= allowed, f"{run} missed by {share:.3g} of the way that it had left"
