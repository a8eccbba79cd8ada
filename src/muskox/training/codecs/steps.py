"""`server.compress`, downwards: the server moves each large tensor by a step of 4 bits a weight.

It rounds at random, so that errors do not add up. Whoever holds the last weights gets the same
next ones from the step, bit for bit.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from muskox import rng
from muskox.state import State, Tensors, size
from muskox.training.job import Job

_ROW = 128  # values that share a scale. A row of bytes holds two in each, and then that float32
_HALF, _MOST = _ROW // 2, 7


def encode(job: Job, state: State, weights: Tensors) -> Tensors:
    """The steps from the weights of `state` towards these."""
    dither, steps = np.random.default_rng(rng.derive(job.settings.seed, "step", state.round)), {}
    for name in job.compressed:
        moved = (weights[name] - state.weights[name]).cpu().flatten()
        rows = functional.pad(moved, (0, -len(moved) % _ROW)).view(-1, _ROW)
        scales = rows.abs().amax(1, keepdim=True) / _MOST
        rows.div_(scales.clamp(min=1e-30)).add_(torch.from_numpy(dither.random(rows.shape, "f")))
        low, high = rows.add_(_MOST).to(torch.uint8).split(_HALF, 1)
        steps[name] = torch.cat([low | high << 4, scales.view(torch.uint8)], 1)
    return steps


def apply(start: Tensor, step: Tensor) -> Tensor:
    both, scales = step[:, :_HALF], step[:, _HALF:].contiguous().view(torch.float32)
    moved = torch.cat([both & 15, both >> 4], 1).float().sub_(_MOST).mul_(scales)
    return moved.view(-1)[: start.numel()].view(start.shape).add_(start.cpu()).to(start.device)


def compress(steps: Tensors) -> Tensor:
    """Without loss, since small steps are the common ones. By column, the scales lie apart."""
    from imagecodecs import zstd_encode

    columns = torch.cat([*steps.values()]).T.contiguous().numpy()
    return torch.frombuffer(bytearray(zstd_encode(columns.tobytes(), 1)), dtype=torch.uint8)


def expand(coded: Tensor, like: Tensors) -> Tensors:
    """It unpacks no more than steps `like` these take, and raises a ValueError on any others."""
    from imagecodecs import zstd_decode

    try:
        content = zstd_decode(coded.numpy().tobytes(), out=bytearray(size(like)))
        rows = [len(each) for each in like.values()]
        columns = torch.frombuffer(content, dtype=torch.uint8).view(_HALF + 4, sum(rows))
    except (RuntimeError, TypeError):
        raise ValueError("they are no steps of this model") from None
    return dict(zip(like, columns.T.contiguous().split(rows), strict=True))


def make_zeros(job: Job) -> Tensors:
    rows = {name: -(-shape.numel() // _ROW) for name, shape in job.compressed.items()}
    return {name: torch.zeros(count, _HALF + 4, dtype=torch.uint8) for name, count in rows.items()}
