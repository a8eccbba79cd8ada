"""Whole federations, as the commands run them."""

import json
import os
import shutil
import signal
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from muskox.federation.coordinator import site_pool
from muskox.federation.transport.https import link
from tests.support.common import metrics, same, snapshot, weights, write_folder
from tests.support.federation_processes import Federation, skip_an_hour, wait_until
from tests.support.federation_sites import (
    CLASSES,
    FATCC,
    FLATS,
    REASONS,
    SETTINGS,
    simulated,
    write_sites,
)


@pytest.fixture
def federation(monkeypatch, request):
    monkeypatch.setattr("muskox.report.writer.write_report", lambda *_, **__: None)
    with closing(Federation(is_fresh=getattr(request, "param", False))) as started:
        yield started


def summary(run="run"):
    return json.loads(Path(run, "summary.json").read_text())


def listening(command):
    sockets = psutil.Process(command.process.pid).net_connections("all")
    return [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]


@pytest.mark.parametrize("federation", [True], indirect=True, ids=["new interpreters"])
def test_two_sites_train_the_model_that_a_simulation_would(federation):
    names, settings = ["east", "west"], FATCC | {"data.classes": "ant,bee,dog"}
    write_sites("sites", {name: CLASSES[name] for name in names})
    federation.invite(*names)
    coordinator, sites = federation.serve(settings), [federation.join(name) for name in names]
    expected = weights(simulated("sites", settings, "simulation"))
    said = coordinator.ends()
    assert "test images at 2 sites" in said
    assert same(weights("run"), expected)
    for name, site in zip(names, sites, strict=True):
        assert "Clean accuracy" in site.ends()
        assert same(weights(f"at-{name}"), expected)
    assert summary()["classes"] == ["ant", "bee", "dog"]
    assert "By site" in Path("run/report.html").read_text()


def test_fatcc_outlives_the_killing_of_a_site_and_of_the_coordinator(federation):
    settings = FATCC | {"rounds": 5, "evaluation.every": 1, "evaluation.suite": "quick"}
    write_sites("sites")
    federation.invite(*CLASSES)
    east = federation.join("east", {4: "stall"})
    east.says("Cannot reach the coordinator")
    coordinator = federation.serve(settings, "--quorum", 3)
    north, west = federation.join("north"), federation.join("west", {2: "stall"})

    west.says("Stalled in round 2")
    west.kill()
    skip_an_hour(link)
    coordinator.says(
        "Round 2: waiting for west (offline). 2 of 3 have answered, and the quorum is 3"
    )
    north.says("Coordinator: Round 2: waiting for other sites")
    assert len(metrics("run")) == 1
    west = federation.join("west")

    east.says("Stalled in round 4")
    assert listening(coordinator) == [("127.0.0.1", federation.home.address.port)]
    assert not coordinator.children()
    coordinator.kill()
    coordinator = federation.serve(settings, "--quorum", 3)
    coordinator.says("Resuming run after round 3 of 5")
    coordinator.says(
        "east is online"
    )  # though it is still busy with the last coordinator's request
    Path("go-4").touch()

    assert "Traceback" not in coordinator.ends()
    expected = weights(simulated("sites", settings, "simulation"))
    assert same(weights("run"), expected)
    lines = metrics("run")
    assert [line["round"] for line in lines] == [1, 2, 3, 4, 5]
    assert all(line["contrast"] > 0 for line in lines[1:])
    for name, site, row in zip(CLASSES, (east, north, west), summary()["by_site"], strict=True):
        assert "Traceback" not in site.ends()
        assert same(weights(f"at-{name}"), expected)
        own = summary(f"at-{name}")
        assert (row["site"], row["clean"], row["robust"]) == (name, own["clean"], own["robust"])
    assert "west" not in north.output


def test_a_flats_schedule_gives_the_simulations_weights_after_ctrl_c(federation):
    write_sites("sites")
    write_folder("own", ("ant", "cat"), seed=9)
    federation.invite(*CLASSES)
    coordinator = federation.serve(FLATS, "--data", "own")
    sites = [federation.join(name, {3: "stall"}) for name in CLASSES]
    wait_until(lambda: any("Stalled in round 3" in site.output for site in sites))
    coordinator.children()
    os.kill(coordinator.process.pid, signal.SIGINT)
    said = coordinator.ends(130)
    assert "Run the same command again" in said
    assert "Traceback" not in said
    Path("go-3").touch()
    assert "on 16 images from own" in federation.serve(FLATS, "--data", "own").ends()
    simulation = simulated("sites", FLATS, "simulation")
    assert same(weights("run"), weights(simulation))
    roles = [line["clients"] for line in metrics("run")]
    assert roles == [line["clients"] for line in metrics(simulation)]
    assert {each["attacked"] > 0 for clients in roles for each in clients} == {True, False}
    assert {each["corrupted"] for clients in roles for each in clients} == {True, False}
    for name, site in zip(CLASSES, sites, strict=True):
        site.ends()
        assert same(weights(f"at-{name}"), weights("run"))


def test_bad_replies_are_dropped_and_change_nothing(federation):
    reasons = REASONS | dict.fromkeys(("large", "very large"), "it is larger than the")
    reasons["raise"] = "the site failed"
    settings = FATCC | {"rounds": len(reasons)}
    # Its name sorts last and it adds no class, so the others train as they would without it.
    write_sites("sites", {"east": CLASSES["east"], "west": ("ant", "bee")})
    federation.invite("east", "west")
    coordinator, east = (
        federation.serve(settings, "--quorum", 1, "--deadline", 120),
        federation.join("east"),
    )
    west = federation.join("west", dict(enumerate(reasons, 1)))
    assert "private.png" in west.ends(1)
    coordinator.says("Waiting to give the model to west")
    assert [row["has_model"] for row in summary()["by_site"]] == [True, False]
    federation.home.revoke("west")
    said = coordinator.ends()
    east.ends()
    for line, reason in zip(metrics("run"), reasons.values(), strict=True):
        assert reason in line["left_out"]["west"]
        assert f"Round {line['round']}: dropped the reply of west, because" in said
    assert "Coordinator: Round 1: dropped this site's reply, because" in west.output
    kept = (snapshot("run") | snapshot("federation")).values()
    assert not any(b"private.png" in content for content in [said.encode(), *kept])
    shutil.rmtree("sites/west")
    assert same(weights("run"), weights(simulated("sites", settings, "simulation")))


def test_sites_can_be_slow_late_or_revoked(federation):
    write_sites("sites", CLASSES | {"late": ("ant", "bee", "yak")})
    federation.invite(*CLASSES)
    sites = {
        "east": federation.join("east", {3: "stall", 4: "stall"}),
        "north": federation.join("north", {2: "stall"}),
        "west": federation.join("west", {3: "stall"}),
    }
    for site in sites.values():
        site.says("Cannot reach the coordinator")
    coordinator = federation.serve(SETTINGS | {"rounds": 4}, "--deadline", 3000)

    sites["north"].says("Stalled in round 2")
    skip_an_hour(site_pool)
    coordinator.says("Round 2: going on without north (too slow)")
    Path("go-2").touch()
    coordinator.says("Round 2: dropped the reply of north, because it came after the deadline")

    sites["west"].says("Stalled in round 3")  # so that round was planned without the latecomer
    federation.invite("late")
    sites["late"] = federation.join("late")
    coordinator.says("late is online")
    federation.home.revoke("west")
    coordinator.says("west was revoked")
    Path("go-3").touch()
    assert "has revoked the invitation of west" in sites.pop("west").ends(2)
    sites["east"].says("Stalled in round 4")
    skip_an_hour(site_pool)
    coordinator.says("Round 4: going on without east")
    Path("go-4").touch()

    coordinator.ends()
    trained = [[each["client"] for each in line["clients"]] for line in metrics("run")]
    assert trained == [[0, 1, 2], [0, 2], [0, 1], [1, 3]]
    assert "without yak" in sites["late"].output
    for name, site in sites.items():
        site.ends()
        assert same(weights(f"at-{name}"), weights("run"))
    assert not Path("at-west/model.safetensors").exists()


def test_a_model_of_90_mb_arrives_whole(federation):
    settings = SETTINGS | {"rounds": 1, "model.widths": [4, 88, 4096, 4096], "attack.steps": 1}
    write_sites("sites", {"east": CLASSES["east"]}, side=28)
    federation.invite("east")
    coordinator, east = federation.serve(settings), federation.join("east")
    coordinator.ends()
    east.ends()
    assert Path("run/model.safetensors").stat().st_size > 90e6
    expected = weights(simulated("sites", settings, "simulation"))
    assert same(weights("run"), expected)
    assert same(weights("at-east"), expected)
