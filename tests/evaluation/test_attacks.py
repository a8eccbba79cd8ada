"""Each attack against a linear model, and the evaluator's distrust of them all."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import muskox
from muskox import rng
from muskox.attacks.scoring import autoattack
from muskox.attacks.scoring.threat import Threat
from muskox.evaluation import suites, target
from muskox.evaluation.metrics import wilson
from tests.support.linear import Wrapped, problem, survivors, truth

pytestmark = [
    pytest.mark.filterwarnings("ignore::muskox.MuskoxWarning"),
    pytest.mark.usefixtures("short_autoattack"),
]
EPS = {"linf": 0.012, "l2": 0.06}


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("attack", ["fgsm", "bim", "pgd", "apgd-ce", "apgd-t", "fab-t"])
def test_finds_the_exact_worst_case_between_two_classes(attack, norm):
    model, x, y = problem(2)
    score = muskox.evaluate(model, x, y, eps=EPS[norm], norm=norm, attacks=[attack])
    assert score.robust == truth(model, x, y, EPS[norm], norm) < score.clean - 0.15


@pytest.mark.parametrize(
    ("attack", "norm"),
    [("ffgsm", "linf"), ("square", "linf"), ("square-ce", "linf"), ("square", "l2")],
)
def test_an_inexact_attack_gets_part_of_the_way_and_never_past(attack, norm):
    model, x, y = problem(2, side=10)
    score = muskox.evaluate(model, x, y, eps=EPS[norm], norm=norm, attacks=[attack], queries=300)
    exact = truth(model, x, y, EPS[norm], norm)
    assert exact <= score.robust <= score.clean - (score.clean - exact) / 4


def test_square_keeps_to_its_budget():
    model, x, y = problem(2)

    def calls(queries):
        made = []
        muskox.evaluate(
            lambda x: made.append(1) or model(x),
            x,
            y,
            eps=1e-6,
            attacks=["square"],
            queries=queries,
        )
        return len(made)

    assert 70 < calls(150) - calls(50) <= 100  # it skips a proposal that repeats one


@pytest.mark.parametrize(("suite", "norm"), [("quick", "linf"), ("quick", "l2"), ("fatcc", "linf")])
def test_a_suite_finds_the_exact_worst_case_among_ten_classes(suite, norm):
    model, x, y = problem()
    score = muskox.evaluate(model, x, y, eps=EPS[norm], norm=norm, suite=suite, queries=100)
    assert score.robust == truth(model, x, y, EPS[norm], norm)
    assert score.robust == min(row["accuracy"] for row in score.attacks)
    assert not score.warnings
    if suite == "fatcc":
        assert [row["name"] for row in score.attacks] == [
            "FGSM",
            "BIM",
            "PGD-40",
            "Square",
            "AutoAttack",
        ]


@pytest.mark.parametrize("classes", [2, 3, 9, 105])
def test_autoattack_runs_for_any_number_of_classes(classes):
    model, x, y = problem(classes, count=20)
    score = muskox.evaluate(model, x, y, eps=0.008, suite="standard")
    assert score.robust == truth(model, x, y, 0.008) > 0
    assert [warning["code"] for warning in score.warnings] == ["non-standard"] * (classes < 10)


@pytest.mark.parametrize("cheat", [lambda x: 1 - x, lambda x: x * torch.nan, lambda x: x.mul_(-50)])
def test_an_attack_that_leaves_the_ball_gains_nothing(monkeypatch, cheat):
    model, x, y = problem()
    before = x.clone()
    monkeypatch.setattr(suites.SuiteAttack, "__call__", lambda self, model, x, *_: cheat(x))
    assert muskox.evaluate(model, x, y, eps=0.005).robust >= truth(model, x, y, 0.005) > 0.4
    assert torch.equal(x, before)


def test_the_headline_is_the_worst_case_for_each_image(monkeypatch):
    x, y = torch.full((10, 1, 2, 2), 0.55), torch.ones(10, dtype=torch.long)

    def attack(self, model, x, *_):
        x[{"FGSM": slice(0, 3), "BIM": slice(3, 7)}.get(self.label, slice(0))] = 0
        return x

    monkeypatch.setattr(suites.SuiteAttack, "__call__", attack)
    score = muskox.evaluate(
        lambda x: torch.stack([1 - x, x], 1).mean((2, 3, 4)), x, y, eps=0.1, attacks=["fgsm", "bim"]
    )
    assert [row["accuracy"] for row in score.attacks] == [0.7, 0.6]
    assert (score.robust, score.interval) == (0.3, wilson(3, 10))


@pytest.fixture
def batches(monkeypatch):
    """The attack's label and the size of each batch that is really attacked."""
    made, original = [], suites.SuiteAttack.__call__
    monkeypatch.setattr(
        suites.SuiteAttack,
        "__call__",
        lambda self, model, x, *rest: (
            made.append((self.label, len(x))) or original(self, model, x, *rest)
        ),
    )
    return made


def test_broken_images_are_not_attacked_again(batches):
    model, x, y = problem()
    score = muskox.evaluate(model, x, y, eps=0.012, suite="standard")
    left = [
        round(60 * share) for share in (score.clean, *(row["accuracy"] for row in score.attacks))
    ]
    assert batches[:3] == list(zip(["PGD-10", "APGD-CE", "APGD-T"], left, strict=False))


def test_batches_shrink_to_the_memory_bound(batches, monkeypatch):
    model, x, y = problem(2)
    monkeypatch.setattr(target, "MEMORY_BYTES", 100_000)
    assert muskox.evaluate(model, x, y, eps=0.012, attacks=["pgd"]).robust == truth(
        model, x, y, 0.012
    )
    assert max(size for _, size in batches) == 100_000 // (1.5 * (60 * 144 + 2 * 144 + 2 * 8))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_the_memory_bound_counts_activations_that_no_gradient_needs(mode):
    model, x, _ = problem(2)

    def wasteful(x):
        with mode():
            for _ in range(5):  # each is freed before the next is made
                shift = x.detach().flatten(1).repeat(1, 2**16).mean(1).view(-1, 1, 1, 1)
        return model(x - shift)

    activation = 36 * 4 * 2**16
    assert 0.25 < target.Target(wasteful, x[:4]).batch_size * activation / target.MEMORY_BYTES < 0.5


def test_square_alone_serves_autoattack_too(batches):
    model, x, y = problem(2, count=10)
    score = muskox.evaluate(model, x, y, eps=0.012, suite="fatcc")
    assert [size for label, size in batches if label == "Square"] == [9]
    assert score.robust == truth(model, x, y, 0.012) > 0


@given(st.integers(1, 60), st.integers(1, 60))
@example(3, 8)
@example(14, 14)
@example(24, 24)
@example(28, 40)
def test_square_in_l2_takes_images_of_any_shape(height, width):
    def model(x):
        assert x.shape[1:] == (3, height, width)
        return torch.stack([x[:, 0, 0, 0] * 0 + 1, (x - 0.5).flatten(1).norm(dim=1)], 1)

    x, y = torch.full((2, 3, height, width), 0.5), torch.zeros(2, dtype=torch.long)
    with rng.fork(0):
        attacked = autoattack.attack("square", model, x, y, Threat(0.1, "l2"), 2, 0, 10)
    moved = model(attacked)[:, 1]
    assert (moved <= 0.1 + 1e-5).all()


def test_square_in_l2_breaks_images_whose_shape_it_cannot_tile():
    model, x, y = problem(2, side=14)
    score = muskox.evaluate(model, x, y, eps=0.06, norm="l2", attacks=["square"], queries=500)
    exact = truth(model, x, y, 0.06, "l2")
    assert exact <= score.robust <= score.clean - (score.clean - exact) / 4


@pytest.mark.parametrize(
    "twist",
    [lambda x: 2 * x.detach() - x, lambda x: x + (x * 255).round().detach() / 255 - x.detach()],
    ids=["another gradient", "other outputs off the clean images"],
)
def test_the_cache_tells_apart_models_with_the_same_weights_and_clean_outputs(
    batches, tmp_path, twist
):
    model, x, y = problem(2)
    x = (x * 255).round() / 255
    assert torch.allclose(twist(x), x)
    for before in (twist, lambda x: x, lambda x: x):
        muskox.evaluate(Wrapped(model, before), x, y, eps=0.012, attacks=["bim"], cache=tmp_path)
    assert [label for label, _ in batches].count("BIM") == 2


def test_finished_attacks_outlive_an_interruption(batches, tmp_path, monkeypatch):
    model, x, y = problem(3)
    whole, recording = muskox.evaluate(model, x, y, eps=0.012), suites.SuiteAttack.__call__

    def interrupt(self, *given):
        if self.label == "APGD-T":
            raise KeyboardInterrupt
        return recording(self, *given)

    with monkeypatch.context() as patch:
        patch.setattr(suites.SuiteAttack, "__call__", interrupt)
        with pytest.raises(KeyboardInterrupt):
            muskox.evaluate(model, x, y, eps=0.012, cache=tmp_path)
    batches.clear()
    assert muskox.evaluate(model, x, y, eps=0.012, cache=tmp_path) == whole
    assert batches[0][0] == "APGD-T"
    for other, eps in ((problem(3, seed=1)[0], 0.012), (model, 0.013)):
        batches.clear()
        muskox.evaluate(other, x, y, eps=eps, cache=tmp_path)
        assert batches[0][0] == "Margin, with restarts"


def test_transfer_attacks_are_made_on_the_surrogate_and_scored_on_the_model():
    model, x, y = problem(2)

    def accuracies(surrogate):
        score = muskox.evaluate(
            model, x, y, eps=0.012, suite="flats", queries=20, surrogate=surrogate
        )
        return score, {row["name"]: row["accuracy"] for row in score.attacks}

    _, twin = accuracies(model)
    assert twin["FGSM, transfer"] == twin["FGSM"] == truth(model, x, y, 0.012)
    score, stranger = accuracies(problem(2, seed=1)[0])
    assert len(stranger) == 6
    assert stranger["FGSM, transfer"] > stranger["FGSM"] + 0.1
    assert score.robust == stranger["FGSM"]


def test_accuracy_by_class_eps_and_corruption():
    model, x, y = problem(2, count=100)
    score, standing = muskox.evaluate(model, x, y, eps=0.012), survivors(model, x, y, 0.012)
    exact = [float(standing[y == label].float().mean()) for label in (0, 1)]
    assert [row["robust"] for row in score.by_class] == pytest.approx(exact)
    assert score.worst_class["robust"] == pytest.approx(min(exact))
    assert len(score.by_eps) == 7
    assert all(point["accuracy"] == truth(model, x, y, point["eps"]) for point in score.by_eps)
    assert score.by_corruption["dark"] == int((model(x * 0.15).argmax(1) == y).sum()) / 100


def test_the_interval_is_wilsons():
    assert wilson(50, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)


@given(st.sampled_from(["linf", "l2"]), st.floats(0, 1), st.floats(0, 1e6), st.integers(0, 99))
def test_projection_lands_in_the_ball_and_in_range(norm, eps, spread, seed):
    x, noise = torch.rand(2, 3, 1, 4, 4, generator=torch.Generator().manual_seed(seed))
    found = Threat(eps, norm).around(x).project(x + spread * (noise - 0.5))
    assert (found - x).flatten(1).norm(
        p=torch.inf if norm == "linf" else 2, dim=1
    ).max() <= eps + 1e-6
    assert 0 <= found.min() <= found.max() <= 1
