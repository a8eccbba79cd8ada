"""The suites against AutoAttack itself: python -m benchmarks.agreement RUN...

Each contender attacks the same first test images of each run. On a busy machine, set
OMP_NUM_THREADS=1, since the times are CPU seconds.
"""

import argparse
import time
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

import muskox
from muskox.config import recipes
from muskox.config.settings import Settings
from muskox.data.pool import View
from muskox.data.request import Request
from muskox.data.sources import open_source
from muskox.data.splits import divide
from muskox.evaluation.runs.scorer import choose_threat
from muskox.store.run_folder import RunFolder

_CONTENDERS = ("AutoAttack", "standard", "quick")


class Case(NamedTuple):
    name: str
    model: nn.Module
    x: Tensor
    y: Tensor
    eps: float


class Masked(nn.Module):
    """The same model, with no gradient through its pixels, or none left after its softmax."""

    def __init__(self, model: nn.Module, *, rounds: bool) -> None:
        super().__init__()
        self.model, self.rounds = model, rounds

    def forward(self, x: Tensor) -> Tensor:
        return self.model((x * 31).round() / 31) if self.rounds else 1000 * self.model(x)


def read_test_images(settings: Settings, view: View, count: int) -> tuple[Tensor, Tensor]:
    pool = open_source(settings.data.source, Request.from_settings(settings)).load(view)
    images = pool.select(divide(pool, settings, settings.clients).test)
    return images.batch(slice(count), torch.device("cpu"))


def open_run(run: Path, count: int) -> Case:
    settings = RunFolder.existing(run).existing_record().settings
    x, y = read_test_images(settings, View.from_settings(settings), count)
    return Case(run.name, muskox.load_model(run), x, y, choose_threat(settings).eps)


def open_lenets(folder: Path, count: int) -> Iterator[Case]:
    """AdverTorch's two models of MNIST. The undefended one has no image left at 0.3."""
    x, y = read_test_images(recipes.load("fatcc-mnist", {}), View(1, (28, 28)), count)
    for kind, eps in (("clntrained", 0.1), ("advtrained", 0.3)):
        layers = OrderedDict(
            conv1=nn.Conv2d(1, 32, 3, padding=1),
            pool1=nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)),
            conv2=nn.Conv2d(32, 64, 3, padding=1),
            pool2=nn.Sequential(nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
            linear1=nn.Linear(7 * 7 * 64, 200),
            relu=nn.ReLU(),
            linear2=nn.Linear(200, 10),
        )
        path, model = folder / f"mnist_lenet5_{kind}.pt", nn.Sequential(layers)
        model.load_state_dict(torch.load(path, "cpu", weights_only=True))
        yield Case(path.stem, model, x, y, eps)


def count_survivors(contender: str, case: Case) -> int:
    _, model, x, y, eps = case
    if contender != "AutoAttack":
        return round(muskox.evaluate(model, x, y, eps=eps, suite=contender).robust * len(x))
    attacked, _ = AutoAttack(model, eps=eps, seed=0).run_standard_evaluation(x, y)
    return int((model(attacked).argmax(1) == y).sum())


def race(case: Case) -> list[str]:
    case.model.eval().requires_grad_(False)
    muskox.evaluate(case.model, case.x[:2], case.y[:2], eps=0, suite="standard")  # compiles
    left, seconds = [], []
    for contender in _CONTENDERS:
        start = time.process_time()
        try:
            left.append(str(count_survivors(contender, case)))
            seconds.append(time.process_time() - start)
        except muskox.MuskoxError:  # as `quick` does to a model with no gradient
            left.append("Refused")
            seconds.append(0)
    ratios = [f"{seconds[0] / each:.1f}x" if each else "" for each in seconds[1:]]
    return [case.name, str(len(case.x)), *left, f"{seconds[0]:.0f}", *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="*")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--masked", action="store_true", help="mask each run's gradients two ways")
    parser.add_argument("--lenets", type=Path, help="AdverTorch's folder trained_models")
    options = parser.parse_args()
    warnings.simplefilter("ignore", muskox.MuskoxWarning)
    cases = [open_run(run, options.images) for run in options.runs]
    if options.masked:
        cases = [
            case._replace(name=f"{case.name}, {way}", model=Masked(case.model, rounds=rounds))
            for case in cases
            for way, rounds in (("on 5-bit pixels", True), ("logits times 1,000", False))
        ]
    if options.lenets:
        cases += open_lenets(options.lenets, options.images)
    header = ["Model", "Images", *(f"Left by {each}" for each in _CONTENDERS)]
    header += ["AutoAttack's seconds", "standard's speed", "quick's speed"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for case in cases:  # row by row, since each takes minutes
        print("|", " | ".join(race(case)), "|", flush=True)


if __name__ == "__main__":
    main()
