"""A round of the photo recipe, against the best PyTorch loop: python -m benchmarks.photo_round

Both train the same network on as many random images, in turns. The loop pools the clients' images,
saves no checkpoint and does not augment, all of which favours it.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch.nn import functional

import muskox
from benchmarks.contenders.tuned_loop import Tuned
from muskox import machine, memory
from muskox.training.muon import orthogonalise

_IMAGES, _IN_A_ROUND, _BATCH, _SIZE, _CLASSES = 450, 150, 30, (148, 111), 6
_SETTINGS = {
    "model.pretrained": False,
    "model.enlarge": 0.531,  # as the recipe picks for TrashNet, whose rounds also have 150 images
    "model.adviser": "none",
    "training.fraction": _IN_A_ROUND / _IMAGES,
    "training.flip": True,
    "attack.ramp": 0,
    "data.validation": 0,
    "evaluation.suite": "none",
    "evaluation.every": 0,
    "evaluation.samples": 1,
}


def time_muskox(data: Path, rounds: int) -> tuple[float, torch.nn.Module]:
    clocks = []
    run = muskox.train(
        "photos",
        data=data,
        out=Path(tempfile.mkdtemp(dir=data.parent)) / "run",
        settings=_SETTINGS | {"rounds": rounds + 1},
        on_round=lambda _: clocks.append(time.perf_counter()),
        progress=False,
    )
    return median(b - a for a, b in pairwise(clocks)), muskox.load_model(run)


def make_loop(model: torch.nn.Module, compiled: bool) -> Callable[[], None]:
    tuned, eps = Tuned(model, compiled), 4.5 / 255
    pixels, labels = torch.rand(_IN_A_ROUND, 3, *_SIZE), torch.randint(_CLASSES, [_IN_A_ROUND])
    parameters = list(tuned.train().parameters())
    matrices = [p for p in parameters if p.ndim == 2]
    # PyTorch's Muon has only bfloat16, which would slow the loop where that is emulated.
    is_native = machine.has_bfloat16(torch.device("cpu"))
    optimizers = (
        torch.optim.Muon(matrices) if is_native else torch.optim.SGD(matrices, 1e-3, 0.8),
        torch.optim.AdamW([p for p in parameters if p.ndim != 2], fused=True),
    )

    def train_a_round() -> None:
        for x, y in zip(pixels.split(_BATCH), labels.split(_BATCH), strict=True):
            point = (x + torch.empty_like(x).uniform_(-2 * eps, 2 * eps)).clamp_(0, 1)
            loss = functional.cross_entropy(tuned.eval()(point.requires_grad_()), y)
            point = point.detach().add(torch.autograd.grad(loss, point)[0].sign(), alpha=eps)
            functional.cross_entropy(tuned.train()(point.clamp_(0, 1)), y).backward()
        for matrix in () if is_native else matrices:
            wide = matrix.grad.T if len(matrix) > matrix.shape[1] else matrix.grad
            wide.copy_(orthogonalise(wide))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return train_a_round


@memory.keeping()
def time_loop(train_a_round: Callable[[], None], rounds: int) -> float:
    clocks = []
    for _ in range(rounds + 1):
        train_a_round()
        clocks.append(time.perf_counter())
    return median(b - a for a, b in pairwise(clocks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=2)
    options, loops = parser.parse_args(), {}
    pixels = np.random.default_rng(0).integers(0, 256, (_IMAGES + 12, *_SIZE, 3), np.uint8)
    x, y = (np.split(each, [_IMAGES]) for each in (pixels, np.arange(len(pixels)) % _CLASSES))
    print("| muskox, seconds a round | Tuned PyTorch | Compiled | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="muskox-benchmark-") as scratch:
        data = Path(scratch) / "photos.npz"
        np.savez(data, x_train=x[0], y_train=y[0], x_test=x[1], y_test=y[1])
        for _ in range(options.repeats):
            ours, model = time_muskox(data, options.rounds)
            loops = loops or {compiled: make_loop(model, compiled) for compiled in (False, True)}
            eager, compiled = (time_loop(loop, options.rounds) for loop in loops.values())
            ratio = min(eager, compiled) / ours
            print(f"| {ours:.2f} | {eager:.2f} | {compiled:.2f} | {ratio:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
