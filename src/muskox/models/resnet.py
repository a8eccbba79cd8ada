"""A faster pass through the layers of a ResNet, on a CPU."""

from types import MethodType
from typing import Any

from torch import Tensor, nn

from muskox.models import patches, winograd

_PLAIN_BLOCK = {
    "conv1": nn.Conv2d,
    "bn1": nn.BatchNorm2d,
    "drop_block": nn.Identity,
    "act1": nn.ReLU,
    "aa": nn.Identity,
    "conv2": nn.Conv2d,
    "bn2": nn.BatchNorm2d,
    "act2": nn.ReLU,
}


def tune(model: nn.Module) -> None:
    """Gives it to the blocks of timm's ResNet-18 and -34."""
    for layer in model.modules():
        if _is_plain_block(layer):
            layer.forward = MethodType(_forward, layer)


def _is_plain_block(layer: nn.Module) -> bool:
    # By name, since importing timm takes seconds.
    if (type(layer).__module__, type(layer).__name__) != ("timm.models.resnet", "BasicBlock"):
        return False
    parts = {name: part for name, part in layer.named_children() if name != "downsample"}
    return (
        "forward" not in vars(layer)
        and {name: type(part) for name, part in parts.items()} == _PLAIN_BLOCK
        # The fast pass skips these layers' calls, and with them any hook of the user's.
        and not any(part._forward_hooks or part._forward_pre_hooks for part in parts.values())
    )


def _forward(block: Any, x: Tensor) -> Tensor:
    hidden = fast_layer(block.conv1, block.bn1, x)
    shortcut = x if block.downsample is None else block.downsample(x)
    return fast_layer(block.conv2, block.bn2, hidden, shortcut)


def fast_layer(
    conv: nn.Conv2d, norm: nn.BatchNorm2d, x: Tensor, shortcut: Tensor | None = None
) -> Tensor:
    """`relu(norm(conv(x)) + shortcut)`."""
    if patches.suits(conv, x):
        out: Tensor = norm(patches.convolve(conv, x))
    elif not winograd.suits(conv, x):
        out = norm(conv(x))
    elif affine := _frozen_affine(conv, norm):
        return winograd.frozen_layer(x, conv.weight, *affine, shortcut)
    else:
        out = norm(winograd.convolve(x, conv.weight))
    return (out if shortcut is None else out.add_(shortcut)).relu_()


def _frozen_affine(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor] | None:
    """Under attack, BatchNorm is a fixed scale and shift."""
    mean, variance = norm.running_mean, norm.running_var
    if norm.training or not norm.affine or mean is None or variance is None:
        return None
    if any(weight.requires_grad for weight in (conv.weight, norm.weight, norm.bias)):
        return None
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return scale, norm.bias - mean * scale
