import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from muskox import machine
from muskox.models.kernels import fixed, winograd
from tests.support.parity import differentiate, draw, error

SHAPES = {
    "count": st.integers(1, 9),
    "channels": st.tuples(*[st.sampled_from([32, 64, 96, 192])] * 2),
    "size": st.tuples(st.integers(1, 19), st.integers(1, 19)),
    "threads": st.integers(1, 3),
}


@given(**SHAPES)
def test_the_convolution_equals_pytorchs(count, channels, size, threads):
    x, weight = draw(count, channels[1], *size), draw(*channels, 3, 3)
    with machine.threads(threads):
        ours = differentiate(winograd.convolve, x, weight)
    theirs = differentiate(lambda *a: functional.conv2d(*a, padding=1), x.double(), weight.double())
    assert error(ours, theirs) < 1e-5


@given(**SHAPES, is_rough=st.booleans(), dtype=st.sampled_from([torch.float32, torch.bfloat16]))
def test_a_fixed_layer_equals_pytorchs(count, channels, size, threads, is_rough, dtype):
    x, weight = draw(count, channels[1], *size).to(dtype), draw(*channels, 3, 3)
    weights = winograd.Weights(weight, bias := 9 * draw(channels[0]), is_rough=is_rough)
    with machine.threads(threads):
        ours = differentiate(lambda x: fixed.Pass.apply(x, weights, True), x)
    passed = ours[0] > 0  # rounding can flip a choice, so the gradient is held to the same ones
    theirs = differentiate(
        lambda x: functional.conv2d(x, weight.double(), bias.double(), padding=1) * passed,
        x.double(),
    )
    whole = functional.conv2d(x.float(), weight, bias, padding=1).relu()
    within = 1e-2 if is_rough or dtype == torch.bfloat16 else 1e-5
    assert error([*ours, ours[0]], [*theirs, whole]) < within


@pytest.mark.parametrize("pattern", [1, [1, -1], [1, 0, -1, 0, 1, 0]])
def test_int16_does_not_overflow_where_all_channels_agree(pattern):
    line = torch.tensor(pattern).float().repeat(12)[:12]
    x, weight = line.outer(line).expand(1, 512, 12, 12), torch.ones(32, 512, 3, 3)
    out = fixed.Pass.apply(x, winograd.Weights(weight, None, is_rough=True), False)
    assert error([out], [functional.conv2d(x, weight, padding=1)]) < 0.1


def test_threads_do_not_change_a_bit():
    x, weight, results = draw(40, 32, 12, 12), draw(64, 32, 3, 3), []
    for threads in (1, 2, 5):
        with machine.threads(threads):
            results.append(differentiate(lambda x: winograd.convolve(x, weight), x))
    assert all(all(map(torch.equal, each, results[0])) for each in results)
