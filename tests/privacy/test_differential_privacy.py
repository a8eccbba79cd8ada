"""Differential privacy: the step, the accounts, and an audit of the two together."""

import json
import math
from dataclasses import replace
from pathlib import Path

import dp_accounting
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from torch import nn
from torch.nn import functional

import muskox
from muskox import MuskoxError
from muskox.config import keys
from muskox.config.settings import PrivacySettings
from muskox.data.images import Images
from muskox.federation.protocol import messages
from muskox.federation.site.policy import Policy
from muskox.federation.site.site_folder import SiteFolder
from muskox.federation.transport.interface import Packet
from muskox.methods import schedules
from muskox.privacy import dp_sgd
from muskox.privacy.accountant import Accountant
from muskox.state import CLASS_COUNTS, advance
from muskox.store.run_folder import RunFolder
from muskox.store.saved_model import load_adviser
from muskox.training.client.batches import Batch, poisson_batches
from muskox.training.client.privacy_budget import check_budget, describe_round
from muskox.training.client.trainer import Trainer
from tests.support.common import blobs, make_job, metrics, same, weights, write_folder
from tests.support.federation_sites import CLASSES, DEFAULT, SETTINGS
from tests.support.hub import ADVISER

# A batch of all the images is the quickest to account for.
PRIVATE = {
    "privacy.epsilon": 3,
    "objective.prior": False,
    "training.batch_size": 1000,
    "attack.steps": 1,
}
PLAIN_SGD = {"steps": 1, "batch_size": 1000, "lr": 1, "momentum": 0, "clip": 0, "shift": 0}
ONE_STEP = PRIVATE | keys.flatten({"clients": 1, "rounds": 1, "training": PLAIN_SGD})


def train_client(trainer, state, task):
    steps = trainer.run(state, task)
    while (result := advance(steps)) is None:
        pass
    return result.update


@pytest.fixture
def noiseless(monkeypatch):
    monkeypatch.setattr(dp_sgd, "secret_normal", lambda like: torch.zeros_like(like).double())


@pytest.mark.parametrize(
    ("objective", "head"),
    [
        ("fst", "cosine"),
        ("fedtrades", "cosine"),
        *((o, "auto") for o in ("fedpgd", "mart", "fedalp")),
    ],
)
def test_a_step_is_the_mean_of_each_images_clipped_gradient(
    noiseless, monkeypatch, objective, head
):
    """The oracle takes the images one at a time, through the plain step."""
    monkeypatch.setattr(dp_sgd, "_MOST_GRADIENTS", 5000)
    changes = ONE_STEP | {"objective.name": objective, "attack.eps": 0, "privacy.clip": 0.7}
    job, state = make_job(changes | {"model.head": head}, data=blobs(20))
    (task,), shard = schedules.plan(job.settings, 1), job.shards[0]
    found = train_client(Trainer(job, tuned=True), state, task).weights
    total, clipped = dict.fromkeys(found, 0), 0
    plain = job.settings.model_copy(update={"privacy": PrivacySettings()})
    for row in range(len(shard)):
        one = replace(job, settings=plain, shards=[shard.take(slice(row, row + 1))])
        after = train_client(Trainer(one, tuned=False), state, task).weights
        move = {name: after[name] - state.weights[name] for name in after}
        norm = torch.cat([each.flatten().float() for each in move.values()]).norm()
        total = {name: total[name] + move[name] * min(1, 0.7 / norm) for name in move}
        clipped += norm > 0.7
    assert clipped
    for name in found:
        assert torch.allclose(
            (found[name] - state.weights[name]).float(), total[name] / len(shard), atol=1e-5
        )


def test_images_are_sampled_each_by_its_own_lot_and_the_noise_is_normal():
    changes = {"clients": 1, "training": {"batch_size": 20, "steps": 400, "shift": 0}}
    job, _ = make_job(PRIVATE | keys.flatten(changes), data=blobs(280))
    (task,), count = schedules.plan(job.settings, 1), len(job.shards[0])
    sizes = [len(batch.x) for batch in poisson_batches(job, task)]
    assert np.mean(sizes) == pytest.approx(20, abs=1.3)
    assert np.var(sizes) == pytest.approx(20 * (1 - 20 / count), rel=0.45)
    assert stats.kstest(dp_sgd.secret_normal(torch.zeros(50_000)), "norm").pvalue > 1e-9


def test_a_step_that_takes_no_image_still_adds_noise(monkeypatch):
    monkeypatch.setattr(dp_sgd, "poisson_sample", lambda count, _: torch.zeros(count, dtype=bool))
    job, state = make_job(ONE_STEP | {"privacy.clip": 0.5})
    (task,) = schedules.plan(job.settings, 1)
    update = train_client(Trainer(job, tuned=False), state, replace(task, noise=3))
    moves = torch.cat([(v - state.weights[k]).flatten() for k, v in update.weights.items()])
    assert moves.std() * len(job.shards[0]) == pytest.approx(3 * 0.5, rel=0.15)


@given(st.integers(0, 9), st.integers(0, 9), st.integers(1, 9))
def test_microbatches_hold_each_image_once_and_attack_the_same_ones(attacked, clean, size):
    x = torch.arange(attacked + clean)
    parts = list(Batch(x, x, x, attacked).split(size))
    assert [n for part in parts for n in part.x] == x.tolist()
    assert [n for part in parts for n in part.x[: part.attacked]] == list(range(attacked))
    assert sum(part.attacked for part in parts) == attacked


def test_nothing_that_the_coordinator_knows_gives_the_noise(train):
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)
        runs.append(weights(train(ONE_STEP)))
    assert all((runs[0][name] != runs[1][name]).float().mean() > 0.9 for name in runs[0])


@pytest.mark.parametrize(("epsilon", "clients"), [(1, 2), (8, 1)])
def test_a_second_accountant_finds_no_more_spent(train, epsilon, clients):
    fast = {"clients": clients, "objective.name": "fst"}
    run = train(
        {"privacy.epsilon": epsilon, "rounds": 3, "training.batch_size": 4} | fast, data=blobs(60)
    )
    charges, found = json.loads((run.path / "budget.json").read_text())["charges"], []
    for client in range(clients):
        other = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-2)
        for each in (c for c in charges if c["client"] == client):
            noisy = dp_accounting.GaussianDpEvent(each["noise"])
            other.compose(dp_accounting.PoissonSampledDpEvent(each["rate"], noisy), each["steps"])
        found.append(other.get_epsilon(1e-5))
    sizes = map(len, run.split()["clients"].values())
    steps = [sum(c["steps"] for c in charges if c["client"] == n) for n in range(clients)]
    assert steps == [3 * len(schedules.batch_sizes(size, 4)) + 1 for size in sizes]  # and the prior
    assert 0.97 * epsilon < max(found) <= run.summary["privacy"]["epsilon"] <= epsilon


def audited_epsilon(tmp_path):
    """A lower bound, from how well a round's weights tell whether one odd image was there."""
    trials, found = 250, []
    for brightness in (0, 255):
        x, y = np.zeros((10, 1, 4, 4), np.uint8), np.arange(10) % 2
        x[:, 0, 0, 0], x[0, 0] = (
            99,
            brightness,
        )  # a blank image has no gradient, as if it were absent
        model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2, bias=False))
        nn.init.zeros_(model[1].weight)
        job, state = make_job(
            ONE_STEP | {"objective.name": "fst", "privacy.epsilon": 2}, model, blobs(20, 2, 4)
        )
        job = replace(
            job, shards=[Images(torch.from_numpy(x), torch.arange(10), torch.from_numpy(y))]
        )
        (task,) = schedules.plan(job.settings, 1)
        (plan,) = Accountant(tmp_path / f"{brightness}.json").plan(
            [describe_round(job, state, task)]
        )
        task = replace(task, noise=plan[0].noise)
        trainer = Trainer(job, tuned=False)
        moved = (
            train_client(trainer, state, task).weights["network.1.weight"] for _ in range(trials)
        )
        found.append(np.array([float((each[0] - each[1])[1:].sum()) for each in moved]))
    cut = (found[0].mean() + found[1].mean()) / 2
    false, true = (
        stats.binomtest(int((each > cut).sum()), trials).proportion_ci(0.9999) for each in found
    )
    return math.log(max(true.low - 1e-5, 1e-9) / false.high)


def test_a_canary_cannot_be_found_more_surely_than_epsilon_allows(tmp_path):
    assert audited_epsilon(tmp_path) < 2


def test_that_audit_fails_once_the_noise_is_taken_out(tmp_path, noiseless):
    assert audited_epsilon(tmp_path) > 2


def test_an_image_that_gives_nan_does_not_show_in_the_weights():
    class Trap(nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1) / (x.flatten(1)[:, :1] != 77 / 255))

    x, y = blobs(20)
    x[::2, 0, 0, 0] = 77
    job, state = make_job(ONE_STEP | {"objective.name": "fst"}, nn.Sequential(Trap(256, 3)), (x, y))
    update = train_client(Trainer(job, tuned=False), state, schedules.plan(job.settings, 1)[0])
    assert all(value.isfinite().all() for value in update.weights.values())


def test_priors_statistics_losses_and_counts_are_off_or_stay_at_the_site(network):
    network.join(*CLASSES)
    listed = {"data.classes": "ant,bee,cat,dog", "model.head": "cosine", "training.steps": 1}
    summary = network.serve(SETTINGS | PRIVATE | listed | {"rounds": 1})
    replies = [reply for reply in network.replied if reply]
    updates = [messages.unpack(r.tensors) for r in replies if b'"examples"' in r.header]
    assert len(updates) == 3
    for sent in updates:
        assert (sent.keys(), sent["stats"].keys()) == ({"weights", "stats"}, {"attacked"})
        (variance,) = (v for k, v in sent["weights"].items() if k.endswith("running_var"))
        assert (variance == 1).all()
    headers = [json.loads(reply.header) for reply in replies]
    assert {len(each["classes"]) for each in headers if "classes" in each} == {4}
    assert [each["score"]["tallies"] for each in headers if "score" in each] == [None] * 3
    assert RunFolder(Path("at-east")).record().settings.objective.prior is False
    assert RunFolder(Path("at-east")).model()[1].population is None
    assert 2.9 < summary["privacy"]["epsilon"] <= 3
    assert "loss" not in metrics("run")[0]


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward((x - x.mean(0)).flatten(1))


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"objective.name": "fatcc"}, {}, "cannot cover the objective FatCC"),
        ({"objective.name": "calfat"}, {}, "cannot cover the objective CalFAT"),
        ({"server.aggregator": "sfat"}, {}, "sfat needs privacy.epsilon=none"),
        (
            {},
            {"objective": lambda m, x, y, *_: (functional.cross_entropy(m(x), y), {})},
            "per_example",
        ),
        ({}, {"model": Centred(256, 3)}, "depends on the other images|cannot find each image's"),
    ],
)
def test_what_ties_images_together_is_refused(train, changes, arguments, message):
    with pytest.raises(MuskoxError, match=message):
        train(PRIVATE | changes, **arguments)


def test_a_killed_round_is_paid_for_and_a_spent_run_takes_no_more_rounds(train, monkeypatch):
    def killed(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "commit", killed)
        with pytest.raises(KeyboardInterrupt):
            train(PRIVATE | {"clients": 1}, out="a")
    run = train(PRIVATE | {"clients": 1}, out="a")
    first, *later = Accountant(run.path / "budget.json").ledger().charges
    assert sum(each.steps for each in later) == 2 * first.steps
    assert later[0].noise > 1.2 * first.noise
    assert 2.9 < run.summary["privacy"]["epsilon"] <= 3
    before = weights(run)
    with pytest.raises(MuskoxError, match="leaves too little"):
        train(PRIVATE | {"clients": 1, "rounds": 5000}, out="a")
    assert same(weights(run), before)


def test_a_sites_budget_outlives_restarts_and_runs_and_its_policy_caps_it(network):
    def restart(site, order, reply):
        if site == "east" and b'"examples"' in reply.header and not restarted:
            restarted.append(site)
            network.join(site, out="0-east", policy=policy)
        return reply

    restarted, policy, spent = [], Policy(max_epsilon=5), []
    network.meddle = restart
    for number in range(2):
        for site in CLASSES:
            network.join(site, out=f"{number}-{site}", policy=policy)
        network.serve(SETTINGS | PRIVATE, out=f"run-{number}")
        spent.append(Accountant(SiteFolder.named("east").ledger).spent(1e-5, ever=True))
    assert 2.9 < spent[0] <= 3 < 4 < spent[1] <= 5
    for site in CLASSES:
        network.join(site, out=f"2-{site}", policy=policy)
    with pytest.raises(MuskoxError, match=r"has spent epsilon 4\..*policy allows 5"):
        network.serve(SETTINGS | PRIVATE, out="run-2")


def test_a_round_that_is_killed_while_it_trains_costs_nothing(train, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run", killed)
        with pytest.raises(KeyboardInterrupt):
            train(PRIVATE | {"rounds": 1}, out="a")
    assert 2.9 < train(PRIVATE | {"rounds": 1}, out="a").summary["privacy"]["epsilon"] <= 3


def test_a_site_asked_again_sends_the_update_that_it_paid_for_or_sits_out(network):
    def again(site, order, reply):
        if site == "east" and b'"train"' in order.header:
            network.join(site)
            network.online[site].answer(next(o for o in network.sent if b'"prepare"' in o.header))
            other = {k: v + 1 for k, v in messages.unpack(order.tensors)["weights"].items()}
            for tensors in (order.tensors, messages.pack(weights=other)):
                replies.append(network.online[site].answer(Packet(order.header, tensors)))
            replies.append(reply)
        return reply

    replies, network.meddle = [], again
    network.join(*CLASSES)
    network.serve(SETTINGS | PRIVATE | {"rounds": 1})
    repeated, for_another_model, first = replies
    assert repeated == first
    assert for_another_model.header == b'{"failed":"budget"}'
    assert Accountant(SiteFolder.named("east").ledger).spent(1e-5, ever=True) <= 3


def test_a_coordinator_cannot_turn_the_noise_down(network, monkeypatch):
    plan = schedules.plan
    monkeypatch.setattr(schedules, "plan", lambda *a: [replace(t, noise=0.0) for t in plan(*a)])
    seen, run = [], Trainer.run
    monkeypatch.setattr(
        Trainer, "run", lambda s, state, t: seen.append(t.noise) or run(s, state, t)
    )
    network.join(*CLASSES)
    network.serve(SETTINGS | PRIVATE | {"rounds": 1})
    assert min(seen) >= 1


def test_a_federation_whose_budgets_are_spent_says_how_to_end_it(network):
    network.join(*CLASSES)
    network.serve(SETTINGS | PRIVATE | {"rounds": 1})
    network.join(*CLASSES, new_run=True)
    with pytest.raises(MuskoxError, match=r"leaves no quorum\. To end the run here, set rounds=1"):
        network.serve(SETTINGS | PRIVATE | {"rounds": 2})


UNASKED = {"privacy.epsilon": 8, "device": "cpu", "evaluation.suite": "none", "attack.eps": 0.02}


def test_epsilon_alone_finds_a_rare_class_and_the_folder_tells_of_no_image(monkeypatch):
    x, y = blobs(1200, 2)
    x, y = (each[(y == 0) | (np.arange(1200) < 240)] for each in (x, y))
    asked = UNASKED | {"rounds": 20, "clients": 2, "evaluation.every": 0, "attack.steps": 1}
    run = muskox.train(data=(x, y), out="run", settings=asked, progress=False)
    monkeypatch.setattr("muskox.report.writer.write_report", lambda *_, **__: None)
    assert min(row["clean"] for row in run.summary["evaluation"]["by_class"]) > 0.7
    assert 7.8 < run.summary["privacy"]["epsilon"] <= 8
    folder = RunFolder(run.path)
    true, stored = np.sum(folder.record().data.class_counts, 0), folder.checkpoint().pooled
    assert 0 < np.abs(stored[CLASS_COUNTS].numpy() - true).max() < 40
    public = json.loads((run.path / "run.json").read_text())["data"]
    assert (public["class_counts"], public["train"] % 10) == ([[], []], 0)
    assert not {"seen.safetensors", "split.json"} & {path.name for path in run.path.iterdir()}
    assert len(folder.seen()["hashes"]) == 2 * (true.sum() + len(run.split()["validation"]))
    assert muskox.train(data=(x, y), out="run", settings=asked, progress=False).clean == run.clean


def eleven_patients():
    """One has 50 of the training images."""
    x, y = blobs(60, 2)
    groups = np.where(np.arange(60) < 50, 0, np.arange(60))
    arrays = {"x_train": x, "y_train": y, "group_train": groups}
    return arrays | {"x_test": x[:4] + 1, "y_test": y[:4], "group_test": np.arange(100, 104)}


def test_a_ray_worker_samples_the_patients_that_are_accounted_for():
    from muskox.training.backends import ray_cluster

    job, _ = make_job(ONE_STEP | {"data.validation": 0}, data=eleven_patients())
    at_worker = replace(job, shards=[ray_cluster._compact(job.shards[0])])
    (task,) = schedules.plan(job.settings, 1)
    assert [len(batch.x) for batch in poisson_batches(at_worker, task)] == [11]


def test_a_patient_moves_a_step_and_a_sum_no_further_than_one_image(noiseless, photo_models):
    changes = {"objective.prior": True, "objective.floor": 0.3, "model.adviser": ADVISER}
    changes |= {"data.validation": 0, "privacy.clip": 0.01}
    job, state = make_job(ONE_STEP | changes, data=eleven_patients())
    (task,) = schedules.plan(job.settings, 1)
    assert [len(batch.x) for batch in poisson_batches(job, task)] == [11]
    measured = train_client(Trainer(job, tuned=False), state, task).measured
    assert len(measured) == len(describe_round(job, state, task).sums) == 3
    assert measured["counts/images"].sum() == measured["floor/images"].sum() == 11
    assert 5 < measured["noisy-adviser/features"].norm(dim=1).sum() <= 11


def test_photos_get_an_adviser_and_train_little_of_their_model(photo_models, train):
    asked = UNASKED | {"rounds": 2, "clients": 2, "privacy.epsilon": 100, "evaluation.every": 0}
    x, y = blobs(150, channels=3)
    run = muskox.train(data=(x, y), out="run", settings=asked, progress=False)
    folder, test = RunFolder(run.path), run.split()["test"]
    trained = folder.checkpoint().weights
    assert [k for k, v in trained.items() if v.ndim > 1] == ["network.head.fc.weight"]
    assert any("norm.weight" in name for name in trained)
    answers = load_adviser(folder)(torch.from_numpy(x[test]) / 255).argmax(1)
    assert (answers.numpy() == y[test]).mean() > 0.8


def test_a_resnet_from_scratch_has_gradients_in_its_blocks(noiseless):
    model = {"model.name": "resnet18", "model.pretrained": False, "model.stages": 1}
    changes = ONE_STEP | model | {"objective.name": "fst", "training.steps": 2}
    job, state = make_job(changes, data=blobs(20))
    after = train_client(Trainer(job, tuned=False), state, schedules.plan(job.settings, 1)[0])
    moved = {name for name, value in after.weights.items() if not value.equal(state.weights[name])}
    assert moved == {name for name, _ in job.model.named_parameters()}


def test_a_ledger_follows_its_images_to_another_name(tmp_path):
    def open_ledger(name, data, source):
        job, state = make_job(ONE_STEP, data=data)
        data = job.settings.data.model_copy(update={"source": source})
        job = replace(job, settings=job.settings.model_copy(update={"data": data}))
        check_budget(accounts := Accountant(tmp_path / f"{name}.json", name, (4, 1e-5)), job)
        accounts.pay(
            *accounts.plan([describe_round(job, state, schedules.plan(job.settings, 1)[0])])
        )

    open_ledger("east", blobs(), "/scans")
    open_ledger("other", blobs(seed=1), "/other")
    for data, source in ((blobs(), "/moved"), (blobs(side=20), "/scans")):
        with pytest.raises(MuskoxError, match=r"has spent epsilon (2\.9|3)"):
            open_ledger("east-again", data, source)


def test_no_site_tells_of_its_brightest_picture(network):
    for path in Path("sites").rglob("*.png"):
        Image.fromarray(np.asarray(Image.open(path).convert("L"), np.uint16) * 16).save(path)
    network.join("east", "west")
    with pytest.raises(MuskoxError, match="brightest"):
        network.serve(asked := SETTINGS | PRIVATE | {"rounds": 1})
    assert not network.replied
    network.serve(asked | {"data.window": "0,4095", "data.classes": "ant,bee,dog"})
    assert not any(json.loads(each.header).get("window") for each in network.replied if each)


def test_sites_that_cap_epsilon_pay_once_for_their_counts_and_are_counted_roughly(network):
    write_folder("sites/east", ["ant", "bee"], 90, seed=9)
    network.join("east", "west", policy=Policy(max_epsilon=8), unmasked=False)
    asked = {"privacy.epsilon": 8, "rounds": 3, "data.classes": "ant,bee,dog"}
    network.serve(DEFAULT | asked | {"training.batch_size": 1000})
    folder = RunFolder(Path("run"))
    assert CLASS_COUNTS in folder.checkpoint().pooled
    sizes = [each.train for each in folder.record().holdings.values()]
    assert max(sizes) > 100
    assert all(size % 10 == 0 for size in [*sizes, folder.record().data.train] if size > 100)
