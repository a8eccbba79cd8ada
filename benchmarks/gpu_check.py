"""`make gpu-check`: the GPU's tests, its benchmark, and a short run of each robust preset.

Each part has a time limit, so the whole ends within 9 minutes. It needs no network.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import muskox
from benchmarks import preparation
from muskox.config import recipes

SECONDS = {"tests": 120, "benchmark": 280, "presets": 130}
# Other files import extras that a borrowed machine may lack.
_GPU_TESTS = ("tests/training/test_backends.py", "tests/training/test_optimizers.py")
_SHORT = {
    "rounds": 3,
    "data.share": 1,
    "model.pretrained": False,
    "evaluation.samples": 16,
    "evaluation.every": 1,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/gpu-check.json"))
    parser.add_argument("--presets", type=Path, help=argparse.SUPPRESS)  # that part's own process
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no CUDA device here, so nothing was checked.")
    if options.presets:
        options.presets.write_text(json.dumps(short_runs("cuda", options.presets.parent, 1000)))
        return
    found: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    commands = {
        "tests": lambda _: ["pytest", "-q", "-m", "gpu", *_GPU_TESTS],
        "benchmark": lambda file: [
            *("benchmarks", "--devices", "cuda", "--repeats", "1", "--rounds", "5"),
            *("--resnet-images", "2560", "--json", file),
        ],
        "presets": lambda file: ["benchmarks.gpu_check", "--presets", file],
    }
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name, command in commands.items():
        with tempfile.TemporaryDirectory(prefix="muskox-gpu-check-") as scratch:
            file = Path(scratch, "figures.json")
            found[name] = part(command(file), file, SECONDS[name])
        options.out.write_text(json.dumps(found, indent=2) + "\n")
        print(f"{name}: {found[name]['status']} in {found[name]['seconds']} s")
    raise SystemExit(any(found[name]["status"] != "passed" for name in commands))


def part(module: list[Any], figures: Path, limit: float) -> dict[str, Any]:
    started = time.monotonic()
    try:
        done = subprocess.run(
            [sys.executable, "-m", *module], capture_output=True, text=True, timeout=limit
        )
        status = "failed" if done.returncode else "passed"
        output = (done.stdout + done.stderr)[-6000:] if done.returncode else ""
    except subprocess.TimeoutExpired:
        status, output = "out of time", ""
    return {
        "status": status,
        "seconds": round(time.monotonic() - started),
        "output": output,
        "figures": json.loads(figures.read_text()) if figures.exists() else None,
    }


def short_runs(device: str, scratch: Path, images: int, **changes: Any) -> dict[str, Any]:
    """From random weights, and for colour on noise: they show that a preset runs, and how fast."""
    grey = preparation.resized("sample", images, scratch)
    colour, found = preparation.cifar_shaped(images, scratch), {}
    for name in ("robust-cifar10", "robust-faces", "robust-fashion", "robust-mnist"):
        run = muskox.train(
            name,
            data=grey if "mnist" in recipes.load(name).data.source else colour,
            out=scratch / name,
            settings=_SHORT | {"device": device} | changes,
            progress=False,
        )
        lines = [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]
        found[name] = {key: [line[key] for line in lines] for key in ("loss", "seconds")}
    return found


if __name__ == "__main__":
    main()
