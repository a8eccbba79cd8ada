"""Every fast path against the plain eager one."""

import threading
import time
from contextlib import nullcontext
from dataclasses import replace
from typing import ClassVar

import pytest
import torch
from torch import nn

from muskox import events, machine
from muskox.methods import schedules
from muskox.training import server_step
from muskox.training.backends import cuda_graphs, eager, threads
from muskox.training.client.trainer import Trainer
from tests.support.common import CLASSIFYING, WITH_STATE, blobs, make_job, needs_gpu, weights

BUSY = {
    "objective.name": "fatcc",
    "objective.alpha": 1,
    "clients": 5,
    "rounds": 3,
    "attack.ramp": 3,
    "schedule.n_a": 3,
    "training.epochs": 2,
    "training.batch_size": 8,
    "threads": 1,
}
SHORT = {"rounds": 1, "clients": 3, "training.steps": 3}
RESNET = {"model.name": "test_resnet", "model.pretrained": False, "training.lr": 0.003, "rounds": 1}


def distance(first, second, start):
    """The gap between two results, as a share of how far training moved the weights."""

    def flat(values):
        return torch.cat(
            [values[name].flatten().cpu() for name in start if name.endswith(("weight", "bias"))]
        )

    return float((flat(first) - flat(second)).norm() / (flat(second) - flat(start)).norm())


def run(job, state, backend):
    with machine.threads(1):
        for round_ in range(1, job.settings.rounds + 1):
            results = backend(state, schedules.plan(job.settings, round_))
            state = server_step.step(job, state, results).state
    return state


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        (BUSY | {"schedule.n_a": 0}, 1e-4),
        (BUSY, 3e-3),  # rounding flips a few of the attack's signs
        (RESNET | {"precision": "float32", "training.batch_size": 100}, 3e-3),
        (RESNET | {"precision": "int16", "training.batch_size": 100}, 0.2),
        (RESNET | {"precision": "bfloat16", "training.batch_size": 100}, 0.4),
    ],
)
def test_the_tuned_cpu_path_follows_the_eager_one(changes, tolerance):
    job, start = make_job(changes, data=blobs(side=32))
    plain = replace(job, settings=job.settings.model_copy(update={"precision": "float32"}))
    with threads.backend(job) as backend:
        tuned = run(job, start, backend)
    assert (
        distance(tuned.weights, run(plain, start, eager.backend(plain)).weights, start.weights)
        < tolerance
    )


def test_few_updates_wait_however_many_clients_there_are(monkeypatch):
    job, state = make_job({"clients": 90, "workers": 2}, data=blobs(400))
    monkeypatch.setattr(threads, "_MOST_WAITING", 6)
    started, original = [], Trainer.run
    monkeypatch.setattr(Trainer, "run", lambda *given: started.append(1) or original(*given))
    with threads.backend(job) as backend:
        for position, result in enumerate(backend(state, schedules.plan(job.settings, 1))):
            time.sleep(0.3 if position == 0 else 0)
            assert result.update.client == position
            assert len(started) <= position + 1 + 6
    assert len(started) == 90


def test_three_equal_clients_share_two_workers_to_the_end(monkeypatch):
    job, state = make_job({"data.split": "iid", "workers": 2, "training.batch_size": 3})
    order, together = [], threading.Lock()

    def step(self, *_):
        with together:
            order.append(self)
        time.sleep(0.002)
        return {}

    monkeypatch.setattr(Trainer, "step", step)
    with threads.backend(job) as backend:
        list(backend(state, schedules.plan(job.settings, 1)))
    # Handing out whole clients would leave the third to run alone.
    assert len(set(order[: len(order) // 3])) == 3
    assert len(set(order[-len(order) // 3 :])) >= 2


@pytest.mark.parametrize(
    "changes",
    [
        model | {"objective.name": name}
        for model in ({}, RESNET)
        for name in sorted({*CLASSIFYING} - {*WITH_STATE})
    ],
    ids=lambda changes: f"{changes['objective.name']}-{changes.get('model.name', 'cnn')}",
)
def test_the_step_never_syncs_with_the_host(changes):
    job, _ = make_job({"attack.steps": 1} | changes, data=blobs(30))
    assert cuda_graphs.find_obstacle(job) is None


class Branching(nn.Linear):
    capturable = True

    def forward(self, x):
        return super().forward(x.flatten(1) / 2 if x.max() > 2 else x.flatten(1))


class RecordingStream:
    """Stands in for a CUDA stream. Like a graph, it replays operations on the tensors it saw."""

    replays: ClassVar[list] = []

    def __init__(self, device):
        self.current = nullcontext
        self.wait_for_main = self.hand_to_main = lambda *_: None

    def capture(self, work):
        with Tape() as tape:
            results = work()
        tape.undo()

        def replay():
            self.replays.append(tape)
            tape.play()
            return results

        return replay


class Tape(torch.utils._python_dispatch.TorchDispatchMode):
    """Freezes Python numbers and addresses, which are the two traps of a CUDA graph."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        for argument, value in zip(operation._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(tensor, tensor.clone()) for tensor in tensors(value)]
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.data.copy_(before)

    @torch.no_grad()
    def play(self):
        for operation, args, kwargs, result in self.calls:
            if not operation.is_view:
                for old, new in zip(
                    tensors(result), tensors(operation(*args, **kwargs)), strict=True
                ):
                    if old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


def tensors(value):
    return [
        each
        for each in (value if isinstance(value, list | tuple) else [value])
        if isinstance(each, torch.Tensor)
    ]


@pytest.fixture
def recorded(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "Stream", RecordingStream)
    monkeypatch.setattr(RecordingStream, "replays", [])
    monkeypatch.setattr("muskox.models.kernels.layers._load", lambda name: None)
    return RecordingStream.replays


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_replayed_step_follows_the_rate_eps_prototypes_and_client(recorded, optimizer):
    job, start = make_job(BUSY | {"training.optimizer": optimizer, "workers": 2}, data=blobs(80))
    with cuda_graphs.backend(job) as backend:
        replayed = run(job, start, backend)
    with threads.backend(job) as backend:
        plain = run(job, start, backend)
    assert len(recorded) > 30
    assert distance(replayed.weights, plain.weights, start.weights) < 1e-4
    torch.testing.assert_close(replayed.shared, plain.shared)


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_a_graph_that_replays_wrongly_is_dropped_and_does_no_harm(
    recorded, monkeypatch, capsys, optimizer
):
    play = Tape.play
    monkeypatch.setattr(Tape, "play", lambda tape: (play(tape), play(tape)))
    job, start = make_job(BUSY | {"training.optimizer": optimizer, "workers": 2}, data=blobs(80))
    with events.shown(True), cuda_graphs.backend(job) as backend:
        result = run(job, start, backend)
    assert capsys.readouterr().err.count("gave another result") == len(recorded) == 1
    plain = run(job, start, eager.backend(job))
    assert distance(result.weights, plain.weights, start.weights) < 1e-4


def test_a_model_that_cannot_be_captured_trains_eagerly_with_one_line(recorded, capsys):
    job, start = make_job(BUSY | SHORT, model=Branching(256, 3))
    with events.shown(True), cuda_graphs.backend(job) as backend:
        result = run(job, start, backend)
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot be captured" in line
    assert not recorded
    assert (
        distance(result.weights, run(job, start, eager.backend(job)).weights, start.weights) < 1e-4
    )


def test_a_step_that_does_not_say_that_it_may_be_recorded_never_is(recorded, capsys):
    def mixup(model, x, y, perturb, context):
        share = float(torch.rand(()))  # on the CPU, so a graph would keep its first value
        return nn.functional.cross_entropy(model(share * x + (1 - share) * x.flip(0)), y), {}

    job, start = make_job(BUSY | SHORT, objective=mixup)
    with events.shown(True), cuda_graphs.backend(job) as backend:
        result = run(job, start, backend)
    assert "capturable" in capsys.readouterr().err
    assert not recorded
    assert (
        distance(result.weights, run(job, start, eager.backend(job)).weights, start.weights) < 1e-4
    )


@needs_gpu
@pytest.mark.parametrize(
    ("changes", "tolerance"), [(BUSY, 0.05), (BUSY | RESNET | {"precision": "bfloat16"}, 0.7)]
)
def test_cuda_graphs_follow_the_eager_path(train, capsys, changes, tolerance):
    on_gpu = changes | {"device": "cuda"}
    graphed = weights(train(on_gpu, progress=True))
    assert "cannot be captured" not in capsys.readouterr().err
    plain = weights(train(on_gpu | {"backend": "eager", "precision": "float32"}))
    assert distance(graphed, plain, weights(train(on_gpu | {"training.lr": 1e-12}))) < tolerance


@needs_gpu
def test_a_run_moves_between_the_gpu_and_the_cpu_and_is_scored_on_either(train):
    scored = {"evaluation.suite": "quick", "evaluation.every": 1, "evaluation.samples": 8}
    first = train(scored | {"device": "cuda"})
    assert train(scored | {"rounds": 3}, out=first.path).summary["rounds"] == 3
