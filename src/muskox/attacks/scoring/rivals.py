"""A short attack on the margin, aimed at each of the likeliest wrong classes in turn.

The idea is the MM attack's (Gao et al., 2022). It does not stop at the first wrong answer, so it
also shows how near the other images are to one.
"""

import math

import torch
from torch import Tensor

from muskox.attacks.gradient.loop import Network, input_gradient
from muskox.attacks.gradient.losses import margins
from muskox.attacks.scoring.threat import Threat

_RIVALS, _STEPS = 3, 10
_CLEARLY_WRONG = 0.1  # a margin that rounding, as bfloat16's, cannot undo


def attack(model: Network, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    logits, best = model(x), x.clone()
    worst, count = margins(logits, y), min(_RIVALS, logits.shape[1] - 1)
    rivals = logits.scatter(1, y[:, None], -torch.inf).topk(count).indices
    steps = _STEPS * (2 if count == 1 else 1)
    for turn, rival in enumerate(rivals.T):
        rows = (worst < _CLEARLY_WRONG if turn else torch.ones_like(y)).nonzero()[:, 0]
        if not len(rows):
            break
        point, pairs = x[rows], torch.stack([rival, y], 1)[rows]
        region = threat.around(point)
        for step in range(steps):
            size = x.new_tensor(threat.eps * (1 + math.cos(math.pi * step / steps)) / 2)
            point = region.move(point, input_gradient(model, point, pairs, _lead)[0], size)
        is_worse = (found := margins(model(point), y[rows])) > worst[rows]
        best[rows[is_worse]], worst[rows[is_worse]] = point[is_worse], found[is_worse]
    return best


def _lead(logits: Tensor, pairs: Tensor) -> Tensor:
    both = logits.gather(1, pairs)
    return (both[:, 0] - both[:, 1]).sum()
