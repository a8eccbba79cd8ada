import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from muskox import machine, rng
from muskox.models.kernels import depthwise, layers
from tests.support.parity import differentiate, draw, error


@given(
    shape=st.tuples(st.integers(1, 3), st.sampled_from([16, 48]), *[st.integers(1, 12)] * 2),
    side=st.sampled_from([5, 7]),
    threads=st.integers(1, 3),
    kind=st.sampled_from([(torch.float32, 1e-5), (torch.bfloat16, 1e-2)]),
)
def test_the_convolution_equals_pytorchs(shape, side, threads, kind):
    (dtype, within), channels = kind, shape[1]
    given = draw(*shape).to(dtype), draw(channels, 1, side, side), draw(channels)
    with machine.threads(threads):
        ours = differentiate(depthwise.convolve, *given)
    theirs = differentiate(
        lambda *each: functional.conv2d(*each, padding=side // 2, groups=channels),
        *(each.double() for each in given),
    )
    assert error(ours, theirs) < within


@pytest.mark.parametrize("channels", [3, 16])
def test_a_tuned_layers_first_and_second_gradients_are_the_librarys(channels):
    with rng.fork(0):
        plain = nn.Conv2d(channels, channels, 7, padding=3, groups=channels, bias=False)
        x, upstream = torch.randn(2, 2, channels, 6, 9)
    layers.tune(fast := copy.deepcopy(plain))
    assert "forward" in vars(fast)
    found = []
    for layer in (plain, fast):
        out = layer(x.requires_grad_()).relu_()  # which some networks apply in place
        first = torch.autograd.grad(out, [x, *layer.parameters()], upstream, create_graph=True)
        found.append([out, *first, *torch.autograd.grad(first[0].square().sum(), layer.weight)])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
