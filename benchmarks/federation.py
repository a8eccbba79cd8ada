"""What a round costs over HTTPS on loopback, beside the same round in a simulation.

    python -m benchmarks.federation [--model cnn|resnet18] [--rounds N] [--every 0|1]

The sites hold only a few images, so that the difference is not lost in the noise of training.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from safetensors.numpy import load_file

from benchmarks import markdown

_MUSKOX = [sys.executable, "-m", "muskox"]
SITES = ("a", "b", "c")
WARM_UP = 2  # rounds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.federation", description=__doc__)
    parser.add_argument("--model", choices=["cnn", "resnet18"], default="cnn")
    parser.add_argument("--rounds", type=int, default=20, help="timed rounds, after the warm-up")
    parser.add_argument("--every", type=int, choices=[0, 1], default=1, help="evaluation.every")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be 2 or more")
    settings = {
        "rounds": WARM_UP + options.rounds,
        "device": "cpu",
        "threads": 1,
        "model.name": options.model,
        "model.pretrained": False,
        "model.small_stem": False,
        "objective.name": "fatcc",
        "training.epochs": 1,
        "evaluation.suite": "none",
        "evaluation.every": options.every,
        "privacy.secure_aggregation": False,  # masked_sums times that
    }
    flags = [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]
    with tempfile.TemporaryDirectory(prefix="muskox-benchmark-") as scratch:
        os.environ["MUSKOX_DATA"] = str(root := Path(scratch))  # for the sites' keys and logs
        _write_sites(root)
        train = ["train", "--data", "sites", "--set", "data.split=folders", "--out", "simulation"]
        simulation, simulation_peaks = timed(root, "simulation", [[*train, *flags]])
        federation, peaks = timed(root, "run", commands_for(root, flags))
        first, second = (root / run / "model.safetensors" for run in ("simulation", "run"))
        ours, theirs = load_file(first), load_file(second)
        if not all(np.array_equal(ours[name], theirs[name]) for name in ours):
            raise SystemExit("The two runs ended with different models.")
        size = first.stat().st_size
    print(f"{options.model}, {size / 1e6:.1f} MB; {len(SITES)} sites; {os.cpu_count()} cores.\n")
    rows = [
        ["Simulation", f"{simulation:.3f}", " + ".join(map(markdown.mebibytes, simulation_peaks))],
        ["Federation", f"{federation:.3f}", " + ".join(map(markdown.mebibytes, peaks))],
    ]
    print(markdown.table(["", "Seconds a round", "Peak MiB (coordinator)"], rows))
    print(f"\nOverhead: {federation - simulation:.3f} s a round.")


def _write_sites(root: Path) -> None:
    generator = np.random.default_rng(0)
    for site in SITES:
        for label in ("one", "two"):
            (folder := root / "sites" / site / label).mkdir(parents=True)
            for index, image in enumerate(generator.integers(0, 256, (10, 32, 32, 3), np.uint8)):
                Image.fromarray(image).save(folder / f"{index}.png")


def commands_for(root: Path, flags: list[str]) -> list[list[str]]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    for command in (["init", "--address", address], *(["invite", site] for site in SITES)):
        subprocess.run(
            [*_MUSKOX, "federation", *command], cwd=root, check=True, capture_output=True
        )
    joins = [
        ["federation", "join", f"{s}.invitation", "--data", f"sites/{s}", "--unmasked"]
        for s in SITES
    ]
    return [["federation", "serve", "--out", "run", *flags], *joins]


def timed(root: Path, run: str, commands: list[list[str]]) -> tuple[float, list[int]]:
    """Seconds a round, saving included, and peak bytes of the first command and its children."""
    metrics, log = root / run / "metrics.jsonl", root / f"{run}.log"
    warm: tuple[int, float] | None = None
    peaks: dict[psutil.Process, int] = {}
    with ExitStack() as stack:
        file, processes = stack.enter_context(log.open("wb")), []
        for command in commands:
            process = subprocess.Popen([*_MUSKOX, *command], cwd=root, stdout=file, stderr=file)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        while None in (statuses := [each.poll() for each in processes]) and not any(statuses):
            time.sleep(0.05)
            if warm is None and metrics.exists() and (now := _progress(metrics))[0] >= WARM_UP:
                first = psutil.Process(processes[0].pid)
                warm, peaks = now, dict.fromkeys([first, *first.children()], 0)
            for each in peaks:
                with suppress(psutil.NoSuchProcess):
                    peaks[each] = max(peaks[each], each.memory_info().rss)
    if any(statuses) or warm is None:
        raise SystemExit(f"A command failed:\n{log.read_text()}")
    rounds, ended = _progress(metrics)
    if rounds == warm[0]:
        raise SystemExit("The rounds were over too soon to be timed. Raise --rounds.")
    return (ended - warm[1]) / (rounds - warm[0]), list(peaks.values())


def _progress(metrics: Path) -> tuple[int, float]:
    """The rounds done, and when the last of them was."""
    status = metrics.stat()
    return metrics.read_bytes()[: status.st_size].count(b"\n"), status.st_mtime


if __name__ == "__main__":
    main()
