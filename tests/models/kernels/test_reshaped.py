import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from muskox.models.kernels import reshaped
from tests.support.parity import differentiate, draw


@given(
    count=st.integers(1, 5),
    channels=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    size=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    stride=st.integers(1, 3),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_a_tiny_maps_convolution_equals_pytorchs(count, channels, size, stride, layout):
    x, weight = (
        draw(*shape).to(torch.float64, memory_format=layout)
        for shape in ((count, channels[1], *size), (*channels, 3, 3))
    )
    given = x, weight, draw(channels[0]).double()
    torch.testing.assert_close(
        differentiate(lambda *each: reshaped.convolve_tiny(*each, stride), *given),
        differentiate(lambda *each: functional.conv2d(*each, stride, 1), *given),
    )


@given(st.integers(1, 3), st.integers(1, 12), st.integers(1, 12))
def test_the_stacked_stem_equals_pytorchs(channels, height, width):
    given = [draw(*s).double() for s in ((2, channels, height, width), (4, channels, 7, 7), (4,))]
    torch.testing.assert_close(
        differentiate(lambda *each: reshaped.convolve_stem(*each, 3), *given),
        differentiate(lambda *each: functional.conv2d(*each, 2, 3), *given),
    )
