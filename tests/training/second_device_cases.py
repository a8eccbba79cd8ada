"""Small runs on the stand-in for a GPU. `test_second_device.py` gives them their own process."""

from contextlib import nullcontext

import pytest
import torch

import muskox
from muskox import rng
from muskox.training.backends import cuda_graphs, threads
from tests.support import linear, second_device
from tests.support.common import blobs, same, weights
from tests.support.second_device import WrongDevice

pytestmark = pytest.mark.filterwarnings("ignore::muskox.MuskoxWarning")

SMALL = {"device": "auto", "clients": 2, "training.steps": 1, "attack.steps": 1}
BATCH_NORM = {"model.head": "cosine"}
RESNET = {"model.name": "test_resnet", "model.pretrained": False, "model.widths": "auto"}
AUGMENTED = {
    "training.shift": 1,
    "training.flip": True,
    "training.warp": 1,
    "training.light": 0.5,
    "training.dim": 0.5,
    "training.jitter": 0.3,
}


def methods(objective, rule, attack):
    return {"objective.name": objective, "server.aggregator": rule, "attack.name": attack}


class PlainStream:
    """Lets the GPU's backend run, with nothing recorded."""

    def __init__(self, device):
        self.current = nullcontext
        self.wait_for_main = self.hand_to_main = lambda *_: None
        self.capture = lambda work: work


@pytest.fixture(scope="module", autouse=True)
def device():
    with second_device.installed() as device, pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_graphs, "Stream", PlainStream)
        patch.setattr(threads, "backend", cuda_graphs.backend)
        yield device


@pytest.fixture
def train(train):
    def run(changes, **arguments):
        return train(SMALL | changes, data=blobs(36), **arguments)

    second_device.operations.clear()
    yield run
    assert second_device.operations[torch.ops.aten.convolution_backward]


def test_the_stand_in_refuses_what_cuda_refuses(device):
    here, there = torch.ones(2), torch.ones(2, device=device)
    for mistake in (
        lambda: there + here,
        lambda: here[there.long()],
        lambda: here[0].add_(there[0]),
        lambda: there.uniform_(generator=rng.generator(0)),
        lambda: here.uniform_(generator=rng.generator(0, device=device)),
    ):
        with pytest.raises(WrongDevice):
            mistake()
    with pytest.raises((TypeError, RuntimeError)):
        there.numpy()
    assert (there[here.long()] + here[0]).cpu().tolist() == [2, 2]


@pytest.mark.parametrize(
    "changes",
    [
        methods("fedtrades", "fedadam", "bim") | {"objective.proximal": 0.1, "schedule.abr": 0.5},
        methods("calfat", "sfat", "nfgsm") | {"hostile.kind": "backdoor"},
        methods("mart", "median", "pgd-l2") | {"corruption.kind": "dark"},
        methods("dbfat", "krum", "occlusion") | {"clients": 5, "rounds": 1},
        methods("feddynat", "fednova", "fgsm") | {"training.optimizer": "adamw"},
        methods("scaffold", "clipped-mean", "ffgsm"),
        methods("fedrbn", "trimmed-mean", "pgd") | BATCH_NORM | {"schedule.n_a": 1},
        methods("fedbn", "fedavg", "pgd") | RESNET | {"precision": "bfloat16", "rounds": 1},
        BATCH_NORM | {"privacy.epsilon": 3, "backend": "eager", "objective.proximal": 0.1},
    ],
    ids=lambda changes: changes.get("objective.name", "private"),
)
def test_training(train, changes):
    assert all(value.isfinite().all() for value in weights(train(changes)).values())


def test_a_resumed_run_gives_the_cpus_weights(train):
    def stop(line):
        raise KeyboardInterrupt

    changes = {"objective.name": "fatcc", "server.momentum": 0.5, "server.average": 0.5}
    changes |= AUGMENTED | BATCH_NORM | {"backend": "eager", "precision": "float32"}
    with pytest.raises(KeyboardInterrupt):
        train(changes, out="resumed", on_round=stop)
    resumed, on_cpu = train(changes, out="resumed"), train(changes | {"device": "cpu"})
    assert same(weights(resumed), weights(on_cpu))


def test_the_recipe_for_photos_with_its_adviser_its_checks_and_its_trade(photo_models, monkeypatch):
    monkeypatch.setattr("muskox.report.writer.write_report", lambda *_, **__: None)
    monkeypatch.setattr("muskox.training.measurements.eps_check.FEWEST_ROUNDS", 1)
    monkeypatch.setattr("muskox.training.measurements.eps_check._EVERY", 2)
    settings = {"rounds": 3, "clients": 1, "model.enlarge": 1, "evaluation.attacks": "fgsm"}
    run = muskox.train(data=blobs(30, channels=3), settings=settings, progress=False)
    assert (run.path / "trade.json").exists()


def test_a_run_is_watched_and_scored(train):
    scored = {"evaluation.every": 1, "evaluation.attacks": "fgsm,pgd", "evaluation.samples": 4}
    run = train(scored | {"rounds": 1, "evaluation.augment": "dark"})
    assert 0 <= run.robust <= run.clean


@pytest.mark.parametrize(
    "choice",
    [
        {"suite": "quick"},
        {"attacks": ["bim", "square", "apgd-ce", "fab-t", "deepfool", "jitter"]},
        {"attacks": ["pgd"], "norm": "l2"},
    ],
    ids=["quick", "linf", "l2"],
)
def test_scoring(device, choice):
    model, x, y = linear.problem(classes=3, count=6)
    exact = linear.truth(model, x, y, 0.3, choice.get("norm", "linf"))
    second_device.operations.clear()
    assert muskox.evaluate(model.to(device), x, y, eps=0.3, queries=5, **choice).robust == exact
    assert second_device.operations[torch.ops.aten.addmm]
