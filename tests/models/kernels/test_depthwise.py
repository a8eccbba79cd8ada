import copy

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from muskox import rng
from muskox.models.kernels import depthwise


@given(
    st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.sampled_from([5, 7]), st.booleans()
)
def test_its_first_and_second_gradients_are_the_librarys(images, height, width, side, has_bias):
    with rng.fork(0):
        plain = nn.Conv2d(3, 3, side, padding=side // 2, groups=3, bias=has_bias)
        x, upstream = torch.randn(2, images, 3, height, width)
    depthwise.tune(fast := copy.deepcopy(plain))
    assert "forward" in vars(fast)
    found = []
    for layer in (plain, fast):
        out = layer(x.requires_grad_()).relu_()  # which some networks apply in place
        first = torch.autograd.grad(out, [x, *layer.parameters()], upstream, create_graph=True)
        found.append([out, *first, *torch.autograd.grad(first[0].square().sum(), layer.weight)])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
