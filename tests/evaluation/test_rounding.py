import pytest
import torch
from timm.layers import Mlp
from torch import nn

import muskox
from muskox import rng
from muskox.evaluation import attack_runner
from muskox.evaluation.target import Target


@pytest.mark.filterwarnings("ignore::muskox.MuskoxWarning")
def test_an_attack_that_only_rounding_let_win_is_run_again_without_it(monkeypatch):
    with rng.fork(0):
        model, x = nn.Sequential(nn.Flatten(), Mlp(64, 32, 4)), torch.rand(60, 1, 8, 8)
    y = model(x).argmax(1)

    def score():
        return muskox.evaluate(model, x, y, eps=0.03, attacks=["fab-t"]).robust

    exact = score()
    rough = Target(lambda x: model(x) - torch.tensor([0.002, 0.0, 0.002, 0.0]), x)
    monkeypatch.setattr(Target, "is_large", True)
    monkeypatch.setattr(Target, "roughen", lambda self: rough)
    assert 0 < exact < 0.9
    assert score() == pytest.approx(exact, abs=0.04)
    monkeypatch.setattr(attack_runner, "_DOUBT", 0)
    assert score() > exact + 0.1
