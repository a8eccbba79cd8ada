"""Running a kernel on PyTorch's tensors, and on as many threads as PyTorch has."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


@cache
def _start_helpers(process: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(256, "muskox-kernel", torch.set_flush_denormal, (True,))


def run(kernel: Any, parts: int, scratch: int, tensors: Sequence[Tensor], sizes: Any) -> None:
    """Calls `kernel(first, last, scratch, tensors, sizes)` for shares of the independent parts.

    Tensors must be contiguous, and arrive flat. `scratch` counts the floats that a call needs.
    """
    flat, threads = tuple(map(_flatten, tensors)), min(parts, torch.get_num_threads())
    own, *others = (
        (*share, torch.empty(scratch, dtype=torch.float32).numpy(), flat, sizes)
        for share in pairwise(math.ceil(parts * k / threads) for k in range(threads + 1))
    )
    waiting = [_start_helpers(os.getpid()).submit(kernel, *each) for each in others]
    kernel(*own)
    for each in waiting:
        each.result()


def _flatten(tensor: Tensor) -> Any:
    flat = tensor.detach().view(-1)
    return (flat.view(torch.int16) if flat.dtype == torch.bfloat16 else flat).numpy()
