"""The plug-ins in examples/: alone, in a sweep, through a kill and across sites."""

import csv
import shutil
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from muskox import MuskoxError, MuskoxWarning
from muskox.federation.protocol import messages
from muskox.plugins import Server, Update
from muskox.state import strip_prefix
from muskox.store.run_folder import RunFolder
from tests.support.common import TINY, blobs, flags, make_job, metrics, same, weights
from tests.support.faces_support import command
from tests.support.federation_processes import Command, Federation, wait_until
from tests.support.federation_sites import (
    CLASSES,
    SETTINGS,
    round_of,
    simulated,
    spoilt,
    write_sites,
)

EXAMPLES = Path(__file__).parents[2] / "examples"
SCAFFOLD = {"objective.name": "examples.scaffold:Scaffold"}
FEDBN = {"objective.name": "examples.fedbn:FedBN", "model.head": "cosine"}  # which has BatchNorm
MEDIAN = {"server.aggregator": "examples.median:median"}
NORM = "network.fc3.0.running_mean"


@pytest.fixture(autouse=True)
def examples(private_home):
    shutil.copytree(EXAMPLES, "examples")


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_each_is_under_60_lines(path):
    assert len(path.read_text().splitlines()) < 60


def test_fatcc_again_gives_the_built_in_ones_weights(train):
    again = {"objective.name": "examples.fatcc_again:FatCC", "objective.options.alpha": 2}
    common = {"rounds": 3, "schedule.sampled": 2, "data.dirichlet": 0.1}
    built_in = train(common | {"objective.name": "fatcc", "objective.alpha": 2})
    assert metrics(built_in)[-1]["contrast"] > 0
    assert same(weights(train(common | again)), weights(built_in))


def test_scaffolds_control_is_the_clients_gradient_and_corrects_the_next_round(train):
    plain = {"training.momentum": 0, "training.clip": 0, "training.lr_schedule": "constant"}
    plain |= {"training.batch_size": 200, "training.shift": 0, "attack.eps": 0, "rounds": 1}
    first = train(plain | SCAFFOLD)
    assert same(weights(first), weights(train(plain)))
    state, (job, _) = RunFolder(first.path).checkpoint(), make_job(plain)
    controls = [strip_prefix("objective", state.clients[n])["network.fc3.bias"] for n in range(3)]
    for shard, control in zip(job.shards, controls, strict=True):
        x, y = shard.batch(slice(None), job.device)
        prior = (y.bincount(minlength=3) / len(y) + 1e-7).log()
        loss = torch.nn.functional.cross_entropy(job.model(x) + prior, y)
        (gradient,) = torch.autograd.grad(loss, job.model.network.fc3.bias)
        torch.testing.assert_close(control, gradient, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(state.shared["network.fc3.bias"], sum(controls) / 3)

    longer = plain | {"rounds": 2, "server.clip": "none"}
    moved = weights(train(longer | SCAFFOLD))["network.fc3.bias"]
    moved = moved - weights(train(longer))["network.fc3.bias"]
    sizes = [len(shard) for shard in job.shards]
    weighted = sum(size * control for size, control in zip(sizes, controls, strict=True)) / sum(
        sizes
    )
    torch.testing.assert_close(moved, -0.03 * (sum(controls) / 3 - weighted), atol=1e-7, rtol=1e-2)


def test_fedbn_leaves_batchnorm_with_each_client_and_the_model_has_their_mean(train):
    run = train(FEDBN | {"data.split": "iid", "data.validation": 0})
    state = RunFolder(run.path).checkpoint()
    own = torch.stack([state.clients[n][f"weights/{NORM}"] for n in range(3)])
    assert not torch.equal(own[0], own[1])
    assert not state.weights[NORM].any()
    assert state.clients[0]["weights/network.fc3.0.num_batches_tracked"] == 4
    torch.testing.assert_close(weights(run)[NORM], own.mean(0))
    with pytest.raises(MuskoxError, match="needs a model with BatchNorm"):
        train(FEDBN | {"model.head": "linear"})


@pytest.mark.parametrize(("values", "expected"), [([1, 1e9, 3], 3), ([1, 1e9, 3, 2], 2.5)])
def test_the_median_is_the_middle(values, expected):
    rule = make_job(MEDIAN)[0].methods.rule
    updates = [
        Update(client=0, examples=1, steps=1, weights={"w": torch.tensor([1.0 * each])}, stats={})
        for each in values
    ]
    server = Server(round=1, weights=updates[0].weights, learnt=["w"], kept={}, settings={})
    assert rule.combine(updates, server)["w"] == expected


@pytest.mark.filterwarnings("ignore::muskox.MuskoxWarning")
def test_the_momentum_attack_is_bim_without_its_momentum(train):
    name = "examples.momentum_attack:mifgsm"
    own = train({"attack.name": name, "attack.options.decay": 0, "evaluation.attacks": name})
    assert same(weights(own), weights(train({"attack.name": "bim"})))
    assert not same(weights(own), weights(train({"attack.name": name})))
    assert own.summary["evaluation"]["attacks"][0]["name"] == "mifgsm"


def test_plugins_are_rows_beside_fatcc_and_an_edit_trains_one_again(capsys):
    def sweep(*more):
        said = command(capsys, "sweep", "examples/compare.toml", "--out", "out", "--jobs", 1, *more)
        with Path("out/results/compare/table.csv").open() as file:
            return said.err, {row.pop("Method"): row for row in csv.DictReader(file)}

    small = TINY | {"data.share": 0.05, "evaluation.samples": 8, "training.lr": 0.05}
    small = flags(small | {"evaluation.attacks": "examples.momentum_attack:mifgsm"})
    _, rows = sweep(*small)
    assert [row["status"] for row in rows.values()] == ["done"] * 4
    assert rows["FatCC again"] == rows["FatCC"] != rows["SCAFFOLD"]
    assert rows["FatCC"]["mifgsm mean"] == rows["FatCC"]["Robust mean"]
    names = sorted(path.name.rpartition("-")[0] for path in Path("out/runs").iterdir())
    methods = ("fatcc-again", "fatcc-median", "fatcc", "scaffold")
    assert names == [f"sample-{method}-seed0" for method in methods]
    with Path("examples/median.py").open("a") as file:
        file.write("# edited\n")
    sys.modules.pop("examples.median")  # as the next command's process would begin
    said, rows = sweep(*small, "--jobs", 0)
    assert "4 runs, of which 3 are done" in said
    assert rows["FatCC, median"]["status"] == "not run"

    sys.modules.pop("examples.scaffold")
    Path("examples/scaffold.py").write_text("raise SystemExit")
    Path("other.toml").write_text("rounds = 1")
    assert "1 runs" in command(capsys, "sweep", "other.toml", "--out", "out", "--list").out


def test_what_clients_keep_survives_a_kill(train):
    x, y = blobs(300)
    np.savez("data.npz", x_train=x, y_train=y)
    changes = SCAFFOLD | MEDIAN | {"rounds": 40, "schedule.sampled": 2, "threads": 1}
    arguments = ["train", "--data", "data.npz", "--out", "run", *flags(TINY | changes)]
    folder, training = RunFolder(Path("run")), Command(arguments, Path("log").resolve())
    wait_until(lambda: len(folder.metrics()) >= 4 or not training.process.is_alive(), pause=0.002)
    training.kill()
    assert 3 <= folder.checkpoint().round < 40
    resumed = train(changes, data="data.npz", out="run")
    assert same(weights(resumed), weights(train(changes, data="data.npz")))


def test_a_plugin_trains_across_two_sites_through_the_killing_of_one(monkeypatch):
    monkeypatch.setattr("muskox.report.writer.write_report", lambda *_, **__: None)
    settings, names = SETTINGS | SCAFFOLD | MEDIAN | {"rounds": 3}, ["east", "west"]
    settings["data.classes"] = "ant,bee,dog"
    allowed = [
        part for name in (*SCAFFOLD.values(), *MEDIAN.values()) for part in ("--plugin", name)
    ]
    write_sites("sites", {name: CLASSES[name] for name in names})
    with closing(Federation()) as federation:
        federation.invite(*names)
        coordinator = federation.serve(settings, "--quorum", 2)
        east = federation.join("east", None, *allowed)
        west = federation.join("west", {3: "stall"}, *allowed)
        west.says("Stalled in round 3")
        west.kill()
        for each in (federation.join("west", None, *allowed), east, coordinator):
            each.ends()
    expected = weights(simulated("sites", settings, "simulation"))
    assert all(same(weights(run), expected) for run in ("run", "at-east", "at-west"))


def test_a_site_runs_only_the_plugins_that_it_named_and_only_the_same_source(network):
    network.join("east")
    with pytest.raises(MuskoxError, match=r"Refused.*--plugin examples\.scaffold:Scaffold"):
        network.serve(SETTINGS | SCAFFOLD)
    network.plugins = list(SCAFFOLD.values())

    terms = messages.RunConfig(settings=SCAFFOLD, code={network.plugins[0]: "another"})
    network.send({"east": messages.Describe(config=terms).encode()}, b"", 0)
    with pytest.raises(MuskoxError, match=r"source of examples\.scaffold:Scaffold differs"):
        network.receive(0)


def test_a_site_goes_on_from_what_it_kept_in_the_last_round_that_counted(network):
    def second_round(meddle):
        shutil.rmtree("run", ignore_errors=True)
        for site in CLASSES:
            network.leave(site)
            shutil.rmtree(f"at-{site}", ignore_errors=True)
        network.meddle, network.plugins = meddle, list(SCAFFOLD.values())
        network.join(*CLASSES, new_run=True)
        network.serve(SETTINGS | SCAFFOLD | {"rounds": 3})
        return {name: value.clone() for name, value in weights("run").items()}

    def dropped(site, order, reply):
        return spoilt(reply, "nan") if (site, round_of(order)) == ("north", 2) else reply

    def dropped_and_forgotten(site, order, reply):
        if (site, round_of(order)) == ("east", 2):  # which answers last
            network.leave("north")
            folder = RunFolder(Path("at-north"))
            folder.save_kept({1: folder.kept()[1]})
            network.join("north")
        return dropped(site, order, reply)

    assert same(second_round(dropped), second_round(dropped_and_forgotten))


def test_a_sites_own_layers_never_leave_it_and_are_in_its_model(network):
    network.plugins = [FEDBN["objective.name"]]
    network.join(*CLASSES)
    with pytest.warns(MuskoxWarning, match="only a site's model is whole"):
        network.serve(SETTINGS | FEDBN | {"evaluation.every": 1})
    assert not any(b"fc3.0" in reply.tensors for reply in network.replied if reply)
    state = RunFolder(simulated("sites", SETTINGS | FEDBN, "simulation").path).checkpoint()
    for client, site in enumerate(CLASSES):
        assert same(
            weights(f"at-{site}"), state.weights | strip_prefix("weights", state.clients[client])
        )


def test_a_site_says_when_what_it_kept_is_gone(network):
    network.plugins = list(SCAFFOLD.values())
    network.join(*CLASSES)
    network.serve(SETTINGS | SCAFFOLD)
    Path("at-east/kept.safetensors").unlink()
    network.join(*CLASSES, new_run=True)
    with pytest.warns(UserWarning, match="kept in round 2 is gone from at-east"):
        network.serve(SETTINGS | SCAFFOLD | {"rounds": 3})
