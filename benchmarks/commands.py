"""`python -m benchmarks commands`: each command and call, beside the least that its job needs.

Each runs in a new process, on a small input and on one ten times as large. What a job needs is a
few lines in `needs.py` that do the bare work with the usual library.
"""

import shlex
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import markdown

_TRAIN = "train --data images.npz --out run --set rounds=2 --set evaluation.suite=none"
_SETTINGS = {"rounds": 2, "evaluation.suite": "none"}
_ARRAYS = "import muskox, numpy; d = numpy.load('images.npz'); x, y = d['x_test'], d['y_test']"
# A name, muskox's arguments or a line of Python, and the function of `needs.py`. Order matters.
_CASES = [
    ("data", "data photos --out sheet.png", "decode"),
    ("train", _TRAIN, "train"),
    ("train, on a finished run", _TRAIN, "read"),
    ("evaluate", "evaluate run --set evaluation.attacks=pgd --samples 10000", "attack"),
    ("report", "report run --out report.html", "draw"),
    ("export", "export run --out model.onnx", "export"),
    ("predict, from ONNX", "predict model.onnx photos", "predict_from_onnx"),
    ("predict, from a run", "predict run photos", "predict"),
    ("sweep --list", "sweep grid.toml --list", "list_grid"),
    ("presets", "presets", "read"),
    ("leaderboard", "leaderboard", "read"),
    ("federation init", "federation init --address 127.0.0.1", "make_key"),
    ("federation invite", "federation invite site", "make_key"),
    ("federation status", "federation status", "read"),
    ("muskox.open_run", "import muskox; muskox.open_run('run')", "read"),
    ("muskox.load_model", "import muskox; muskox.load_model('run')", "load"),
    (
        "muskox.evaluate",
        f"{_ARRAYS}; muskox.evaluate(muskox.load_model('run'), x, y, eps=0.1, attacks=['pgd'])",
        "attack",
    ),
    (
        "muskox.train",
        f"{_ARRAYS}; muskox.train(data=dict(d), settings={_SETTINGS})",
        "train",
    ),
]
# A process inherits its parent's peak of memory, so a small one goes between.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)
"""
_HEADER = ("Job", "Input", "CPU seconds", "It needs", "Ratio", "Peak MiB", "It needs")


def run(options: Namespace, scratch: Path) -> tuple[str, dict[str, Any]]:
    """The report in Markdown, and the raw figures."""
    figures, needs = [], str(Path(__file__).with_name("needs.py"))
    for name, size in (("small", 10),) if options.smoke else (("small", 100), ("10x", 1000)):
        _write_inputs(folder := scratch / name, size)
        for job, line, need in _CASES:
            print(f"Measuring: {job}, {name}", file=sys.stderr)
            ours = (
                ["-c", line] if line.startswith("import") else ["-m", "muskox", *shlex.split(line)]
            )
            seconds, peaks = zip(
                _measure(ours, folder), _measure([needs, need], folder), strict=True
            )
            figures.append((job, name, *seconds, *peaks))
    figures.sort(key=lambda row: row[3] / row[2])
    rows = [
        [
            job,
            name,
            f"{ours:.2f}",
            f"{least:.2f}",
            f"{ours / least:.1f}",
            *map(markdown.mebibytes, peaks),
        ]
        for job, name, ours, least, *peaks in figures
    ]
    return markdown.table(_HEADER, rows), {"commands": figures}


def _write_inputs(folder: Path, size: int) -> None:
    """So many photos, ten times as many small images to train on, and a grid of as many runs."""
    generator = np.random.default_rng(0)
    for index in range(size):
        (path := folder / "photos" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(generator.integers(0, 256, (12, 16, 3), np.uint8))
        coarse.resize((512, 384), Image.Resampling.BICUBIC).save(path / f"{index}.jpg")
    y = np.arange(12 * size) % 10
    x = generator.integers(0, 100, (len(y), 28, 28), np.uint8)
    x[np.arange(len(y)), 2 * y + 4] = 255
    parts = {"train": slice(10 * size), "test": slice(10 * size, None)}
    np.savez(
        folder / "images.npz",
        **{
            f"{name}_{part}": v[rows]
            for name, v in (("x", x), ("y", y))
            for part, rows in parts.items()
        },
    )
    grid = (
        f"training.lr = {[k / 100 for k in range(1, 11)]}\nrounds = {[*range(1, size // 10 + 1)]}"
    )
    (folder / "grid.toml").write_text(f'preset = "fatcc-fashion"\nseeds = 9\n[grid]\n{grid}\n')


def _measure(arguments: list[str], folder: Path) -> tuple[float, int]:
    """CPU seconds, and the peak of its memory in bytes."""
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{shlex.join(arguments)} failed:\n{done.stderr}")
    seconds, peak = done.stdout.split()
    return float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024)
