"""Modules for the ONNX operations and paddings that onnx2torch lacks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class Padding(nn.Module):
    """That of a Conv or a pool with these attributes. `auto_pad` depends on the input's size."""

    def __init__(self, options: Mapping[str, Any], fill: float = 0) -> None:
        super().__init__()
        self.options, self.fill = options, fill

    def forward(self, x: Tensor) -> Tensor:
        options, ends = self.options, list[int]()
        for axis in (1, 0):
            stride, gap = (options.get(name, (1, 1))[axis] for name in ("strides", "dilations"))
            reach = (options["kernel_shape"][axis] - 1) * gap
            total = max(0, reach - (x.shape[2 + axis] - 1) % stride)
            before = (total + (options.get("auto_pad") == b"SAME_LOWER")) // 2
            ends += [before, total - before] if is_same(options) else options["pads"][axis::2]
        return functional.pad(x, ends, value=self.fill)


class AveragePool(nn.Module):
    """PyTorch's pads both ends alike."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.pad, self.counts_padding = Padding(options), options.get("count_include_pad")
        strides, rounds_up = options.get("strides", 1), bool(options.get("ceil_mode"))
        self.pool = nn.AvgPool2d(options["kernel_shape"], strides, ceil_mode=rounds_up)

    def forward(self, x: Tensor) -> Tensor:
        share = 1 if self.counts_padding else self.pool(self.pad(torch.ones_like(x[:1, :1])))
        mean: Tensor = self.pool(self.pad(x)) / share
        return mean


def is_same(options: Mapping[str, Any]) -> bool:
    return options.get("auto_pad") in {b"SAME_UPPER", b"SAME_LOWER"}


def find_replacement(operation: str, options: Mapping[str, Any]) -> nn.Module | None:
    pads = options.get("pads", ())
    if operation == "AveragePool" and (is_same(options) or pads[:2] != pads[2:]):
        return AveragePool(options)
    if operation == "Gelu":
        return nn.GELU(options.get("approximate", b"none").decode())
    return {"GlobalMaxPool": nn.AdaptiveMaxPool2d(1), "Mish": nn.Mish()}.get(operation)
