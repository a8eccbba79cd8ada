"""The adviser: a frozen pretrained backbone with a linear head. It is accurate, and not robust."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from muskox import rng
from muskox.models import timm_models
from muskox.state import Tensors

_SIDE = 140  # of a square with the area that it sees: 100 of DINOv2's patches


class Adviser(nn.Module):
    """Float images [N,C,H,W] in [0, 1] to logits."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str, shape: Sequence[int], classes: int, file: str | None = None
    ) -> None:
        """Without the `file` of its published weights, they are for `load_backbone` to fill."""
        super().__init__()
        scale, patch = _SIDE / math.sqrt(shape[1] * shape[2]), timm_models.patch(name)
        self._size = [max(1, round(side * scale / patch)) * patch for side in shape[1:]]
        self._is_reduced = False
        with rng.fork(0):
            self.backbone: Any = timm_models.build_backbone(name, self._size, file).eval()
            mean, std = timm_models.normalisation(name) or ([0.5], [0.25])
            self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
            self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)
            self.requires_grad_(False)
            self.feature_count = self.features(torch.zeros(1, *shape)).shape[1]
            self.head = nn.Linear(self.feature_count, classes)
        self.requires_grad_(False).eval()
        if file:  # so that it is the same wherever its stored weights are loaded
            self.load_backbone(self.backbone_weights())

    def backbone_weights(self) -> Tensors:
        """As they are stored and sent: in float16, at half the size."""
        weights = self.backbone.state_dict()
        return {k: v.half() if v.is_floating_point() else v for k, v in weights.items()}

    def load_backbone(self, weights: Tensors) -> None:
        self.backbone.load_state_dict(weights)

    def reduce(self) -> "Adviser":
        """For the unknown check: a ViT's class token, at half the side and two thirds of the depth.

        That takes a sixth of the time, and tells foreign pictures as well. It shares the weights,
        and does not see padding, which would make any picture of another shape look foreign.
        """
        from timm.models import VisionTransformer

        vit = self.backbone
        if isinstance(vit, VisionTransformer) and vit.has_class_token:
            depth, patch = math.ceil(2 * len(vit.blocks) / 3), vit.patch_embed.patch_size[0]
            small = copy.deepcopy(self, {id(vit.blocks): vit.blocks[:depth]})
            small._size = [max(1, side // patch // 2) * patch for side in self._size]
            small.backbone.set_input_size(small._size)
        else:
            small = copy.deepcopy(self, {id(vit): vit})
        small._is_reduced = True
        small.feature_count //= 2 if getattr(vit, "num_prefix_tokens", 0) else 1
        return small.requires_grad_(False).eval()

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(x))
        return logits

    def features(self, x: Tensor) -> Tensor:
        """Of unit length, so that no image counts for more than another in a sum."""
        if self._is_reduced:
            rows = _weigh_inside_bars(x.sum((1, 3)), self._size[0])
            x = rows @ x @ _weigh_inside_bars(x.sum((1, 2)), self._size[1]).mT
        else:
            shrinks = self._size[0] < x.shape[2]
            x = functional.interpolate(x, self._size, mode="bilinear", antialias=shrinks)
        found = self.backbone.forward_features((x.expand(-1, 3, -1, -1) - self.mean) / self.std)
        if prefix := getattr(self.backbone, "num_prefix_tokens", 0):  # a ViT's class token is first
            parts = [found[:, 0]] if self._is_reduced else [found[:, 0], found[:, prefix:].mean(1)]
        else:
            parts = [self.backbone.forward_head(found, pre_logits=True)]
        joined = torch.cat([functional.normalize(part.float()) for part in parts], 1)
        return joined / math.sqrt(len(parts))


def _weigh_inside_bars(lines: Tensor, count: int) -> Tensor:
    """[N,1,count,L] weights that resample L lines of these sums, less black bars at both ends."""
    length, seen = lines.shape[1], (lines > 0).float().cumsum(1)[:, None, None]
    before, after = ((seen == end).float().sum(3, keepdim=True) for end in (0, seen[..., -1:]))
    bar = torch.minimum(before + 1, after - 1).clamp(max=(length - 1) // 2)  # padding may be odd
    step = (length - 2 * bar) / count
    old, new = (torch.arange(size, device=lines.device) + 0.5 for size in (length, count))
    weights = (1 - (old - bar - new[:, None] * step).abs() / step.clamp(min=1)).clamp(min=0)
    weights = weights * ((old > bar) & (old < length - bar))
    return weights / weights.sum(3, keepdim=True)
