"""A short attack on the margin: one step at each of the likeliest wrong classes, then more at the
one that came nearest.

The idea is the MM attack's (Gao et al., 2022). It does not stop at the first wrong answer, so it
also shows how near the other images are to one.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from muskox.attacks.gradient.loop import Network, input_gradient
from muskox.attacks.gradient.losses import margins
from muskox.attacks.scoring.threat import Threat

_RIVALS = 3
# In eps. A step of two takes a pixel from one side of the ball to the other.
_STRIDES = (2, 1.5, 1, 0.5, 0.25)
_RESTARTS = (0, 0, 0, 1, 1, 2, 3)  # the rival that each aims at, from the likeliest


def attack(model: Network, x: Tensor, y: Tensor, threat: Threat, steps: int | None) -> Tensor:
    """With `steps`, the images that are left get restarts of that length, from random points."""
    logits, region, every = model(x), threat.around(x), torch.arange(len(x), device=x.device)
    best, worst = x.clone(), margins(logits, y)
    rivals = logits.scatter(1, y[:, None], -torch.inf).argsort(descending=True).T[:-1]

    def keep_if_worse(rows: Tensor, point: Tensor, found: Tensor) -> Tensor:
        is_worse = (margin := margins(found, y[rows])) > worst[rows]
        best[rows[is_worse]], worst[rows[is_worse]] = point[is_worse], margin[is_worse]
        return found

    def walk(rows: Tensor, point: Tensor, rival: Tensor, strides: Iterable[float]) -> Tensor:
        ball, pairs = region.take(rows), torch.stack([rival, y[rows]], 1)
        for stride in strides:
            gradient, found = input_gradient(model, point, pairs, _sum_leads)
            keep_if_worse(rows, point, found.detach())
            point = ball.move(point, gradient, x.new_tensor(stride * threat.eps))
        return point

    likeliest = rivals[:_RIVALS]
    starts = torch.stack([walk(every, x, rival, [1]) for rival in likeliest])
    reached = torch.stack([keep_if_worse(every, point, model(point)) for point in starts])
    nearest = (reached.gather(2, likeliest[..., None])[..., 0] - reached[:, every, y]).argmax(0)
    point = walk(every, starts[nearest, every], likeliest[nearest, every], _STRIDES)
    keep_if_worse(every, point, model(point))
    for rank in _RESTARTS:
        if not steps or not len(left := every[worst <= 0]):
            break
        strides = (1 + math.cos(math.pi * step / steps) for step in range(steps))
        start, rival = region.take(left).random_start(), rivals[rank % len(rivals), left]
        point = walk(left, start, rival, strides)
        keep_if_worse(left, point, model(point))
    return best


def _sum_leads(logits: Tensor, pairs: Tensor) -> Tensor:
    both = logits.gather(1, pairs)
    return (both[:, 0] - both[:, 1]).sum()
