"""A linear layer whose weights are fixed, with the GELU after it in the same pass.

It also reads a row from several pixels, which makes it a convolution of any shape.
"""

from typing import Any

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor
from torch.nn import functional

from muskox.models.kernels import launch, matmul, vectors
from muskox.models.kernels.matmul import BOOST, PANEL, ROWS
from muskox.models.kernels.vectors import LANES, kernel, load, store, zeros

_BLOCK = 8 * ROWS  # rows that share one reading of the weights
_REACH, _TERMS = 4.5, 9  # of GELU's polynomials, which are within 2e-5, and 3e-4 for its slope
_NO_ROUTES = torch.empty(0, dtype=torch.int32)


def _fit_gelu() -> tuple[Any, ...]:
    x = _REACH * np.cos(np.linspace(0, np.pi / 2, 200, endpoint=False))
    powers = (x / _REACH)[:, None] ** (2 * np.arange(_TERMS)[::-1] + 1)
    curves = ndtr(x), ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    return tuple(vectors.polynomial(np.linalg.lstsq(powers, each - 0.5)[0]) for each in curves)


_share, _slope = _fit_gelu()


def fits(x: Tensor, weight: Tensor) -> bool:
    """The kernel trusts this check."""
    is_float = weight.dtype == torch.float32 and x.dtype in {torch.float32, torch.bfloat16}
    is_even = not any(side % 32 for side in weight.shape)
    return is_float and is_even and x.shape[-1] == weight.shape[1] and x.numel() > 0


class Weights(matmul.Weights):
    def forward(self, x: Tensor, *, activated: bool, is_tracked: bool) -> tuple[Tensor, Tensor]:
        """The result, and the activation's slope, which is empty if no gradient will need it."""
        shape = (*x.shape[:-1], len(self._weight)) if activated and is_tracked else (0,)
        slopes = x.new_empty(shape, dtype=torch.bfloat16 if self._is_rough else x.dtype)
        return self._apply(x, slopes.new_empty(0), None, slopes, activated), slopes

    def backward(self, upstream: Tensor, slopes: Tensor, product: Tensor | None = None) -> Tensor:
        """`product` takes the gradient before the activation, which the weights' is made from."""
        return self.transposed._apply(upstream, slopes, product, slopes.new_empty(0), False)

    def backward_plainly(self, upstream: Tensor, slopes: Tensor) -> Tensor:
        if len(slopes):
            raise RuntimeError("A fused GELU has no second derivative. Set backend=eager.")
        return upstream @ self._weight.to(upstream)

    def gather(self, x: Tensor, routes: Tensor, out: Tensor) -> None:
        """Each route names a pixel of `out`, then the pixels of `x` in its row, or -1 for zeros."""
        none = x.new_empty(0)
        self._run((x, none, routes, out, none, none), len(routes), gelu=False)

    def _apply(
        self, x: Tensor, factors: Tensor, product: Tensor | None, slopes: Tensor, gelu: bool
    ) -> Tensor:
        out = x.new_empty(*x.shape[:-1], len(self._weight))
        product = x.new_empty(0) if product is None else product
        tensors = x.contiguous(), factors, _NO_ROUTES, out, slopes, product
        self._run(tensors, x.shape[:-1].numel(), gelu=gelu)
        return out

    def _run(self, tensors: tuple[Tensor, ...], rows: int, *, gelu: bool) -> None:
        (outputs, inputs), channels = self._weight.shape, tensors[0].shape[-1]
        sizes = rows, channels, inputs // channels, outputs, int(self._is_rough), int(gelu)
        scratch = (_BLOCK + 1) * (inputs + 1) + ROWS * PANEL
        tensors += self._panels, self._units, self._bias
        launch.run(_multiply, -(-rows // ROWS), scratch, tensors, sizes)


class Trained(torch.autograd.Function):
    """Through `prepared`, with the gradients of the weight and bias that it was made from."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, prepared: Weights, gelu: bool
    ) -> Tensor:
        out, slopes = prepared.forward(x, activated=gelu, is_tracked=True)
        ctx.prepared = prepared
        ctx.save_for_backward(x, weight, bias, slopes)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, slopes = ctx.saved_tensors
        if torch.is_grad_enabled():  # `create_graph=True`, as in a gradient penalty
            if len(slopes):
                before = functional.linear(x, weight, bias)
                upstream = torch.ops.aten.gelu_backward(upstream, before)
            dx = upstream @ weight
        elif len(slopes):
            product = upstream.new_empty(upstream.shape)
            dx, upstream = ctx.prepared.backward(upstream, slopes, product), product
        else:
            dx = ctx.prepared.backward(upstream := upstream.contiguous(), slopes)
        rows = upstream.flatten(0, -2)
        return dx, rows.T @ x.flatten(0, -2), None if bias is None else rows.sum(0), None, None


@kernel
def _follow(routes: Any, row: int, taps: int, stop: int) -> int:
    return int(routes[row * (1 + taps) + stop]) if len(routes) else row


@kernel
def _multiply(first: int, last: int, scratch: Any, tensors: Any, sizes: Any) -> None:
    x, factors, routes, out, slopes, product, weights, units, bias = tensors
    rows, channels, taps, outputs, is_rough, gelu = sizes
    inputs = channels * taps
    depth, line = inputs >> is_rough, _BLOCK * inputs
    sums = line + inputs
    scales = sums + ROWS * PANEL
    for start in range(first * ROWS, last * ROWS, _BLOCK):
        count = min(start + _BLOCK, last * ROWS, rows) - start
        for row in range(count):
            squares = zeros(2)
            for tap in range(taps):
                at = _follow(routes, start + row, taps, 1 + tap) * channels
                for c in range(0, channels, PANEL):
                    values = load(x, at + c, LANES, 2) if at >= 0 else zeros(2)
                    values = values * load(factors, at + c, LANES, 2) if len(factors) else values
                    store(scratch, line + tap * channels + c, LANES, values)
                    if len(product):
                        store(product, at + c, LANES, values)
                    squares = squares + (values * BOOST) * (values * BOOST)
            scratch[scales + row] = step = matmul.find_unit(scratch, sums, squares)
            to = row // ROWS * ROWS * depth + row % ROWS * LANES
            for c in range(0, inputs, PANEL):
                low, high = load(scratch, line + c, 0, 1), load(scratch, line + c + LANES, 0, 1)
                matmul.put(scratch, to + (c >> is_rough) * ROWS, 0, low, high, 1 / step, is_rough)
        for o in range(0, outputs, PANEL):
            for group in range(0, count, ROWS):
                matmul.multiply(scratch, group * depth, sums, weights, o * depth, depth, is_rough)
                for row in range(group, min(count, group + ROWS)):
                    y = load(scratch, sums + (row - group) * PANEL, LANES, 2)
                    at = _follow(routes, start + row, taps, 0)
                    if is_rough:
                        unit = load(units, o, LANES, 2) * scratch[scales + row]
                        y = vectors.times_integers(y, unit)
                    y = y + load(bias, o, LANES, 2)
                    if gelu:
                        near = vectors.clamp(y * (1 / _REACH), 1)
                        if len(slopes):
                            store(slopes, at * outputs + o, LANES, _slope(near * near) * near + 0.5)
                        y = y * (_share(near * near) * near + 0.5)
                    store(out, at * outputs + o, LANES, y)
