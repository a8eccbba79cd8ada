import pyautoattack
import torch

import muskox
from muskox import rng


def test_the_standard_suite_agrees_with_autoattack_run_directly():
    with rng.fork(0):
        layers = (
            torch.nn.Flatten(),
            torch.nn.Linear(36, 32),
            torch.nn.Tanh(),
            torch.nn.Linear(32, 10),
        )
        model, x = torch.nn.Sequential(*layers).eval(), torch.rand(40, 1, 6, 6)
        y = model(x).argmax(1)
        attacked, _ = pyautoattack.AutoAttack(model, eps=0.02, seed=0).run_standard_evaluation(x, y)
    direct = int((model(attacked).argmax(1) == y).sum()) / 40
    assert 0.1 < direct < 0.9
    assert muskox.evaluate(model, x, y, eps=0.02, suite="standard").robust == direct
