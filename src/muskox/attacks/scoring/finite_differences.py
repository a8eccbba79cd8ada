"""An attack for models without a gradient, which measures the slope by changing pixels.

Square never changes fewer than 2x2 pixels at once, so it leaves such a model looking more robust
than it is. This attack finds a linear model's worst case exactly.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from muskox.attacks.gradient.loop import Network
from muskox.attacks.gradient.losses import margins
from muskox.attacks.gradient.norms import Region

_MOST_CELLS = 3072  # larger images are probed in square cells
_RIVALS = 9
_ROUNDS = 4
_STRIDES = (2.0, 1.0, 0.5)  # in eps; the first reaches any corner from anywhere


@torch.no_grad()
def attack(model: Network, region: Region, y: Tensor, batch_size: int) -> Tensor:
    each = torch.arange(len(y), device=y.device).split(1)
    return torch.cat([_attack_one(model, region.take(row), y[row], batch_size) for row in each])


def _attack_one(model: Network, region: Region, y: Tensor, batch_size: int) -> Tensor:
    best, logits, eps = region.x, model(region.x), float(region.eps)
    for _ in range(_ROUNDS):
        rivals = logits[0].scatter(0, y, -torch.inf).topk(min(_RIVALS, logits.shape[1] - 1)).indices
        slopes = _slopes(model, best, logits, eps, batch_size, torch.cat([y, rivals]))
        towards = region.direction(slopes[1:] - slopes[:1])
        tried = torch.cat([best + stride * eps * towards for stride in _STRIDES])
        tried = region.project(tried)
        answers = torch.cat([model(part) for part in tried.split(batch_size)])
        lead, winner = margins(answers, y.expand(len(tried))).max(0)
        if lead <= margins(logits, y):
            break
        best, logits = tried[winner][None], answers[winner][None]
        if lead > 0:
            break
    return best


def _slopes(
    model: Network, x: Tensor, logits: Tensor, eps: float, batch_size: int, classes: Tensor
) -> Tensor:
    """[classes,C,H,W]: each logit's change when one cell moves."""
    _, channels, height, width = x.shape
    side = math.ceil(math.sqrt(x.numel() / _MOST_CELLS))
    grid = (channels, math.ceil(height / side), math.ceil(width / side))

    def spread(cells: Tensor) -> Tensor:
        return functional.interpolate(cells.view(-1, *grid), (height, width))

    # A long probe steps over the flat stretches of a model that rounds its input.
    reach = min(0.5, max(eps, 2 / 255))
    # Apple's GPUs pool only by whole factors.
    grey = functional.adaptive_avg_pool2d(x.cpu(), grid[1:]).flatten().to(x.device)
    moves = torch.where(grey < 0.5, reach, -reach)
    slopes = []
    for cells in torch.arange(len(moves), device=x.device).split(batch_size):
        probes = functional.one_hot(cells, len(moves)) * moves
        answers = model((x + spread(probes)).clamp(0, 1))
        slopes.append((answers - logits)[:, classes] / moves[cells, None])
    return spread(torch.cat(slopes).T.contiguous())
