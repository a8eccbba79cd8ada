"""Threats other than small changes in L-infinity, on models whose answer is known."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import muskox
from muskox import MuskoxError
from muskox.attacks.scoring.threat import Threat
from muskox.evaluation import corruptions
from tests.support.common import TINY, attacked, same, weights, write_folder
from tests.support.faces_support import command
from tests.support.linear import Wrapped, problem, truth

pytestmark = [
    pytest.mark.filterwarnings("ignore::muskox.MuskoxWarning"),
    pytest.mark.usefixtures("short_autoattack"),
]


@torch.no_grad()
def sparse_truth(model, x, y, *, side=None, pixels=None):
    """Each pixel of a linear model does its worst at black or at white, whatever the others do."""
    weight, logits = model[1].weight, model(x)
    slope = weight - weight[y][:, None]
    harm = torch.maximum(slope * (1 - x.flatten(1)[:, None]), -slope * x.flatten(1)[:, None])
    if pixels:
        worst = harm.topk(pixels).values.sum(2)
    else:
        windows = functional.avg_pool2d(harm.view(len(x), -1, *x.shape[2:]), side, 1) * side**2
        worst = windows.amax((2, 3))
    return int((logits.gather(1, y[:, None]) - logits - worst >= 0).all(1).sum()) / len(x)


def far_apart(count=60):
    """Images that are well inside their class, so that some withstand a whole pixel."""
    model, x, _ = problem(classes=4, count=count)
    y = torch.arange(count) % 4
    push = model[1].weight[y].sign().view_as(x).detach() * torch.linspace(0, 0.25, count).view(
        -1, 1, 1, 1
    )
    return model, (x + push).clamp(0, 1), y


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.01), ("l2", 0.05)])
def test_deepfool_finds_the_nearest_boundary_of_a_linear_model(norm, eps):
    model, x, y = problem()
    score = muskox.evaluate(model, x, y, eps=eps, norm=norm, attacks=["deepfool"])
    assert 0 < score.robust == truth(model, x, y, eps, norm) < score.clean


def test_jitter_comes_close_to_the_truth_whatever_the_scale_of_the_logits():
    model, x, y = problem()
    huge = Wrapped(model, after=lambda logits: 1e4 * logits)
    for each in (model, huge):
        score = muskox.evaluate(each, x, y, eps=0.01, attacks=["jitter"])
        assert truth(model, x, y, 0.01) <= score.robust <= truth(model, x, y, 0.01) + 0.05


def test_one_pixel_finds_the_worst_pixel_without_a_gradient():
    model, x, y = far_apart(12)
    blind = Wrapped(model, before=torch.Tensor.detach)
    score = muskox.evaluate(blind, x, y, eps=1, norm="l0", attacks=["one-pixel"])
    assert 0 < score.robust == sparse_truth(model, x, y, pixels=1) < score.clean


@pytest.mark.parametrize(("suite", "slack"), [("quick", 0.05), ("standard", 0.02)])
def test_the_patch_suites_come_close_to_the_worst_patch(suite, slack):
    model, x, y = far_apart()
    score, worst = (
        muskox.evaluate(model, x, y, eps=1 / 3, norm="patch", suite=suite),
        sparse_truth(model, x, y, side=2),
    )
    assert 0 < worst <= score.robust <= worst + slack < score.clean
    assert [warning["code"] for warning in score.warnings] == ["no-standard-suite"]


@given(st.integers(0, 99), st.integers(1, 9), st.integers(1, 9), st.floats(0.01, 1))
def test_a_sparse_threat_allows_no_more_than_it_says_and_keeps_what_it_allows(seed, h, w, eps):
    x, other = torch.rand(2, 2, 3, h, w, generator=torch.Generator().manual_seed(seed))
    for threat in (Threat(eps, "patch"), Threat(round(9 * eps), "l0")):
        found = threat.around(x).project(other)
        changed = (found != x).any(1)
        if threat.norm == "l0":
            assert changed.sum((1, 2)).tolist() == [min(threat.eps, h * w)] * 2
        else:
            spans = [changed.any(axis).sum(1).tolist() for axis in (2, 1)]
            assert spans == [[side] * 2 for side in threat.around(x).sides]
        assert torch.equal(threat.around(x).project(found), found)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"eps": 0.1, "attacks": ["one-pixel"]}, "needs evaluation.norm=l0"),
        ({"eps": 0.2, "norm": "patch", "suite": "fatcc"}, "autoattack.*square cannot attack"),
        ({"eps": 5, "norm": "patch"}, "share of a side"),
        ({"eps": 0.5, "norm": "l0"}, "whole number of pixels"),
    ],
)
def test_an_attack_or_an_eps_that_does_not_fit_the_norm_is_refused(arguments, message):
    with pytest.raises(MuskoxError, match=message):
        muskox.evaluate(*problem(), **arguments)


def test_training_in_l2_reaches_the_worst_point_of_the_ball():
    x, slope = torch.full((2, 1, 4, 4), 0.5), torch.arange(-16.0, 16).view(2, 1, 4, 4) * 1e-25
    options = {"attack.radius": 0.6}
    found = attacked("pgd-l2", lambda z: (z * slope).sum(), x, 0 * x, ramp=0.5, **options)
    torch.testing.assert_close(
        (found - x).flatten(1), 0.3 * functional.normalize(1e25 * slope.flatten(1))
    )


@pytest.mark.parametrize(
    ("changes", "threat"),
    [
        ({"attack.name": "pgd-l2", "attack.radius": 1.5}, ("l2", 1.5)),
        ({"attack.name": "occlusion"}, ("patch", 0.3)),
        ({"attack.name": "occlusion", "evaluation.eps": 0.1}, ("linf", 0.1)),
        ({"attack.name": "occlusion", "evaluation.attacks": "ffgsm"}, ("linf", 0.05)),
        ({"attack.name": "pgd-l2", "evaluation.norm": "linf"}, ("linf", 0.05)),
    ],
)
def test_a_defence_is_scored_against_its_own_threat_unless_another_is_asked(train, changes, threat):
    scored = {"evaluation.suite": "quick", "evaluation.samples": 8, "evaluation.every": 1}
    run = train(changes | scored)
    evaluation = run.summary["evaluation"]
    assert (evaluation["norm"], evaluation["eps"]) == threat
    assert same(weights(train(changes | scored, out=run.path)), weights(run))


def test_an_eps_given_later_is_in_linf_unless_a_norm_comes_with_it(capsys):
    write_folder("photos")
    muskox.train(data="photos", out="a", settings=TINY | {"attack.name": "occlusion"})

    def threats(*options):
        said = json.loads(command(capsys, "evaluate", "a", "--json", *options).out)
        return [(e["norm"], e["eps"]) for e in (said if isinstance(said, list) else [said])]

    assert threats() == [("patch", 0.3)]
    assert threats("--eps", "0.1") == [("linf", 0.1)]
    assert threats("--eps", "1,2", "--set", "evaluation.norm=l0") == [("l0", 1), ("l0", 2)]


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_each_everyday_fault_changes_an_image_a_little_and_always_alike(channels):
    x = torch.rand(3, channels, 32, 40, generator=torch.Generator().manual_seed(0))
    for (kind, change), again in zip(
        corruptions.make_all().items(), corruptions.make_all().values(), strict=True
    ):
        found = change(x)
        assert torch.equal(found, again(x)), kind
        assert 0 <= found.min() <= found.max() <= 1
        assert 0.005 < (found - x).abs().mean() < 0.5, kind
