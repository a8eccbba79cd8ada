"""The plain loop with channels-last, bfloat16, `torch.compile`, and malloc tuned as muskox's is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.contenders import plain_loop
from benchmarks.work import Tensors, Work
from muskox import memory


def train(work: Work, on_round: Callable[[], None]) -> Tensors:
    with memory.keeping():
        return plain_loop.train(work, on_round, lambda net: Tuned(net, work.settings["compiled"]))


class Tuned(nn.Module):
    """In eval mode, which is how it is attacked, its weights need no gradient."""

    def __init__(self, network: nn.Module, compiled: bool) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)
        self._call = torch.compile(network.forward) if compiled else network.forward

    def train(self, mode: bool = True) -> "Tuned":
        return super().train(mode).requires_grad_(mode)

    def forward(self, x: Tensor) -> Any:
        has_bfloat16 = x.is_cuda or torch.ops.mkldnn._is_mkldnn_bf16_supported()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=has_bfloat16):
            out = self._call(x.contiguous(memory_format=torch.channels_last))
        return out.float() if isinstance(out, Tensor) else [each.float() for each in out]
