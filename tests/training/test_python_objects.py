"""The user's own modules and objectives, where they do something unusual."""

import random
import subprocess
import sys
import threading
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from muskox import MuskoxError, MuskoxWarning, cpu, machine
from muskox.training.setup import object_hash
from tests.support.common import same, snapshot, weights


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


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), np.random.rand, random.random])
def test_an_objective_that_draws_random_numbers_is_reproducible(train, draw):
    def noisy(model, x, y, perturb, context):
        noise = draw() if context.round > 1 else 0
        return functional.cross_entropy(model(x + 0.1 * noise), y), {}

    runs = [train({"workers": count, "threads": 1}, objective=noisy) for count in (1, 2)]
    assert same(*map(weights, runs))


def reading(held):
    return lambda model, x, y, perturb, context: scaled(model, x, y, perturb, context, held())


HOLDERS = {
    "list": (lambda scale: [scale], lambda held: held[0]),
    "dict": (lambda scale: {"scale": scale}, lambda held: held["scale"]),
    "arguments": (lambda scale: Namespace(weight=scale), lambda held: held.weight),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_losses_that_differ_only_in_what_they_read_never_share_a_result(train, kind):
    hold, read = HOLDERS[kind]
    one, two = (reading(partial(read, hold(scale))) for scale in (1.0, 2.0))
    first, second = (train(objective=each, out=None) for each in (one, two))
    assert first.path != second.path
    assert not same(weights(first), weights(second))
    before = snapshot(first)
    with pytest.raises(MuskoxError, match="cannot tell that it had this objective"):
        train(objective=two, out=first.path)
    assert snapshot(first) == before
    assert same(weights(train(objective=one, out=first.path)), weights(train(objective=one)))


def test_a_loss_that_differs_in_one_early_round_is_another_run(train):
    def warming(rounds):
        return lambda *given: scaled(*given, 2.0 if given[-1].round <= rounds else 1.0)

    run = train({"rounds": 4}, objective=warming(1))
    with pytest.raises(MuskoxError, match="different run"):
        train({"rounds": 4}, objective=warming(2), out=run.path)


def test_the_same_objects_resume_across_a_change_of_rounds(train):
    given = {"objective": closure(2), "model": linear()}
    rounds, run = [], train(**given)
    train({"rounds": 3}, **given, out=run.path)
    train({"rounds": 4}, **given, out=run.path, on_round=rounds.append)
    assert [line["round"] for line in rounds] == [4]


def test_the_users_word_spares_the_check(train):
    steps = []
    run = train(objective=closure(1))
    counting = reading(lambda: steps.append(1) or 1.0)
    assert train(objective=counting, out=run.path, same_code=True).clean == run.clean
    assert not steps


def test_another_module_is_another_run(train):
    run, frozen = train(model=linear()), linear()
    frozen[1].bias.requires_grad_(False)
    for other in (frozen, linear().append(nn.Tanh()), linear().append(nn.Linear(3, 3))):
        with pytest.raises(MuskoxError, match="different run"):
            train(model=other, out=run.path)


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
    assert cpu.cores() == 1


SCRIPT = """
import abc, torch
from torch import nn
from muskox.training.setup import object_hash
NAMES = {"a", "b", "c"}
def twice(x): return x * WIDTH
class Net(nn.Module, abc.ABC):
    def __init__(self):
        super().__init__()
        self.model = nn.Linear(4, 3)
    def forward(self, x): return self.model(twice(x)) * len(NAMES) * (x.dtype in {"a", "b", "c"})
model = Net()
for WIDTH in (2, 3):
    print(object_hash.hash_objects(model, lambda *given: given[0](given[1]).sum()))
"""


def test_a_scripts_objects_are_known_again_in_another_process_until_a_global_changes():
    (first, other), (again, _) = (
        subprocess.check_output([sys.executable, "-c", SCRIPT]).split() for _ in range(2)
    )
    assert first == again != other
    assert b"None" not in first


def test_an_object_that_cannot_be_hashed_needs_the_users_word(train):
    lock = threading.Lock()
    loss = reading(lambda: 1.0 + lock.locked())
    run = train(objective=loss)
    with pytest.raises(MuskoxError, match="same_code=True"):
        train(objective=loss, out=run.path)
    assert train(objective=loss, out=run.path, same_code=True).clean == run.clean


@pytest.mark.parametrize(
    "loss",
    [
        "import lab.terms\ndef loss(x): return lab.terms.term(x)",
        "def loss(x):\n    from lab.terms import term\n    return term(x)",
        "from lab.terms import cached\ndef loss(x): return cached(x)",
    ],
)
def test_an_edited_helper_is_never_taken_for_the_same(loss, monkeypatch):
    def hashed(factor):
        Path(f"{factor}/lab").mkdir(parents=True)
        terms = (
            f"import functools\ndef term(x): return x * {factor}\ncached = functools.cache(term)"
        )
        Path(f"{factor}/lab/terms.py").write_text(terms)
        monkeypatch.syspath_prepend(Path(str(factor)).resolve())
        for name in ("lab", "lab.terms"):
            sys.modules.pop(name, None)
        exec(loss, names := {"__name__": "script"})
        return object_hash.hash_objects(None, names["loss"])

    first, second = hashed(1), hashed(7)
    assert first is None or first != second
