"""The images that an attack may reach from a batch `x`, under each norm."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

SPARSE_TRAVEL = 2.5  # of a pixel that may take any value: over all the steps, in whole ranges


@dataclass
class Region:
    """Every image in [0, 1]. Each norm narrows that to within `eps` of `x`."""

    x: Tensor
    eps: Tensor | float

    def random_start(self) -> Tensor:
        return self.x.clone()

    def direction(self, gradient: Tensor) -> Tensor:
        """The step of size 1 that raises the loss most."""
        return gradient.sign()

    def move(self, point: Tensor, gradient: Tensor, step: Tensor) -> Tensor:
        return torch.addcmul(point, self.direction(gradient), step).clamp_(0, 1)

    def project(self, point: Tensor) -> Tensor:
        """The nearest allowed image to any tensor, even one with NaN."""
        return torch.where(point.isfinite(), point, self.x).clamp(0, 1)

    def take(self, rows: Tensor) -> Self:
        return replace(self, x=self.x[rows])


class LinfBall(Region):
    @cached_property
    def _bounds(self) -> tuple[Tensor, Tensor]:
        return (self.x - self.eps).clamp_(min=0), (self.x + self.eps).clamp_(max=1)

    def random_start(self) -> Tensor:
        return self.project(self.x + self.eps * (2 * torch.rand_like(self.x) - 1))

    def move(self, point: Tensor, gradient: Tensor, step: Tensor) -> Tensor:
        return torch.addcmul(point, self.direction(gradient), step).clamp_(*self._bounds)

    def project(self, point: Tensor) -> Tensor:
        return super().project(point).clamp(self.x - self.eps, self.x + self.eps)


class L2Ball(Region):
    def random_start(self) -> Tensor:
        return self.project(self.x + self.eps * self.direction(torch.randn_like(self.x)))

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient / _length(gradient)

    def move(self, point: Tensor, gradient: Tensor, step: Tensor) -> Tensor:
        return self.project(point + step * self.direction(gradient))

    def project(self, point: Tensor) -> Tensor:
        """Clipping to [0, 1] comes first, so that none of eps is spent outside it."""
        point = super().project(point)
        change = point - self.x
        length = _length(change)
        shrunk = (self.x + change * (self.eps / length)).clamp(0, 1)
        return torch.where(length > self.eps, shrunk, point)


@dataclass
class Pixels(Region):
    """L0: any `eps` pixels may take any value."""

    eps: float
    mask: Tensor | None = None  # where steps go. The first gradient decides, if it is not given

    def strongest(self, values: Tensor) -> Tensor:
        """A mask of the allowed pixels that hold most of these values."""
        energy = values.abs().sum(1, keepdim=True)
        best = energy.flatten(1).topk(min(int(self.eps), energy[0].numel())).indices
        mask = torch.zeros_like(energy, dtype=torch.bool).flatten(1).scatter(1, best, True)
        return mask.view(energy.shape)

    def move(self, point: Tensor, gradient: Tensor, step: Tensor) -> Tensor:
        if self.mask is None:
            self.mask = self.strongest(gradient)
        return torch.addcmul(point, gradient.sign() * self.mask, step).clamp_(0, 1)

    def project(self, point: Tensor) -> Tensor:
        point = super().project(point)
        return torch.where(self.strongest((point != self.x).float()), point, self.x)

    def take(self, rows: Tensor) -> Self:
        return replace(self, x=self.x[rows], mask=None if self.mask is None else self.mask[rows])


class Patch(Pixels):
    """One rectangle, of the share `eps` of each side, may take any value."""

    @property
    def sides(self) -> tuple[int, int]:
        tall, wide = (max(1, round(side * self.eps)) for side in self.x.shape[-2:])
        return tall, wide

    def masks_at(self, top: Tensor, left: Tensor) -> Tensor:
        """[N,1,H,W], for N corners."""
        (height, width), (tall, wide) = self.x.shape[-2:], self.sides
        rows = torch.arange(height, device=top.device)[:, None] - top.view(-1, 1, 1, 1)
        columns = torch.arange(width, device=top.device) - left.view(-1, 1, 1, 1)
        return (rows >= 0) & (rows < tall) & (columns >= 0) & (columns < wide)

    def strongest(self, values: Tensor) -> Tensor:
        energy, (tall, wide) = values.abs().sum(1, keepdim=True), self.sides
        for window in ((tall, 1), (1, wide)):
            energy = functional.avg_pool2d(energy, window, stride=1)
        best, columns = energy.flatten(1).argmax(1), energy.shape[-1]
        return self.masks_at(best // columns, best % columns)


def add_noise(x: Tensor, noise: Tensor, size: Tensor) -> Tensor:
    """The random start in training, whose noise is drawn outside the CUDA graph."""
    return torch.addcmul(x, noise, size).clamp_(0, 1)


def _length(x: Tensor) -> Tensor:
    """The squares of a faint gradient would vanish in float32."""
    flat = x.flatten(1)
    length: Tensor
    if x.is_mps:  # which has no float64
        peak = flat.abs().amax(1).clamp(min=1e-30)
        length = (flat / peak[:, None]).norm(dim=1) * peak
    else:
        length = flat.double().norm(dim=1).to(x.dtype)
    return length.clamp(min=1e-30).view(-1, 1, 1, 1)
