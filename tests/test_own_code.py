"""The user's own modules and objectives, where they do something unusual."""

from functools import partial

import pytest
import torch
from support import same, weights
from torch import nn
from torch.nn import functional

from muskox import MuskoxError, MuskoxWarning, machine
from muskox.run.identity import own_code


def linear(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Linear(256, 3))


def scaled(model, x, y, perturb, context, scale=1.0):
    return functional.cross_entropy(scale * model(x), y), {}


def closure(scale):
    return lambda model, x, y, perturb, context: scaled(model, x, y, perturb, context, scale)


def test_a_gradient_penalty_trains_as_on_the_eager_path(train):
    def penalised(model, x, y, perturb, context):
        loss = functional.cross_entropy(model(x.requires_grad_()), y)
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        return loss + 1e3 * gradient.square().sum(), {}

    tuned, eager = (
        weights(train({"backend": name, "rounds": 1}, objective=penalised))
        for name in ("tuned", "eager")
    )
    torch.testing.assert_close(tuned, eager, atol=1e-5, rtol=1e-3)


def test_an_objective_that_draws_random_numbers_is_reproducible(train):
    def noisy(model, x, y, perturb, context):
        return functional.cross_entropy(model(x + 0.1 * torch.randn_like(x)), y), {}

    runs = [train({"workers": count, "threads": 1}, objective=noisy) for count in (1, 2)]
    assert same(*map(weights, runs))


def test_objectives_differ_by_their_code_and_their_numbers():
    kinds = [
        partial(scaled, scale=1),
        partial(scaled, scale=2),
        closure(1),
        closure(2),
        lambda *given: scaled(*given, 1),
        lambda *given: scaled(*given, 2),
    ]
    assert len({own_code(None, kind)["objective"] for kind in kinds}) == len(kinds)
    assert own_code(None, closure(1)) == own_code(None, closure(1))


def test_a_frozen_layer_makes_another_model():
    frozen = linear()
    frozen[1].bias.requires_grad_(False)
    assert own_code(frozen, None) != own_code(linear(), None) == own_code(linear(1), None)


def test_other_first_weights_are_not_silently_ignored(train):
    with pytest.warns(MuskoxWarning, match="began from other weights"):
        train(model=linear(1), out=train(model=linear()).path)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_modules_that_cannot_be_copied_say_why(train):
    with pytest.raises(MuskoxError, match="lazy layers"):
        train(model=nn.Sequential(nn.Flatten(), nn.LazyLinear(3)))
    with pytest.raises(MuskoxError, match="parametrizations"):
        train(model=nn.Sequential(nn.Flatten(), nn.utils.weight_norm(nn.Linear(256, 3))))


@pytest.mark.parametrize(
    ("stats", "message"),
    [({"each": torch.ones(4)}, "Only scalars"), ({"round": torch.ones(())}, "Rename")],
)
def test_statistics_that_cannot_be_logged_are_refused(train, stats, message):
    with pytest.raises(MuskoxError, match=message):
        train(objective=lambda *given: (scaled(*given)[0], stats))


def test_full_precision_restores_the_callers_tf32(request):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", before))
    with machine.full_precision(torch.device("cuda")):
        assert matmul.fp32_precision == "ieee"
    assert matmul.fp32_precision == "tf32"


def test_omp_num_threads_limits_the_cores(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert machine.cores() == 1
