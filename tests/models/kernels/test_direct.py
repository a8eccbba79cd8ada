from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional

from muskox import machine
from muskox.models.kernels import direct, fixed
from tests.support.parity import differentiate, draw, error


@given(
    size=st.tuples(st.integers(1, 11), st.integers(1, 11)),
    taps=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    stride=st.integers(1, 3),
    padding=st.integers(0, 2),
    threads=st.integers(1, 3),
    relu=st.booleans(),
)
def test_the_layer_equals_pytorchs(size, taps, stride, padding, threads, relu):
    x, weight = draw(24, *size, 32).movedim(3, 1), draw(64, 32, *taps) / 20
    bias = draw(64).sign() * 9  # so that rounding takes no value across the ReLU's corner
    assume(direct.fits(x, weight, stride, padding))
    prepared = direct.Weights(weight, bias, x.shape[2:], stride, padding)

    def plainly(x):
        out = functional.conv2d(x, weight.double(), bias.double(), stride, padding)
        return out.relu() if relu else out

    with machine.threads(threads):
        ours = differentiate(lambda x: fixed.Pass.apply(x, prepared, relu), x)
    assert error(ours, differentiate(plainly, x.double())) < 2e-3


def test_an_image_smaller_than_the_filter_is_left_to_pytorch():
    assert not direct.fits(draw(99, 32, 1, 1), draw(32, 32, 5, 5), 1, 0)
