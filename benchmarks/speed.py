"""`python -m benchmarks`: which races run, at what size, and what is printed beside them."""

from argparse import Namespace
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks import arithmetic, launching, preparation, races, startup
from benchmarks.launching import Contender
from benchmarks.work import Work
from muskox import cpu, machine


@dataclass(frozen=True)
class _Size:
    images: int | None  # None is the whole embedded sample
    rounds: int  # that are timed
    repeats: int
    warm_up_images: int | None = None  # where a whole round is too long to spend on warming up


_SIZES = {
    ("cnn", "cpu"): _Size(None, rounds=3, repeats=3),
    ("resnet", "cpu"): _Size(640, rounds=1, repeats=2, warm_up_images=20),
    ("cnn", "cuda"): _Size(None, rounds=5, repeats=3),
    ("resnet", "cuda"): _Size(10_000, rounds=2, repeats=3),
}
_SMOKE_SIZES = {"cnn": _Size(200, 1, 1), "resnet": _Size(10, 1, 1, warm_up_images=10)}
_RECIPES = {"cnn": "fatcc-fashion", "resnet": "fatcc-cifar10"}
_MODELS = {"cnn": "CNN", "resnet": "ResNet-18"}
_DEVICES = {"cpu": "CPU", "cuda": "GPU"}


def run(options: Namespace, scratch: Path) -> tuple[str, dict[str, Any]]:
    """The report in Markdown, and the raw figures."""
    results, notes, rates = [], [], {}
    for device in options.devices:
        if device == "cuda" and not torch.cuda.is_available():
            results += [races.Race(f"{_MODELS[name]}, GPU", []) for name in options.works]
            continue
        rates[device] = {
            precision: arithmetic.matmul_rate(device, precision, 0 if options.smoke else 1)
            for precision in _precisions(device)
        }
        listed = (f"{rate / 1e9:,.0f} GFLOP/s in {name}" for name, rate in rates[device].items())
        notes.append(f"Matrix-multiply rate of the whole {_DEVICES[device]}: {', '.join(listed)}.")
        for name in options.works:
            race, note = _race(name, device, options, scratch)
            results.append(race)
            notes.append(note)
    if not find_spec("pfl"):
        notes.append("pfl is not installed, so it was not measured. `make bench` installs it.")
    commands = startup.measure(1 if options.smoke else 7, scratch)
    parts = [
        races.table(results),
        "\n".join(f"- {note}" for note in notes),
        startup.table(commands),
    ]
    figures = {"races": list(map(asdict, results)), "matmul_flops": rates, "commands": commands}
    return "\n\n".join(parts), figures


def _race(name: str, device: str, options: Namespace, scratch: Path) -> tuple[races.Race, str]:
    size = _SMOKE_SIZES[name] if options.smoke else _SIZES[name, device]
    asked = {"images": getattr(options, f"{name}_images")}
    asked |= {"rounds": options.rounds, "repeats": options.repeats}
    size = replace(size, **{key: value for key, value in asked.items() if value})
    source = "sample" if name == "cnn" else options.cifar

    def prepared(images: int | None, rounds: int) -> Work:
        if images is None:
            data = source
        elif source:
            data = preparation.resized(source, images, scratch)
        else:
            data = preparation.cifar_shaped(images, scratch)
        changes = {"device": device, "rounds": rounds}
        changes |= {"attack.steps": 1} if options.smoke else {}
        return preparation.prepare(_RECIPES[name], data, changes, scratch)

    warm_up = prepared(size.warm_up_images, 1) if size.warm_up_images else None
    work = prepared(size.images, size.rounds + (warm_up is None))
    label = f"{_MODELS[name]}, {_DEVICES[device]}"
    title = f"{label}, {work.images:,} {'images' if source else 'random images'}"
    race = races.run(title, _contenders(work, options.pfl_processes), work, warm_up, size.repeats)
    warming = (
        f"a run on {warm_up.images} images, so the first timed round includes setting up a run"
        if warm_up
        else "the first round"
    )
    return race, (
        f"{label}: clients of {', '.join(map(str, work.shard_sizes))} images, PGD-{work.steps}, "
        f"{race.round_flops / 1e9:,.1f} GFLOP a round. Repeats: {size.repeats}. Timed rounds in "
        f"each: {size.rounds}. Warm-up is start-up and {warming}."
    )


def _contenders(work: Work, pfl_processes: list[int] | None) -> list[Contender]:
    clients = len(work.shard_sizes)
    # On a GPU pfl joins its processes with NCCL, which takes one process for each GPU.
    counts = (pfl_processes or [cpu.cores()]) if work.device == "cpu" else [1]
    counts = sorted({min(count, clients) for count in counts}) if find_spec("pfl") else []
    return [
        launching.plain_loop(),
        *(launching.tuned_loop(compiled=each) for each in (False, True) if work.model != "cnn"),
        *map(launching.pfl_research, counts),
        launching.product("auto"),
    ]


def _precisions(device: str) -> list[str]:
    return ["float32", "bfloat16"] if machine.has_bfloat16(torch.device(device)) else ["float32"]
