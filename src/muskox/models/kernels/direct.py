"""A convolution of any size and stride whose weights are fixed, as a linear layer in int16.

Under a stride, a pixel is read by only some of the taps. The pixels that share those taps are a
*phase*, and each phase's gradient is a linear layer of its own.
"""

from functools import lru_cache
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_input

from muskox.models.kernels import dense

_FEWEST_PIXELS = 24  # of the result. Fewer would wait for the weights to be read


def fits(x: Tensor, weight: Tensor, stride: int, padding: int) -> bool:
    """The kernel trusts this check."""
    rows, columns = _measure(x.shape[2:], weight.shape[2:], stride, padding)
    return (
        x.dtype == weight.dtype == torch.float32
        and x.shape[1] == weight.shape[1]
        and x.movedim(1, 3).is_contiguous()  # as the result is, which a model may count on
        and not (x.shape[1] % 32 or len(weight) % 32)
        and min(rows, columns) > 0
        and len(x) * rows * columns >= _FEWEST_PIXELS
    )


def _measure(size: torch.Size, taps: torch.Size, stride: int, padding: int) -> list[int]:
    return [(a + 2 * padding - b) // stride + 1 for a, b in zip(size, taps, strict=True)]


class Weights:
    """For inputs of one height and width."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, size: torch.Size, stride: int, padding: int
    ) -> None:
        self._weight, self._geometry = weight.detach(), (size, weight.shape[2:], stride, padding)
        self._whole = dense.Weights(weight.movedim(1, 3).flatten(1), bias, is_rough=True)
        self._phases: dict[tuple[int, int], dense.Weights] = {}

    def forward(self, x: Tensor, *, activated: bool, is_tracked: bool) -> tuple[Tensor, Tensor]:
        """The result, and what `backward` needs of the ReLU."""
        out = x.new_empty(len(x), *_measure(*self._geometry), len(self._weight))
        self._whole.gather(x.movedim(1, 3), _route(len(x), *self._geometry)[0], out)
        out = (out.relu_() if activated else out).movedim(3, 1)
        return out, out if activated and is_tracked else x.new_empty(0)

    def backward(self, upstream: Tensor, out: Tensor) -> Tensor:
        size, _, stride, _ = self._geometry
        upstream = torch.ops.aten.threshold_backward(upstream, out, 0) if len(out) else upstream
        _, phases = _route(len(upstream), *self._geometry)
        pixels = upstream.movedim(1, 3).contiguous()
        make = upstream.new_empty if len(phases) == stride**2 else upstream.new_zeros
        dx = make(len(upstream), *size, self._weight.shape[1])
        for (top, left), routes in phases.items():
            if (top, left) not in self._phases:
                taps = self._weight[:, :, top::stride, left::stride].movedim(0, 3).flatten(1)
                self._phases[top, left] = dense.Weights(taps, None, is_rough=True)
            self._phases[top, left].gather(pixels, routes, dx)
        return dx.movedim(3, 1)

    def backward_plainly(self, upstream: Tensor, out: Tensor) -> Tensor:
        size, _, stride, padding = self._geometry
        shape = len(upstream), self._weight.shape[1], *size
        upstream = upstream * (out > 0) if len(out) else upstream
        dx: Tensor = conv2d_input(shape, self._weight, upstream, stride, padding)
        return dx


@lru_cache(64)
def _route(
    images: int, size: torch.Size, taps: torch.Size, stride: int, padding: int
) -> tuple[Tensor, dict[tuple[int, int], Tensor]]:
    """The routes of the pass, and those of each phase of its gradient, by its first tap."""
    pixels = torch.arange(images * size.numel()).view(images, *size)
    padded = functional.pad(pixels, [padding] * 4, value=-1)
    read = padded.unfold(1, taps[0], stride).unfold(2, taps[1], stride).reshape(-1, taps.numel())
    results = torch.arange(len(read))[:, None]
    readers = torch.full((pixels.numel() + 1, taps.numel()), -1)  # the padding takes the last row
    readers[read, torch.arange(taps.numel())] = results
    phases = {}
    for top, left in product(*(range(min(stride, side)) for side in taps)):
        own = pixels[:, (top - padding) % stride :: stride, (left - padding) % stride :: stride]
        if len(own := own.flatten()):
            found = readers[own].view(-1, *taps)[:, top::stride, left::stride]
            phases[top, left] = torch.cat([own[:, None], found.flatten(1)], 1).int()
    return torch.cat([results, read], 1).int(), phases
