"""`python -m benchmarks growth`: how muskox's time and memory follow the size of the work."""

import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import launching, markdown, preparation
from benchmarks.launching import Measurement
from benchmarks.work import Work
from muskox import cpu
from muskox.data.splits import divide
from muskox.methods import schedules

_RECIPE = "fatcc-fashion"
_SKEWED = {"data.dirichlet": 0.05, "data.share": 1, "data.validation": 0}
_SEEDS_TRIED = 300
_HEADER = (
    "Case",
    "Images",
    "Clients",
    "Largest client",
    "Steps a round",
    "Rounds",
    "Seconds a round",
    "Microseconds an image",
    "Peak RSS, MiB",
    "Cores busy",
)
_NOTE = (
    "The CNN on the CPU, in float32. The first round is not timed. Cores busy is CPU time / wall "
    "time / cores. A client's steps follow one another, so one that holds more than a core's "
    "share of the images sets the length of the round."
)


def run(options: Namespace, scratch: Path) -> tuple[str, dict[str, Any]]:
    """The report in Markdown, and the raw figures."""
    images = options.cnn_images or (100 if options.smoke else 6000)
    rounds = 1 + (options.rounds or (1 if options.smoke else 3))
    few, many = (preparation.resized("sample", n, scratch) for n in (images, 10 * images))
    # The clients share the larger set, so that 500 of them still fill their batches.
    cases = {
        "base": (few, {}),
        "10x rounds": (few, {"rounds": 10 * rounds}),
        "10x images": (many, {}),
        "10x images, 10x clients": (many, {"clients": 50}),
        "10x images, 100x clients": (many, {"clients": 500}),
        "unequal clients": (few, _with_largest_client(few, 0.45)),
        "one dominant client": (few, _with_largest_client(few, 0.7)),
    }
    common = {"device": "cpu", "rounds": rounds} | ({"attack.steps": 1} if options.smoke else {})
    rows, figures = [], {}
    for name, (data, changes) in cases.items():
        print(f"Measuring: {name}", file=sys.stderr)
        work = preparation.prepare(_RECIPE, data, common | changes, scratch)
        measured = launching.measure(launching.product("float32"), work)
        rows.append([name, *_cells(work, measured)])
        figures[name] = {"work": asdict(work)} | asdict(measured)
    return f"{markdown.table(_HEADER, rows)}\n\n{_NOTE}", {"growth": figures}


def _with_largest_client(data: str, share: float) -> dict[str, Any]:
    """Settings whose split gives the largest client about that share of the images."""
    settings, pool = preparation.resolve(_RECIPE, data, _SKEWED)

    def miss(seed: int) -> float:
        shards = divide(pool, settings.model_copy(update={"seed": seed}), settings.clients).shards
        return abs(max(map(len, shards)) / sum(map(len, shards)) - share)

    return _SKEWED | {"seed": min(range(_SEEDS_TRIED), key=miss)}


def _cells(work: Work, measured: Measurement) -> list[str]:
    seconds = median(measured.round_seconds)
    steps = sum(len(schedules.batch_sizes(size, work.batch_size)) for size in work.shard_sizes)
    return [
        f"{work.images:,}",
        f"{len(work.shard_sizes)}",
        f"{max(work.shard_sizes) / work.images:.1%}",
        f"{steps:,}",
        f"{work.rounds}",
        f"{seconds:.3f}",
        f"{seconds / work.images * 1e6:,.0f}",
        markdown.mebibytes(measured.rss_bytes),
        f"{measured.cpu_seconds / sum(measured.round_seconds) / cpu.cores():.0%}",
    ]
