import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from muskox.attacks.scoring.threat import Threat, pgd
from muskox.config import names
from tests.support.common import IN_THE_BALL, attacked

SLOPE = torch.tensor([1.0, -2.0, 3.0, -4.0])
X = torch.tensor([0.5, 0.5, 0.95, 0.05])


def linear(x):
    return (x * SLOPE).sum()


@pytest.mark.parametrize("name", ["fgsm", "bim", "pgd"])
def test_reaches_the_corner_that_a_linear_loss_prefers(name):
    assert attacked(name, linear, X, -SLOPE.sign()).tolist() == pytest.approx([0.6, 0.4, 1, 0])


def test_ffgsm_takes_one_step_from_its_random_start():
    noise = torch.tensor([-1.0, -1.0, -0.5, 0.0])
    found = attacked("ffgsm", linear, X, noise, step=0.125)
    assert found.tolist() == pytest.approx([0.525, 0.4, 1, 0])


def test_bim_starts_at_the_image_and_the_ramp_scales_its_step():
    found = attacked("bim", linear, X, torch.ones(4), 0.5, steps=2)
    assert (found - X).tolist() == pytest.approx([0.03, -0.03, 0.03, -0.03], abs=1e-6)


@given(st.sampled_from(IN_THE_BALL), st.floats(0, 0.9), st.floats(0, 0.9), st.integers(0, 999))
def test_stays_in_the_ball_and_in_range(name, eps, step, seed):
    x, noise = torch.rand(2, 50, generator=torch.Generator().manual_seed(seed))
    before = x.clone()
    found = attacked(
        name, lambda z: (9 * z).sin().sum(), x, 2 * noise - 1, eps=eps, step=step, steps=3
    )
    assert (found - x).abs().max() <= eps + 1e-6
    assert 0 <= found.min() <= found.max() <= 1
    assert torch.equal(x, before)


@pytest.mark.parametrize("name", names.BUILT_IN["attack.name"])
def test_no_step_waits_for_the_device(name):
    """A tensor on the meta device has no values, so reading one raises."""
    x = torch.empty(2, 1, 6, 6, device="meta")
    assert attacked(name, torch.sum, x, x, steps=2).shape == x.shape


@given(st.sampled_from(["fgsm", "bim"]), st.floats(0, 0.5), st.integers(0, 999))
def test_training_and_scoring_reach_the_same_images(name, eps, seed):
    def loss(z, y=None):
        return (9 * z).sin().sum()

    x = torch.rand(2, 1, 4, 4, generator=torch.Generator().manual_seed(seed))
    steps, stride = (1, 1) if name == "fgsm" else (3, 0.5)
    options = {"loss": loss, "random_start": False, "stop_early": False}
    scored = pgd(lambda z: z, x, None, Threat(eps), steps=steps, stride=stride, **options)
    assert torch.equal(scored, attacked(name, loss, x, x, eps=eps, step=eps * stride, steps=steps))
