"""DeepFool (Moosavi-Dezfooli et al., 2016): step to the linearised model's nearest boundary."""

import torch
from torch import Tensor

from muskox.attacks.gradient.loop import Network, input_gradient
from muskox.attacks.gradient.norms import Region

_RIVALS, _OVERSHOOT, _STEPS = 9, 1.02, 50


def attack(model: Network, region: Region, y: Tensor) -> Tensor:
    """It ignores eps, so the result may lie outside the region."""
    x = region.x
    attacked, active = x.clone(), torch.arange(len(x), device=x.device)
    others = model(x).scatter(1, y[:, None], -torch.inf)
    rivals = others.topk(min(_RIVALS, others.shape[1] - 1)).indices
    for _ in range(_STEPS):
        nearest = torch.full((len(active),), torch.inf, device=x.device)
        move = torch.zeros_like(attacked[active])
        for rival in rivals[active].T:
            pairs = torch.stack([y[active], rival], 1)
            slope, logits = input_gradient(
                model, attacked[active], pairs, lambda *given: _leads(*given).sum()
            )
            direction = region.direction(slope)
            gap = _leads(logits.detach(), pairs).abs() + 1e-5
            distance = gap / (slope * direction).flatten(1).sum(1)
            closer = distance < nearest
            nearest = torch.where(closer, distance, nearest)
            move[closer] = (direction * distance.view(-1, 1, 1, 1))[closer]
        attacked[active] = (attacked[active] + _OVERSHOOT * move).clamp(0, 1)
        if not len(active := active[model(attacked[active]).argmax(1) == y[active]]):
            break
    return attacked


def _leads(logits: Tensor, pairs: Tensor) -> Tensor:
    """How far the second class of each pair is ahead of the first."""
    return logits.gather(1, pairs).diff()[:, 0]
