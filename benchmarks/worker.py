"""One contender's process: `python -m benchmarks.worker ORDER.json RESULT.json`."""

import json
import resource
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks.work import Work


class _LastRoundEnded(Exception):
    """Ends a run before its scoring and its report, which are not measured."""


def main(order_file: Path, result_file: Path) -> None:
    order = json.loads(order_file.read_text())
    train = import_module(f"benchmarks.contenders.{order['module']}").train

    def run(work: Work, *, to_the_end: bool = False) -> list[dict[str, Any]]:
        readings = []

        def on_round() -> None:
            readings.append(_reading(work.device))
            if len(readings) == work.rounds and not to_the_end:
                raise _LastRoundEnded

        with suppress(_LastRoundEnded):
            weights = train(work, on_round)
            tensors = {name: value.contiguous() for name, value in weights.items()}
            save_file(tensors, result_file.with_suffix(".safetensors"))
        return readings

    readings = []
    if order["warm_up"]:
        short = Work(**order["warm_up"])
        run(short)
        readings.append(_reading(short.device))
    readings += run(Work(**order["work"]), to_the_end=order["keep_weights"])
    result_file.write_text(json.dumps(readings))


def _reading(device: str) -> dict[str, Any]:
    on_gpu = device != "cpu"
    if on_gpu:
        torch.cuda.synchronize()
    return {
        "clock": time.monotonic(),  # the same clock in every process
        "cpu_seconds": time.process_time(),
        "rss_bytes": _peak_rss(),
        # Reserved, since a CUDA graph's pool does not count as allocated.
        "gpu_bytes": torch.cuda.max_memory_reserved() if on_gpu else None,
    }


def _peak_rss() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss would start from the peak of the parent process.
    _, _, rest = Path("/proc/self/status").read_text().partition("VmHWM:")
    return int(rest.split()[0]) * 1024


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
