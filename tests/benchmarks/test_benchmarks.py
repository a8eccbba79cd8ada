"""The benchmark's contenders do the same work, and its table says what was measured."""

from dataclasses import replace

import pytest
import torch

from benchmarks import arithmetic, gpu_check, launching, preparation, races
from benchmarks.contenders import plain_loop, product
from benchmarks.launching import Measurement
from muskox import machine

# No random start and one batch a client leave nothing to chance. Round 2 has prototypes.
DETERMINISTIC = {
    "device": "cpu",
    "precision": "float32",
    "rounds": 2,
    "attack.name": "bim",
    "attack.steps": 2,
}
# A gradient's sign can flip with the order of a sum, so the match is not exact.
TOLERANCE = 0.02


@pytest.fixture(autouse=True)
def _restore_cudnn_benchmark(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("cnn")
    data = preparation.resized("sample", 150, scratch)
    return preparation.prepare("fatcc-fashion", data, DETERMINISTIC, scratch)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """One round: in a second, BatchNorm on so few images magnifies rounding errors."""
    scratch = tmp_path_factory.mktemp("resnet")
    changes = DETERMINISTIC | {"rounds": 1, "clients": 2, "attack.steps": 1, "image_size": 16}
    return preparation.prepare(
        "fatcc-cifar10", preparation.cifar_shaped(20, scratch), changes, scratch
    )


def trained(contender, work):
    with machine.threads(1):  # more gain nothing at this size, and crawl on a busy machine
        return contender.train(work, lambda: None)


def gap(weights, reference, work, suffixes=("weight", "bias")):
    """The distance between two results, as a share of how far training moved the reference."""
    first = work.first_weights()
    names = [name for name in first if name.endswith(suffixes)]
    ours, theirs, start = (
        torch.cat([each[name].flatten() for name in names]) for each in (weights, reference, first)
    )
    return float((ours - theirs).norm() / (theirs - start).norm())


def assert_same_training(weights, work):
    reference = trained(plain_loop, work)
    assert gap(weights, reference, work) < TOLERANCE
    if work.model == "resnet18":
        assert gap(weights, reference, work, ("running_mean", "running_var")) < TOLERANCE


@pytest.mark.parametrize("name", ["cnn", "resnet"])
def test_muskox_ends_with_the_plain_loops_weights(name, request):
    work = request.getfixturevalue(name)
    assert_same_training(trained(product, work), work)


@pytest.mark.parametrize(("name", "processes"), [("cnn", 2), ("resnet", 1)])
def test_pfl_ends_with_the_plain_loops_weights(name, processes, request):
    pytest.importorskip("pfl")
    work = request.getfixturevalue(name)
    assert_same_training(launching.final_weights(launching.pfl_research(processes), work), work)


@pytest.mark.parametrize("change", [{"steps": 1}, {"temperature": 1e9}, {"beta": 0}])
def test_other_work_would_be_noticed(cnn, change):
    other = trained(plain_loop, replace(cnn, **change))
    assert gap(other, trained(plain_loop, cnn), cnn) > 2 * TOLERANCE


def test_an_attack_step_counts_a_forward_pass_and_an_input_gradient(cnn):
    forward = 2 * (24 * 24 * 10 * 25 + 8 * 8 * 20 * 250 + 320 * 120 + 120 * 80 + 80 * 10)
    added = arithmetic.round_flops(replace(cnn, steps=3)) - arithmetic.round_flops(cnn)
    assert added == 2 * forward * cnn.images


def test_the_ratio_is_against_the_faster_other_contender_repeat_by_repeat():
    def entry(contender, *seconds):
        return races.Entry(contender, [Measurement(9, [s], s, 2**20, None) for s in seconds])

    entries = [
        entry(launching.plain_loop(), 9, 9, 9),
        entry(launching.pfl_research(2), 4, 6, 8),
        entry(launching.product("float32"), 2, 2, 1),
    ]
    table = races.table([races.Race("CNN, CPU", entries), races.Race("CNN, GPU", [])])
    assert "| 3.00x (2.00 to 8.00), pfl, 2 processes |" in table
    assert "| CNN, GPU | not measured |" in table


def test_the_gpu_check_runs_every_robust_preset_and_reports_each_kind_of_end(tmp_path):
    quick = {"rounds": 1, "evaluation.suite": "none", "precision": "float32", "training.epochs": 1}
    runs = gpu_check.short_runs("cpu", tmp_path, 40, **quick)
    assert sorted(runs) == ["robust-cifar10", "robust-faces", "robust-fashion", "robust-mnist"]
    assert sum(gpu_check.SECONDS.values()) < 9 * 60
    ends = [(["this"], 60), (["absent"], 60), (["timeit", "import time; time.sleep(9)"], 0.2)]
    found = [gpu_check.part(module, tmp_path / "none", limit)["status"] for module, limit in ends]
    assert found == ["passed", "failed", "out of time"]
