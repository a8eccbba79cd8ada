"""How long the command line takes to answer when it has nothing to train."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks import markdown

_MISSPELT = "attack.stpes"


def measure(repeats: int, scratch: Path) -> dict[str, list[float]]:
    return {
        " ".join(["muskox", *arguments]): [
            _seconds(arguments, expected, scratch) for _ in range(repeats)
        ]
        for arguments, expected in (
            (["--help"], "train"),
            (["train", "--set", f"{_MISSPELT}=3"], _MISSPELT),
        )
    }


def table(times: dict[str, list[float]]) -> str:
    return markdown.table(
        ["Command", "Seconds", "Min to max"],
        [
            [f"`{command}`", f"{median(each):.2f}", f"{min(each):.2f} to {max(each):.2f}"]
            for command, each in times.items()
        ],
    )


def _seconds(arguments: list[str], expected: str, scratch: Path) -> float:
    command = [sys.executable, "-m", "muskox", *arguments]
    started = time.perf_counter()
    result = subprocess.run(command, cwd=scratch, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - started
    output = result.stdout + result.stderr
    if expected not in output or "Traceback" in output:
        raise RuntimeError(f"muskox {' '.join(arguments)} gave an unexpected answer:\n{output}")
    return seconds
