"""The compiled CPU kernels of the CNN (`kernels.c`), as autograd operations."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from muskox.models.kernels import extension


def to_blocks(x: Tensor) -> Tensor:
    """[N,C,H,W] as [blocks,C,H,W,lanes]. The padding images get no gradient."""
    lanes = extension.libraries()[0].lanes()
    if missing := -len(x) % lanes:
        x = functional.pad(x, (0, 0, 0, 0, 0, 0, 0, missing))
    return x.reshape(-1, lanes, *x.shape[1:]).movedim(1, -1).contiguous()


def from_blocks(blocks: Tensor, images: int) -> Tensor:
    """[blocks,C,H,W,lanes] as [N, C*H*W]."""
    flat = blocks.flatten(1, 3).transpose(1, 2).flatten(0, 1)
    return flat if len(flat) == images else flat[:images]


def conv_pool_relu(blocks: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # The C code trusts these, and would read past the end of a tensor.
    fits = weight.shape[1:] == (blocks.shape[1], 5, 5) and bias.shape == weight.shape[:1]
    if not fits or min(blocks.shape[2:4]) < 6:
        raise RuntimeError(f"weights {list(weight.shape)} do not fit {list(blocks.shape[1:4])}")
    if not all(t.is_cpu and t.dtype == torch.float32 for t in (blocks, weight, bias)):
        raise RuntimeError("the kernels take float32 tensors on the CPU")
    result: Tensor = _ConvPoolRelu.apply(*(t.contiguous() for t in (blocks, weight, bias)))
    return result


def _shape(x: Tensor, weight: Tensor) -> ctypes.Array[ctypes.c_ssize_t]:
    blocks, inputs, height, width, _ = x.shape
    threads = min(blocks, torch.get_num_threads())
    return (ctypes.c_ssize_t * 6)(blocks, inputs, len(weight), height, width, threads)


def _differentiable_gradients(
    inputs: tuple[Tensor, Tensor, Tensor], gradient: Tensor
) -> tuple[Tensor | None, ...]:
    """For `create_graph=True`, as in a gradient penalty, which the C code cannot serve."""
    x, weight, bias = inputs
    images, upstream = (t.movedim(-1, 1).flatten(0, 1) for t in (x, gradient))
    out = functional.max_pool2d(functional.conv2d(images, weight, bias), 2).relu()
    wanted = [t for t in inputs if t.requires_grad]
    found = iter(torch.autograd.grad(out, wanted, upstream, create_graph=True))
    return tuple(next(found) if t.requires_grad else None for t in inputs)


class _ConvPoolRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        blocks, _, height, width, lanes = x.shape
        out = x.new_empty(blocks, len(weight), (height - 4) // 2, (width - 4) // 2, lanes)
        winner = torch.empty_like(out, dtype=torch.int32)
        library, shape = extension.libraries()[0], _shape(x, weight)
        scratch = x.new_empty(library.scratch_size(shape))
        library.forward(shape, *extension.addresses(x, weight, bias, scratch, out, winner))
        ctx.save_for_backward(x, weight, bias, out, winner)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, out, winner = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _differentiable_gradients((x, weight, bias), gradient)
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        library, shape = extension.libraries()[0], _shape(x, weight)
        gradient = gradient.contiguous()
        scratch = x.new_empty(library.scratch_size(shape))
        dx = torch.empty_like(x) if wants_x else None
        dw = x.new_empty(len(x), *weight.shape) if wants_weight else None
        library.backward(shape, *extension.addresses(x, weight, gradient, winner, scratch, dx, dw))
        db = (gradient * out.sign()).sum((0, 2, 3, 4)) if wants_bias else None
        return dx, None if dw is None else dw.sum(0), db
