"""AutoAttack's parts, from `pyautoattack`. It reseeds the global generator: callers restore it."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import pyautoattack
import torch
from pyautoattack import autopgd_base, fab_base, square
from torch import Tensor
from torch.nn import functional

from muskox import extras, rng
from muskox.attacks.gradient.loop import Network
from muskox.attacks.scoring.square import search_squares
from muskox.attacks.scoring.threat import Threat

TARGETS = 9
_DLR_CLASSES = 4  # the targeted DLR loss reads the four largest logits
_RESEEDING_MODULES = (autopgd_base, fab_base, square)

# The evaluator makes the library's checks itself, and words them for its users.
_quiet = logging.Logger("pyautoattack", logging.ERROR)


def attack(
    name: str,
    model: Network,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    classes: int,
    seed: int,
    budget: int | None,
) -> Tensor:
    """One part of AutoAttack, as it is standard. `budget` changes its queries or its targets."""
    if name == "apgd-t" and classes < _DLR_CLASSES:
        model = _padded(model, classes)
    norm = {"linf": "Linf", "l2": "L2"}[threat.norm]
    parts = pyautoattack.AutoAttack(model, eps=threat.eps, norm=norm, seed=seed, device=x.device)
    part: Any
    if name == "apgd-ce":
        part = parts.apgd
    elif name in {"apgd-t", "fab-t"}:
        part = parts.apgd_targeted if name == "apgd-t" else parts.fab
        part.targeted, part.n_target_classes = True, min(budget or TARGETS, classes - 1)
    else:
        part = parts.square
        part.loss = "ce" if name == "square-ce" else "margin"
        if budget is not None and budget != part.n_queries:
            part.n_queries, part.rescale_schedule = budget, True
        if threat.norm == "linf":
            part.attack_single_run = partial(search_squares, part)
    part.logger = _quiet
    with (
        torch.no_grad(),
        _seeding_only(x.device),
        _faster_fab() if name == "fab-t" else nullcontext(),
    ):
        if name.startswith("square") and threat.norm == "l2":
            return _on_tileable_canvas(part, model, x, y)
        attacked: Tensor = part.perturb(x.contiguous(), y)
    return attacked.detach()


def _faster_fab() -> AbstractContextManager[object]:
    kernel = extras.import_kernels(f"{__package__}.fab_projection")
    return patch.object(fab_base, "projection_linf", kernel.project) if kernel else nullcontext()


class _OneDeviceTorch:
    """`torch`, except that seeding reaches only the CPU and one device."""

    def __init__(self, device: torch.device) -> None:
        self.random = SimpleNamespace(manual_seed=lambda seed: rng.reseed(seed, device))
        self.cuda = SimpleNamespace(random=self.random)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


@contextmanager
def _seeding_only(device: torch.device) -> Iterator[None]:
    """The library seeds every GPU. Saving their states instead would start CUDA on a CPU run."""
    for module in _RESEEDING_MODULES:
        module.torch = _OneDeviceTorch(device)
    try:
        yield
    finally:
        for module in _RESEEDING_MODULES:
            module.torch = torch


def _on_tileable_canvas(part: Any, model: Network, x: Tensor, y: Tensor) -> Tensor:
    """L2 Square starts from a grid of tiles, and crashes where one crosses the image's edge.

    Such images get the few rows and columns that the grid needs, which the model never sees.
    """
    height, width = x.shape[2:]
    rows = next(rows for rows in count(max(5, height)) if _is_tileable(rows, rows))
    columns = next(columns for columns in count(width) if _is_tileable(rows, columns))
    part.predict = lambda canvas: model(canvas[..., :height, :width].contiguous())
    canvas = functional.pad(x, (0, columns - width, 0, rows - height), value=0.5)
    attacked: Tensor = part.perturb(canvas.contiguous(), y)
    return attacked[..., :height, :width].contiguous()


def _is_tileable(height: int, width: int) -> bool:
    tile, margin = height // 5, height % 5 // 2
    return tile == 1 or width % tile >= margin


def _padded(model: Network, classes: int) -> Network:
    """Classes that never win. They turn the DLR loss into a plain margin."""

    def logits(x: Tensor) -> Tensor:
        real = model(x)
        floor = real.mean(1, keepdim=True) - 1e4
        return torch.cat([real, floor.expand(-1, _DLR_CLASSES - classes)], 1)

    return logits
