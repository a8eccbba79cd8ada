"""Gives a network's layers faster forms on a CPU. The network's own `forward` still calls them.

Where one kernel does the work of several layers in a row, the first runs it and the rest pass
their input on. Whatever a kernel does not fit goes to PyTorch.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from muskox import extras
from muskox.models.kernels import fixed, reshaped

# Layers that a block calls one after another. Blocks go by name, since timm is slow to import.
_SHORTCUT = "downsample.0 downsample.1"
_RESNET = ["conv1 bn1 act1", _SHORTCUT]
_IN_A_ROW = {
    "timm.models.resnet.ResNet": ["conv1 bn1"],
    "timm.models.resnet.BasicBlock": [*_RESNET, "conv2 bn2"],
    "timm.models.resnet.Bottleneck": [*_RESNET, "conv2 bn2 act2", "conv3 bn3"],
    "torchvision.models.resnet.BasicBlock": ["conv1 bn1", "conv2 bn2", _SHORTCUT],
    "torchvision.models.resnet.Bottleneck": ["conv1 bn1", "conv2 bn2", "conv3 bn3", _SHORTCUT],
    "timm.layers.mlp.Mlp": ["fc1 act"],
    "muskox.models.networks.cnn.CNN": ["conv1 pool1", "conv2 pool2"],
    "muskox.models.networks.preact.PreActBlock": ["conv1 bn2 relu"],
    "muskox.models.networks.resnet9.Layer": ["conv norm"],
}
_GELUS = [["torch.nn.modules.activation.GELU"], ["timm.layers.activations.GELU"]]
_LARGEST = 2**23  # weights of a linear layer. More would take memory, and wait for it
_TINY = 3  # pixels along a side of the result


def tune(model: nn.Module) -> None:
    uses = Counter(layer for _, layer in model.named_modules(remove_duplicate=False))
    for block in model.modules():
        if _is_plain(block) and (form := _choose_form(block, [])):
            block.forward = partial(form, block)
        rows = _IN_A_ROW.get(_name_kind(block), [])
        has_dropout = type(getattr(block, "drop_block", nn.Identity())) is not nn.Identity
        if not rows or has_dropout or vars(block).keys() & {"forward", "forward_features"}:
            continue
        # Another place that uses the layer would miss the work that it passes on.
        plain = {k: v for k, v in block.named_modules() if uses[v] == uses[block] and _is_plain(v)}
        for row in rows:
            first, *others = layers = [plain.get(name) for name in row.split()]
            if first and all(map(bool, layers)) and (form := _choose_form(first, others)):
                first.forward = partial(form, *layers)
                for layer in filter(None, others):
                    layer.forward = _pass_on


def list_by_image(model: nn.Module) -> list[str]:
    """The layers of a tuned model whose kernel can give each image's gradient, in float32."""
    forms = {k: getattr(vars(v).get("forward"), "func", None) for k, v in model.named_modules()}
    return [name for name, form in forms.items() if form is _conv_pool and _load("conv_pool")]


def is_tuned(model: nn.Module) -> bool:
    return any(map(_has_form, model.modules()))


def undo(model: nn.Module) -> None:
    for layer in filter(_has_form, model.modules()):
        del layer.forward


def _has_form(layer: nn.Module) -> bool:
    forward = vars(layer).get("forward")
    return getattr(getattr(forward, "func", forward), "__module__", None) == __name__


def _name_kind(layer: nn.Module) -> str:
    return f"{type(layer).__module__}.{type(layer).__name__}"


def _is_plain(layer: nn.Module) -> bool:
    return not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


def _is_depthwise(conv: nn.Conv2d) -> bool:
    is_plain = (conv.stride, conv.dilation, conv.padding_mode) == ((1, 1), (1, 1), "zeros")
    keeps_size = (*conv.kernel_size, *conv.padding) in {(5, 5, 2, 2), (7, 7, 3, 3)}
    return is_plain and keeps_size and conv.groups == conv.in_channels == conv.out_channels


def _choose_form(first: Any, others: list[Any]) -> Callable[..., Tensor] | None:
    kinds = [*map(_name_kind, others)]
    if type(first) is nn.Linear:
        is_gelu = kinds in _GELUS and getattr(others[0], "approximate", "none") == "none"
        return _linear if (is_gelu or not others) and first.weight.numel() <= _LARGEST else None
    if type(first) is not nn.Conv2d or {type(first.padding), type(first.stride)} != {tuple}:
        return None
    if _is_depthwise(first) and not others:
        return _depthwise
    is_square = len({*first.stride}) == len({*first.padding}) == 1
    if not is_square or (first.groups, first.dilation, first.padding_mode) != (1, (1, 1), "zeros"):
        return None
    if kinds == ["muskox.models.networks.cnn.ReluPool"]:
        return _conv_pool
    is_known = [*map(type, others)] == [nn.BatchNorm2d, nn.ReLU][: len(others)]
    return _conv_norm if is_known else None


def _pass_on(x: Tensor) -> Tensor:
    return x


def _load(name: str) -> Any:
    return extras.import_kernels(f"{__package__}.{name}")


def _cast(x: Tensor) -> Tensor:
    return x.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else x


def _run_plainly(x: Tensor, *layers: nn.Module | None) -> Tensor:
    for layer in filter(None, layers):
        x = type(layer).forward(layer, x)
    return x


def _conv_pool(conv: Any, pool: nn.Module, x: Tensor) -> Tensor:
    kernel = _load("conv_pool")
    if kernel and x.is_cpu and kernel.fits(_cast(x), conv.weight):
        out: Tensor = kernel.convolve(x, conv.weight, conv.bias)
        return out
    return _run_plainly(x, conv, pool)


def _depthwise(conv: Any, x: Tensor) -> Tensor:
    if x.is_cpu and (kernel := _load("depthwise")) and kernel.fits(x := _cast(x), conv.weight):
        out: Tensor = kernel.convolve(x, conv.weight, conv.bias)
        return out
    return _run_plainly(x, conv)


def _linear(layer: Any, *rest: Any) -> Tensor:
    *gelu, x = rest
    held = fixed.steady.get() or fixed.current.get()
    kernel = _load("dense") if held and x.is_cpu and x.ndim > 1 else None
    if not (held and kernel and kernel.fits(x := _cast(x), layer.weight)):
        return _run_plainly(x, layer, *gelu)
    make = partial(kernel.Weights, layer.weight, layer.bias, is_rough=_is_rough(held))
    weights = held.once((layer, layer.weight._version), make)  # an objective may move them
    if fixed.current.get() or not any(p.requires_grad for p in layer.parameters()):
        attacked: Tensor = fixed.Pass.apply(x, weights, bool(gelu))
        return attacked
    trained: Tensor = kernel.Trained.apply(x, layer.weight, layer.bias, weights, bool(gelu))
    return trained


def _is_rough(held: fixed.FixedWeights) -> bool:
    return bool(held.is_rough and (vectors := _load("vectors")) and vectors.HAS_INT16)


def _conv_norm(conv: Any, *rest: Any) -> Tensor:
    *after, x = rest
    norm, held = next(iter(after), None), fixed.current.get()
    geometry = conv.stride[0], conv.padding[0]
    if held and not (norm and (norm.training or norm.running_var is None)):
        weight, bias = held.once(conv, partial(_fold, conv, norm))
        return convolve(conv, x, weight, bias, *geometry, relu=len(after) == 2)
    return _run_plainly(convolve(conv, x, conv.weight, conv.bias, *geometry), *after)


def _fold(conv: Any, norm: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of one convolution that does the work of both."""
    if norm is None:
        return conv.weight, conv.bias
    statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    weight, bias = nn.utils.fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
    return weight.detach(), bias.detach()


def convolve(
    layer: Hashable,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    padding: int,
    *,
    relu: bool = False,
) -> Tensor:
    held, is_mixed = fixed.current.get(), torch.is_autocast_enabled("cpu")
    shape = (*weight.shape[2:], stride, padding) if x.is_cpu and x.ndim == 4 else ()
    kernel = _load("winograd") if shape == (3, 3, 1, 1) else None
    x = _cast(x) if kernel else x
    if held and shape:
        prepared, is_rough = None, _is_rough(held)
        if kernel and kernel.fits(x, weight, is_fixed=True) and held.has_room(layer, weight):
            make = partial(kernel.Weights, weight, bias, is_rough=is_rough)
            prepared = held.once((layer, "winograd"), make)
        elif is_rough and not is_mixed and _load("direct").fits(x, weight, stride, padding):
            make = partial(_load("direct").Weights, weight, bias, x.shape[2:], stride, padding)
            prepared = held.once((layer, x.shape[2:]), make)
        if prepared:
            done: Tensor = fixed.Pass.apply(x, prepared, relu)
            return done
    if shape in {(3, 3, 1, 1), (3, 3, 2, 1)} and max(x.shape[2:]) <= (_TINY + is_mixed) * stride:
        out = reshaped.convolve_tiny(x, weight, bias, stride)
    elif kernel and not is_mixed and kernel.fits(x, weight, is_fixed=False):
        out = kernel.convolve(x, weight)
        out = out if bias is None else out.add_(bias.view(-1, 1, 1))
    elif shape[:3] == (7, 7, 2):
        out = reshaped.convolve_stem(x, weight, bias, padding)
    else:
        out = functional.conv2d(x, weight, bias, stride, padding)
    return out.relu_() if relu else out
