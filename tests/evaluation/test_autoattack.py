import pyautoattack
import pytest
import torch

import muskox
from muskox import rng
from muskox.attacks.scoring import autoattack
from muskox.attacks.scoring.threat import Threat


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


@pytest.mark.parametrize(("shape", "loss"), [((1, 8, 8), "margin"), ((3, 6, 9), "ce")])
def test_square_ends_where_the_librarys_does_with_fewer_queries(shape, loss):
    with rng.fork(0):
        x, asked = torch.randint(0, 65, (30, *shape)) / 64, []  # so that no sum is rounded
        weights = torch.randint(-99, 100, (x[0].numel(), 5)) / 512

        def model(x):
            asked.append(len(x))
            return (x.flatten(1) - 0.5) @ weights

        y = model(x).argmax(1)
        theirs = pyautoattack.AutoAttack(model, eps=1 / 64, seed=0, device="cpu").square
        theirs.n_queries, theirs.rescale_schedule, theirs.loss = 600, True, loss
        expected, in_full = theirs.perturb(x, y), sum(asked)
        name = "square" if loss == "margin" else "square-ce"
        found = autoattack.attack(name, model, x, y, Threat(1 / 64), 5, 0, 600)
    assert 3 < (expected != x).flatten(1).any(1).sum() < 27
    assert torch.equal(found, expected)
    assert sum(asked) - in_full < 0.9 * in_full
