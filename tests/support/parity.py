"""Comparing a fast layer with a float64 pass through the plain one."""

import copy

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from muskox import rng
from muskox.models.networks import resnet9


def error(ours, theirs):
    """The largest gap in any pair of tensors, as a share of that tensor's size."""
    pairs = zip(ours, theirs, strict=True)
    gaps = [(a.double() - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs]
    return torch.stack(gaps).max().item()


def draw(*shape):
    return torch.randn(shape, generator=rng.generator(0, "parity", *shape))


def differentiate(function, *tensors):
    """Its result, and each tensor's gradient."""
    inputs = [each.clone().requires_grad_() for each in tensors]
    out = function(*inputs)
    return out, *torch.autograd.grad(out, inputs, draw(*out.shape).bfloat16().to(out.dtype))


def results(model, x):
    point = x.clone().requires_grad_()
    out = model(point)
    wanted = [point, *(p for p in model.parameters() if p.requires_grad)]
    return out, *torch.autograd.grad(out.sin().sum(), wanted)


class SameChoices(TorchFunctionMode):
    """Gives each ReLU and pooling the choices of another pass, since rounding can flip one."""

    def __init__(self, choices):
        super().__init__()
        self._choices = iter(choices)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ == "relu":
            return args[0] * next(self._choices)
        if func.__name__ == "max_pool2d":
            winners = next(self._choices)
            return args[0].flatten(2).gather(2, winners.flatten(2)).view(winners.shape)
        return func(*args, **kwargs or {})


def resnet9_error(fast, plain, x):
    """Of the logits and every gradient. The logits are also held to the plain model's choices."""
    choices, exact = [], copy.deepcopy(plain).double()

    def watch(layer, inputs, output):
        if isinstance(layer, nn.MaxPool2d):
            choices.append(functional.max_pool2d(inputs[0], 2, return_indices=True)[1])
        elif isinstance(layer, nn.ReLU | resnet9.Layer):
            choices.append(output > 0)

    with nn.modules.module.register_module_forward_hook(watch):
        ours = results(fast, x)
    with SameChoices(choices):
        theirs = results(exact, x.double())
    return error([*ours, ours[0]], [*theirs, exact(x.double())])
