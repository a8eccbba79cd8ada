"""The quick suite, which gives APGD only the images nearest to a wrong answer."""

import pytest
import torch
from torch import nn

import muskox
from muskox import rng
from muskox.attacks.scoring import autoattack, rivals
from muskox.attacks.scoring.threat import Threat

pytestmark = pytest.mark.filterwarnings("ignore::muskox.MuskoxWarning")
EPS, IMAGES = 0.015, 120


@pytest.fixture
def case(monkeypatch):
    """A linear model, its images, and how many of them are robust, worked out exactly."""
    monkeypatch.setattr("muskox.evaluation.target._LARGE", 1)
    with rng.fork(0), torch.no_grad():
        layer, x = nn.Linear(16, 4), torch.rand(IMAGES, 1, 4, 4) / 2 + 0.25
        model = nn.Sequential(nn.Flatten(), layer)
        layer.bias.sub_(model(x).mean(0))
        y = (logits := model(x)).argmax(1)
        reach = EPS * (layer.weight[y][:, None] - layer.weight).abs().sum(2)
        robust = int((logits.gather(1, y[:, None]) - logits >= reach).all(1).sum())
    assert 0.3 * IMAGES < robust < 0.8 * IMAGES
    return model, (x, y), robust


def test_it_finds_the_exact_figure_and_spares_most_images_apgd(case, monkeypatch):
    model, data, robust = case
    given, attack = [], autoattack.attack

    def spy(name, model, x, *rest):
        given.append((name, len(x)))
        return attack(name, model, x, *rest)

    monkeypatch.setattr(autoattack, "attack", spy)
    assert muskox.evaluate(model, *data, eps=EPS, progress=False).robust == robust / IMAGES
    assert given == [("apgd-ce", 8), ("apgd-t", 8), ("square", 8)]


def test_apgd_goes_on_for_as_long_as_it_breaks_what_the_short_attack_missed(case, monkeypatch):
    model, data, robust = case
    monkeypatch.setattr(rivals, "attack", lambda model, x, *_: x)
    assert muskox.evaluate(model, *data, eps=EPS, progress=False).robust == robust / IMAGES


def test_a_small_model_gets_restarts(case, monkeypatch):
    model, data, robust = case
    monkeypatch.setattr("muskox.evaluation.target._LARGE", 10**6)
    found = muskox.evaluate(model, *data, eps=EPS, progress=False)
    assert found.robust == robust / IMAGES
    assert found.attacks[0]["name"] == "Margin, with restarts"


def test_restarts_break_images_whose_own_gradient_is_zero():
    def model(x):
        return torch.cat([torch.ones_like(x[:, 0, 0]), 20 * (x[:, 0, 0] - 0.52).relu()], 1)

    x, y, threat = torch.full((50, 1, 1, 1), 0.5), torch.zeros(50).long(), Threat(0.1)
    with rng.fork(0):
        assert not model(rivals.attack(model, x, y, threat, None)).argmax(1).any()
        attacked = rivals.attack(model, x, y, threat, 14)
    assert model(attacked).argmax(1).sum() >= 45
    assert (attacked - x).abs().max() <= 0.1 + 1e-6
