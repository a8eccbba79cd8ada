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

        That takes a sixth of the time, and tells foreign pictures as well. It shares the weights.
        """
        from timm.models import VisionTransformer

        vit = self.backbone
        if not isinstance(vit, VisionTransformer) or not vit.has_class_token:
            return self
        small = copy.deepcopy(self, {id(vit.blocks): vit.blocks[: -(-2 * len(vit.blocks) // 3)]})
        patch = vit.patch_embed.patch_size[0]
        small._size = [max(1, side // patch // 2) * patch for side in self._size]
        small._is_reduced, small.feature_count = True, vit.num_features
        small.backbone.set_input_size(small._size)
        return small.requires_grad_(False).eval()

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(x))
        return logits

    def features(self, x: Tensor) -> Tensor:
        """Of unit length, so that no image counts for more than another in a sum."""
        shrinks = self._size[0] < x.shape[2]
        x = functional.interpolate(x, self._size, mode="bilinear", antialias=shrinks)
        found = self.backbone.forward_features((x.expand(-1, 3, -1, -1) - self.mean) / self.std)
        if prefix := getattr(self.backbone, "num_prefix_tokens", 0):  # a ViT's class token is first
            parts = [found[:, 0]] if self._is_reduced else [found[:, 0], found[:, prefix:].mean(1)]
        else:
            parts = [self.backbone.forward_head(found, pre_logits=True)]
        joined = torch.cat([functional.normalize(part.float()) for part in parts], 1)
        return joined / math.sqrt(len(parts))
