import copy

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from muskox import rng
from muskox.models.kernels import small_conv


@given(
    count=st.integers(1, 5),
    channels=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    size=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    bias=st.booleans(),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_the_convolution_equals_pytorchs(count, channels, size, stride, bias, layout):
    with rng.fork(0):
        conv = nn.Conv2d(*channels, 3, stride, 1, bias=bias).to(memory_format=layout)
        x = torch.randn(count, channels[0], *size).to(memory_format=layout).requires_grad_()
        upstream = torch.randn_like(conv(x))

    def results(out, layer):
        found = out, *torch.autograd.grad(out, [x, *layer.parameters()], upstream.to(out.dtype))
        return [each.float() for each in found]

    # On two threads, PyTorch's float32 result is wrong for some maps one pixel wide.
    exact = copy.deepcopy(conv).double()
    ours, theirs = results(small_conv.convolve(conv, x), conv), results(exact(x.double()), exact)
    torch.testing.assert_close(ours, theirs)


def test_only_plain_convolutions_of_tiny_maps_suit():
    tiny = torch.zeros(1, 4, 2, 2)
    assert small_conv.suits(nn.Conv2d(4, 4, 3, padding=1), tiny)
    assert small_conv.suits(nn.Conv2d(4, 4, 3, 2, 1), torch.zeros(1, 4, 4, 4))
    assert not small_conv.suits(nn.Conv2d(4, 4, 3, padding=1), torch.zeros(1, 4, 2, 4))
    for change in ({"groups": 2}, {"dilation": 2}, {"padding_mode": "reflect"}, {"padding": 0}):
        assert not small_conv.suits(nn.Conv2d(4, 4, 3, **{"padding": 1} | change), tiny)
