"""The comparisons with PyTorch's layers fail when a fast layer is slightly wrong."""

import pytest
import torch

from muskox.models.kernels import cnn_ops, extension, small_conv, winograd
from tests.models import test_models
from tests.models.kernels import test_small_conv as test_patches
from tests.models.kernels import test_winograd


def with_gradient_times(factor, tensor):
    if not (isinstance(tensor, torch.Tensor) and tensor.requires_grad):
        return tensor
    same = tensor.clone()
    same.register_hook(lambda gradient: gradient * factor)
    return same


def scaled_gradient(tensor):
    return with_gradient_times(1.001, tensor)


def dropped_gradient(tensor):
    return with_gradient_times(0, tensor)


def dropped_corner(x):
    kept = torch.ones(x.shape[2:])
    kept[0, 0] = 0
    return x * kept


def convolution(monkeypatch):
    test = test_winograd.test_the_convolution_equals_pytorchs.hypothesis.inner_test
    test(monkeypatch, extension.libraries(), 2, (32, 32), (19, 19), 1)


def block(mode):
    return lambda patch: test_winograd.test_a_tuned_block_equals_timms(patch, (32, 32, 1), mode)


def resnet9(mode):
    test = test_winograd.test_a_tuned_resnet9_equals_the_plain_one
    return lambda patch: test(patch, (1, 16, 37), mode)


def tiny_map(_):
    test = test_patches.test_the_convolution_equals_pytorchs.hypothesis.inner_test
    test(2, (4, 4), (3, 3), (1, 1), True, torch.channels_last)


def cnn(monkeypatch):
    test = test_models.test_the_tuned_cnn_equals_the_plain_one.hypothesis.inner_test
    test(monkeypatch, extension.libraries(), (1, 28, 28), (6, 8), 9, False)


@pytest.mark.parametrize(
    ("comparison", "module", "function", "argument", "fault"),
    [
        (convolution, winograd, "convolve", 0, scaled_gradient),
        (convolution, winograd, "convolve", 0, dropped_corner),
        (block("training"), winograd, "convolve", 1, scaled_gradient),
        (block("attack"), winograd, "frozen_layer", 4, scaled_gradient),
        (resnet9("training"), winograd, "convolve", 1, scaled_gradient),
        (resnet9("attacked"), winograd, "frozen_layer", 0, scaled_gradient),
        (resnet9("attacked"), winograd, "frozen_layer", 0, dropped_corner),
        (resnet9("attacked"), winograd, "frozen_layer", 4, dropped_gradient),
        (tiny_map, small_conv, "convolve", 1, scaled_gradient),
        (tiny_map, small_conv, "convolve", 1, dropped_corner),
        (cnn, cnn_ops, "conv_pool_relu", 0, scaled_gradient),
        (cnn, cnn_ops, "conv_pool_relu", 1, scaled_gradient),
        (cnn, cnn_ops, "conv_pool_relu", 2, scaled_gradient),
    ],
)
def test_a_fault_in_one_argument_is_caught(
    monkeypatch, comparison, module, function, argument, fault
):
    right = getattr(module, function)

    def wrong(*given):
        return right(*given[:argument], fault(given[argument]), *given[argument + 1 :])

    with monkeypatch.context() as patch:
        comparison(patch)
    monkeypatch.setattr(module, function, wrong)
    with pytest.raises(AssertionError):
        comparison(monkeypatch)
