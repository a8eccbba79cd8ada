"""Wu et al. (2020): blank patches on a grid find the weak places, and PGD paints the best."""

from itertools import product

import torch
from torch import Tensor

from muskox.attacks.gradient.loop import Network, ascend
from muskox.attacks.gradient.losses import margin, margins
from muskox.attacks.gradient.norms import SPARSE_TRAVEL, Patch

_PLACES_A_SIDE, _FILLS, _STEPS = 9, (0.0, 1.0), 20


def attack(model: Network, patch: Patch, y: Tensor, tries: int, *, has_gradient: bool) -> Tensor:
    x = patch.x
    starts = (
        torch.linspace(0, side - size, _PLACES_A_SIDE).round().long().unique()
        for side, size in zip(x.shape[-2:], patch.sides, strict=True)
    )
    masks = patch.masks_at(*torch.cartesian_prod(*starts).to(x.device).T)
    blanks = [margins(model(x.masked_fill(mask, fill)), y) for mask, fill in product(masks, _FILLS)]
    harm, fills = torch.stack(blanks, 1).view(len(x), len(masks), -1).max(2)
    attacked, active = x.clone(), torch.arange(len(x), device=x.device)
    step = x.new_tensor(SPARSE_TRAVEL / _STEPS)
    for places in harm.topk(min(tries, len(masks))).indices.T:
        mask = masks[places[active]]
        fill = x.new_tensor(_FILLS)[fills[active, places[active]]].view(-1, 1, 1, 1)
        point, labels = torch.where(mask, fill, x[active]), y[active]
        if has_gradient:
            place = Patch(point, patch.eps, mask)
            point = ascend(model, point, labels, margin, place, step, _STEPS, stop_early=True)
        attacked[active] = point
        if not len(active := active[model(point).argmax(1) == labels]):
            break
    return attacked
