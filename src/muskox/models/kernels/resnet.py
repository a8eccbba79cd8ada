"""A faster pass through the layers of a ResNet, on a CPU."""

from collections.abc import Mapping
from types import MethodType
from typing import Any

from torch import Tensor, nn

from muskox.models.kernels import small_conv, stem, winograd

_FIRST = {"conv1": nn.Conv2d, "bn1": nn.BatchNorm2d, "act1": nn.ReLU}
_STEM = _FIRST | {"maxpool": nn.MaxPool2d}
_BASIC = _FIRST | {"conv2": nn.Conv2d, "bn2": nn.BatchNorm2d, "act2": nn.ReLU}
_BASIC |= {"drop_block": nn.Identity, "aa": nn.Identity}
_BLOCKS = {
    "BasicBlock": _BASIC,
    "Bottleneck": _BASIC | {"conv3": nn.Conv2d, "bn3": nn.BatchNorm2d, "act3": nn.ReLU},
}
_SHORTCUT = {"0": nn.Conv2d, "1": nn.BatchNorm2d}


def tune(model: nn.Module) -> None:
    """Gives it to timm's ResNets: the stem, and the blocks of ResNet-18, -34, -50 and deeper."""
    for layer in model.modules():
        # By name, since importing timm takes seconds.
        if type(layer).__module__ != "timm.models.resnet" or "forward" in vars(layer):
            continue
        parts = {name: part for name, part in layer.named_children() if name != "downsample"}
        if type(layer).__name__ == "ResNet":
            if _are(parts, _STEM) and stem.suits(parts["conv1"]):
                layer.forward_features = MethodType(_features, layer)  # type: ignore[assignment]
        elif (
            (kinds := _BLOCKS.get(type(layer).__name__))
            and len(parts) == len(kinds)
            and _are(parts, kinds)
        ):
            layer.forward = MethodType(_block, layer)


def _are(parts: dict[str, nn.Module], kinds: Mapping[str, type]) -> bool:
    """The fast pass skips these layers' calls, and with them any hook of the user's."""
    return all(
        type(part := parts.get(name)) is kind
        and part is not None
        and not (part._forward_hooks or part._forward_pre_hooks)
        for name, kind in kinds.items()
    )


def _features(net: Any, x: Tensor) -> Tensor:
    if folded := _folded(net.conv1, net.bn1):
        x = stem.convolve(x, *folded)
    else:
        x = net.bn1(stem.convolve(x, net.conv1.weight, net.conv1.bias))
    x = net.maxpool(x).relu()  # the same as ReLU first, on a quarter of the values
    features: Tensor = net.layer4(net.layer3(net.layer2(net.layer1(x))))
    return features


def _block(block: Any, x: Tensor) -> Tensor:
    hidden = fast_layer(block.conv1, block.bn1, x)
    shortcut = x if block.downsample is None else _shortcut(block.downsample, x)
    if not hasattr(block, "conv3"):
        return fast_layer(block.conv2, block.bn2, hidden, shortcut)
    return fast_layer(block.conv3, block.bn3, fast_layer(block.conv2, block.bn2, hidden), shortcut)


def _shortcut(layers: Any, x: Tensor) -> Tensor:
    parts = dict(layers.named_children())
    if len(parts) == len(_SHORTCUT) and _are(parts, _SHORTCUT):
        return _normalised(layers[0], layers[1], x)
    out: Tensor = layers(x)
    return out


def fast_layer(
    conv: nn.Conv2d, norm: nn.BatchNorm2d, x: Tensor, shortcut: Tensor | None = None
) -> Tensor:
    """`relu(norm(conv(x)) + shortcut)`."""
    suits = not small_conv.suits(conv, x) and winograd.suits(conv, x)
    if suits and (affine := _frozen_affine(conv, norm)):
        return winograd.frozen_layer(x, conv.weight, *affine, shortcut)
    out = _normalised(conv, norm, x)
    return (out if shortcut is None else out.add_(shortcut)).relu_()


def _normalised(conv: nn.Conv2d, norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    is_the_librarys = conv.stride != (1, 1) or conv.kernel_size != (3, 3)
    folded = _folded(conv, norm) if is_the_librarys and not small_conv.suits(conv, x) else None
    out: Tensor = conv._conv_forward(x, *folded) if folded else norm(convolve(conv, x))
    return out


def _folded(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor] | None:
    """The weight and bias of one convolution that does the work of both."""
    if conv.bias is not None or not (affine := _frozen_affine(conv, norm)):
        return None
    return conv.weight * affine[0].view(-1, 1, 1, 1), affine[1]


def convolve(conv: nn.Conv2d, x: Tensor) -> Tensor:
    if small_conv.suits(conv, x):
        return small_conv.convolve(conv, x)
    out: Tensor = winograd.convolve(x, conv.weight) if winograd.suits(conv, x) else conv(x)
    return out


def _frozen_affine(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor] | None:
    """Under attack, BatchNorm is a fixed scale and shift."""
    mean, variance = norm.running_mean, norm.running_var
    if norm.training or not norm.affine or mean is None or variance is None:
        return None
    if any(weight.requires_grad for weight in (conv.weight, norm.weight, norm.bias)):
        return None
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return scale, norm.bias - mean * scale
