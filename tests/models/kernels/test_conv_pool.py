import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from muskox import rng
from muskox.models.kernels import layers
from muskox.models.networks.cnn import CNN


@given(
    shape=st.tuples(st.sampled_from([1, 3]), st.integers(16, 35), st.integers(16, 35)),
    widths=st.tuples(st.integers(1, 12), st.integers(1, 21)),
    images=st.integers(1, 40),
    frozen=st.booleans(),
)
def test_the_tuned_cnn_equals_the_plain_one(shape, widths, images, frozen):
    with rng.fork(images):
        plain, x = (
            CNN(shape, [*widths, 12, 8], 5).requires_grad_(not frozen),
            torch.rand(images, *shape),
        )
    x[:, :, :9] = 0  # a flat background makes the pooling choose among equals
    tuned = copy.deepcopy(plain)
    layers.tune(tuned)

    def results(model):
        point = x.clone().requires_grad_()
        logits = model(point)
        wanted = [point] if frozen else [point, *model.parameters()]
        return logits, *torch.autograd.grad(logits.sin().sum(), wanted)

    for ours, theirs in zip(results(tuned), results(plain), strict=True):
        # An activation that cancels to nearly 0 keeps the float32 rounding of its terms.
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm() + 2e-8


@pytest.mark.parametrize("flat", [10, 13, 15])
def test_ties_beside_an_edge_only_move_gradient_within_the_flat_part(flat):
    with rng.fork(flat):
        model, x = CNN((1, 28, 28), [6, 8, 12, 8], 5), torch.rand(9, 1, 28, 28)
    x[..., :flat] = 0.25
    x.requires_grad_()

    def results():
        logits = model(x)
        pixels, *others = torch.autograd.grad(logits.sin().sum(), [x, *model.parameters()])
        return logits, pixels[..., flat:], pixels[..., :flat].sum((1, 2, 3)), *others

    plain = results()
    layers.tune(model)
    for ours, theirs in zip(results(), plain, strict=True):
        # An activation that cancels to nearly 0 keeps the float32 rounding of its terms.
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm() + 2e-8


def test_pixels_that_no_gradient_reaches_get_exactly_zero():
    """An attack takes the gradient's sign, so a rounding error there would be a whole step."""
    with rng.fork(0):
        model, x = CNN((1, 28, 30), [2, 2, 8, 8], 3), torch.rand(9, 1, 28, 30, requires_grad=True)
    unreached = torch.autograd.grad(model(x).sum(), x)[0] == 0
    layers.tune(model)
    assert 0.01 < unreached.float().mean() < 0.9
    assert torch.equal(torch.autograd.grad(model(x).sum(), x)[0] == 0, unreached)


def test_the_kernels_spread_nan_and_refuse_other_shapes():
    model = CNN((1, 16, 16), [4, 4, 8, 8], 3)
    layers.tune(model)
    x = torch.rand(2, 1, 16, 16)
    x[0, 0, 8, 8] = torch.nan
    assert model(x).isnan().all(1).tolist() == [True, False]
    with pytest.raises(RuntimeError, match="channels"):
        model(torch.rand(2, 3, 16, 16))
