"""Catches a tensor on the wrong device, on a machine that has no GPU."""

import os
import subprocess
import sys
from pathlib import Path


def test_training_and_scoring_keep_to_one_device(tmp_path):
    cases = Path(__file__).with_name("second_device_cases.py")
    options = ["-q", "--tb=short", "-n0", "-pno:cacheprovider", f"--basetemp={tmp_path / 'cases'}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", cases, *options],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},  # the count of threads changes the last bits
    )
    assert done.returncode == 0, done.stdout + done.stderr
