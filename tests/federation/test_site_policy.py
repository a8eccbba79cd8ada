"""A site has a say: its policy, its consent, its classes, and the records that it keeps."""

import hashlib
import json
import shutil
import stat
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import muskox
from muskox import MuskoxError
from muskox.federation.audit import AuditLog
from muskox.federation.enrolment import invitation
from muskox.federation.protocol import messages
from muskox.federation.site import last_private_update
from muskox.federation.site.policy import Policy, read_policy
from muskox.federation.site.site_folder import SiteFolder
from muskox.federation.transport.interface import Packet
from muskox.privacy.secure_aggregation import primitives
from muskox.report import writer
from muskox.state import ClientResult, Task, Update, strip_prefix
from tests.support.common import same, weights, write_folder
from tests.support.faces_support import command
from tests.support.federation_processes import Federation
from tests.support.federation_sites import CLASSES, FATCC, MASKED, SETTINGS, Killed, write_sites

WRITE_REPORT = writer.write_report


def log(folder):
    return [json.loads(line) for line in Path(folder, "audit.jsonl").read_text().splitlines()]


def fingerprint(site):
    return primitives.fingerprint(SiteFolder.named(site).identity)


def stop_at(network, round_):
    def meddle(site, request, reply):
        if json.loads(request.header).get("task", {}).get("round") == round_:
            network.meddle = lambda site, request, reply: reply
            raise Killed
        return reply

    network.meddle = meddle


@pytest.mark.parametrize(
    ("limits", "changes", "message", "last_sent"),
    [
        ({"secure_aggregation": True}, {}, "secure_aggregation is off", None),
        ({"max_epsilon": 3}, {}, "epsilon is none", None),
        ({"max_epsilon": 3}, {"privacy.epsilon": 8}, "epsilon is 8.0, and may be 3", None),
        ({"max_epsilon": 3}, {"privacy.epsilon": 3, "privacy.delta": 0.01}, "delta is 0.01", None),
        ({"peers": []}, {}, "secure_aggregation is off", None),
        ({"classes": ["ant"]}, {}, "does not list the classes", None),
        ({"classes": ["Ant", "bee"]}, {"data.classes": "ant|P42,bee"}, "asks for p42", None),
        (
            {"min_images": 10},
            {"training.steps": 4, "training.batch_size": 1},
            "on 4 of its",
            "unmask",
        ),
        ({"min_images": 10}, {"data.share": 0.2}, "on [34] of its", "unmask"),
        ({"min_sites": 3}, {"schedule.sampled": 2}, "only 2 sites", "describe"),
        ({"min_sites": 4}, MASKED, "only 3 sites", "describe"),
        ({"min_sites": 3}, FATCC | MASKED, "privacy.min_sites is 2", "describe"),
        ({"peers": ["0" * 40]}, MASKED, "is not pinned", "describe"),
    ],
)
def test_a_site_refuses_a_run_that_breaks_its_policy(network, limits, changes, message, last_sent):
    network.join("north", "west")
    network.join("east", policy=Policy(**limits))
    with pytest.raises(MuskoxError, match=f"policy refuses the run: .*{message}"):
        network.serve(SETTINGS | {"rounds": 9} | changes)
    sent = [line["what"] for line in log(SiteFolder.named("east").path) if line["event"] == "sent"]
    assert sent[-1:] == ([last_sent] if last_sent else [])


def test_a_policy_limits_plug_ins_that_are_otherwise_permitted(network):
    shutil.copy(Path(__file__).parents[2] / "examples" / "median.py", "median.py")
    network.plugins = ["median:median"]
    network.join(*CLASSES, policy=Policy(plugins=[]))
    with pytest.raises(MuskoxError, match="uses the plug-in median:median"):
        network.serve(SETTINGS | {"server.aggregator": "median:median"})


def test_a_run_that_meets_the_policy_trains_and_pictures_and_scores_stay_out(network):
    pinned = ", ".join(f'"{fingerprint(site).upper()}"' for site in ("north", "south", "west"))
    Path("policy.toml").write_text(
        f"Min-Sites = 3\npictures = false\nscores = false\npeers = [{pinned}]\n"
    )
    write_folder("sites/south", ["ant", "cat"], seed=7)
    network.join("north", "south", "west")
    network.join("east", policy=read_policy(Path("policy.toml")))
    scored = {"evaluation.suite": "quick", "evaluation.attacks": "fgsm", "evaluation.every": 1}
    summary = network.serve(SETTINGS | MASKED | scored | {"report.images": True})
    assert [row["clean"] is None for row in summary["by_site"]] == [True] * 4
    assert summary["evaluation"]["sites"] == 3
    assert [Path(f"at-{site}/examples.safetensors").exists() for site in CLASSES] == [
        False,
        True,
        True,
    ]
    assert muskox.open_run("at-east").robust is not None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_epsilom = 3", "Did you mean 'max_epsilon'"),
        ("max_epsilon = -1", "max_epsilon: .*greater than 0, not -1"),
        ('peers = ["east"]', "fingerprint"),
        ("min_images = 2.000", "min_images"),
        ('min_sites = "2.000"', "min_sites"),
        ("Max_Epsilon = 3\nmax_epsilon = 8", "'max_epsilon' is given twice"),
    ],
)
def test_a_mistake_in_a_policy_is_refused(text, message):
    Path("policy.toml").write_text(text)
    with pytest.raises(MuskoxError, match=message):
        read_policy(Path("policy.toml"))


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("changes", "out", "message"),
    [({}, "other", "starting another"), ({"rounds": 9}, "run", "changed rounds")],
)
def test_a_site_moves_to_no_other_run_or_settings_unasked(network, restarts, changes, out, message):
    network.join(*CLASSES)
    stop_at(network, 2)
    with pytest.raises(Killed):
        network.serve(SETTINGS)
    if restarts:
        network.join(*CLASSES)
    with pytest.raises(MuskoxError, match=f"{message}.*--new-run"):
        network.serve(SETTINGS | changes, out=out)
    for site in CLASSES:
        network.join(site, new_run=True, out=f"at-{site}" if changes else f"new-{site}")
    assert network.serve(SETTINGS | changes, out=out)["rounds"] == (SETTINGS | changes)["rounds"]


def test_a_coordinator_cannot_change_a_runs_settings_its_rate_or_its_masking(network):
    network.join(*CLASSES)
    stop_at(network, 2)
    with pytest.raises(Killed):
        network.serve(SETTINGS | MASKED)
    site, requests_ = (
        network.online["east"],
        [json.loads(request.header) for request in network.sent],
    )
    prepare, train = (next(o for o in requests_ if o["do"] == do) for do in ("prepare", "train"))
    tensors = network.sent[requests_.index(train)].tensors
    prepare["config"]["settings"] |= {"training.batch_size": 1}
    for request, message in [
        (prepare, "changed training.batch_size"),
        (train | {"task": train["task"] | {"lr": 5.0}}, "outside the agreed schedule"),
        ({"do": "train", "task": train["task"], "counted": 0}, "does not mask as agreed"),
        (train | {"task": train["task"] | {"seed": 5}}, "outside the agreed schedule"),
        (train | {"task": train["task"] | {"eps_scale": 0.0}}, "outside the agreed schedule"),
        ({"do": "watch", "round": 99, "counted": 0}, "to score outside"),
        ({"do": "finish", "round": 1, "counted": 0}, "before the last round"),
    ]:
        with pytest.raises(MuskoxError, match=message):
            site.answer(Packet(json.dumps(request).encode(), tensors))
    for wrong, message in [(b"x", "damaged"), (messages.pack(), "not the agreed model")]:
        with pytest.raises(MuskoxError, match=message):
            site.answer(Packet(json.dumps(train).encode(), wrong))


def test_a_site_that_has_finished_waits_for_its_owner(network):
    network.join(*CLASSES)
    network.serve(SETTINGS)
    network.join(*CLASSES)
    with pytest.raises(MuskoxError, match=r"has finished the run.*--new-run"):
        network.serve(SETTINGS, out="next")


def test_a_site_names_what_has_changed_in_its_images(network):
    network.join(*CLASSES)
    stop_at(network, 2)
    with pytest.raises(Killed):
        network.serve(SETTINGS)
    for old, new in (("ant", "was"), ("bee", "ant"), ("was", "bee")):
        Path("sites/east", old).rename(Path("sites/east", new))
    network.join("east")
    with pytest.raises(MuskoxError, match=r"20 images moved to ant, bee.*--new-run"):
        network.serve(SETTINGS)
    for old, new in (("ant", "was"), ("bee", "ant"), ("was", "bee")):
        Path("sites/east", old).rename(Path("sites/east", new))
    shutil.copy(next(Path("sites/west/ant").iterdir()), "sites/east/ant/new.png")
    network.join("east")
    with pytest.warns(UserWarning, match="since this site last took part: 1 image new"):
        network.serve(SETTINGS)


def test_every_line_of_an_audit_log_parses_after_one_was_torn():
    (audit := AuditLog(Path())).add("first")
    with Path("audit.jsonl").open("a") as file:
        file.write('{"time": "20')
    audit.add("second")
    assert [line["event"] for line in log(".")] == ["first", "second"]


def test_retries_are_no_way_to_more_rounds_and_nor_is_a_restart_after_the_end(network):
    def last(kind):
        return next(o for o in network.sent[::-1] if json.loads(o.header)["do"] == kind)

    def killed_at_the_end(site, request, reply):
        if b'"finish"' in request.header and site == "east":
            raise Killed
        return reply

    network.join(*CLASSES)
    network.meddle = killed_at_the_end
    with pytest.raises(Killed):
        network.serve(SETTINGS | {"rounds": 1})
    network.join("east")
    for request, message in [("look", "starting another"), ("train", "after the run's end")]:
        network.online["east"].answer(last("prepare"))
        with pytest.raises(MuskoxError, match=message):
            network.online["east"].answer(last(request))

    network.join("east", new_run=True)
    for request in ("prepare", *["train"] * 22):
        network.online["east"].answer(last(request))
    with pytest.raises(MuskoxError, match="22 trainings in a run of 1 round"):
        network.online["east"].answer(last("train"))


def test_an_update_that_the_last_release_paid_for_is_sent_again_in_its_round_alone():
    stored = Path(__file__).parents[1] / "released/e458da4/masked-at-east/paid-update.safetensors"
    path, task = Path(shutil.copy(stored, ".")), Task(2, 0, adversarial_ratio=1.0, lr=0.1, seed=0)
    again = last_private_update.train_once(path, task, "a hash", pytest.fail)
    assert same(again.update.weights, strip_prefix("weights", load_file(stored)))
    with pytest.raises(ZeroDivisionError):
        last_private_update.train_once(path, replace(task, round=3), "a hash", lambda: 1 / 0)


def test_a_private_update_is_sent_again_with_its_measurements():
    path, task = Path("paid"), Task(1, 0, adversarial_ratio=1.0, lr=0.1, seed=0)
    measured = {"counts/images": torch.ones(3)}
    update = Update(client=0, examples=1, steps=1, weights={}, stats={}, measured=measured)
    last_private_update.train_once(path, task, "a hash", lambda: ClientResult(update))
    again = last_private_update.train_once(path, task, "a hash", pytest.fail).update
    assert again.measured["counts/images"].tolist() == [1, 1, 1]


def test_a_site_refuses_a_sum_of_counts_that_is_smaller_than_its_policy_allows(network):
    for seed, name in enumerate("abcd"):
        write_folder(f"sites/{name}", ["ant", "cat"], seed=7 + seed)
    network.join("east", policy=Policy(min_sites=5))
    network.join(*"abc", policy=Policy(scores=False))
    network.join("d", "north", "west")
    with pytest.raises(MuskoxError, match="counts are summed over 4 sites, and need 5"):
        network.serve(SETTINGS | MASKED)


def test_a_site_that_caps_epsilon_sends_no_scores_unless_it_offers_them():
    assert [
        Policy(**limits).shares_scores
        for limits in ({}, {"max_epsilon": 3}, {"max_epsilon": 3, "scores": True})
    ] == [True, False, True]


@pytest.mark.filterwarnings("ignore:data.classes lacks")
def test_with_agreed_classes_and_aliases_no_other_name_leaves(network):
    write_folder("sites/south", ["Ameise", "formica", "P0042", "P0043"], seed=7)
    network.join(*CLASSES)
    network.join("south", own={"data.classes": "ant|ameise"})
    summary = network.serve(
        SETTINGS | {"data.classes": {"dog": [], "ant": ["formica"], "bee": "", "cat": []}}
    )
    assert summary["classes"] == ["dog", "ant", "bee", "cat"]
    assert json.loads(Path("at-south/run.json").read_text())["data"]["class_counts"] == [
        [0, 12, 0, 0]
    ]
    assert not any(
        word in reply.header for reply in network.replied if reply for word in (b"P004", b"meise")
    )


def test_a_site_that_shares_no_class_stops_before_it_sends_its_own(network):
    write_folder("sites/south", ["P0042", "P0043"], seed=7)
    network.join(*CLASSES, "south")
    with pytest.raises(MuskoxError, match=r"No other site has any of the classes here \(P0042"):
        network.serve(SETTINGS)
    sent = b"".join(reply.header + reply.tensors for reply in network.replied if reply)
    assert b"P0042" not in sent
    network.join("south", own={"data.classes": "P0042,P0043"})
    assert "P0042" in network.serve(SETTINGS)["classes"]


def test_both_audit_logs_have_every_message_with_the_same_sizes_and_hashes(network):
    network.join(*CLASSES)
    network.serve(SETTINGS | MASKED)

    def lines(folder, event, **wanted):
        kept = (n for n in log(folder) if n["event"] == event and wanted.items() <= n.items())
        return [
            {k: v for k, v in n.items() if k.endswith(("_bytes", "_sha256", "what", "round"))}
            for n in kept
        ]

    for site in CLASSES:
        home = SiteFolder.named(site).path
        assert lines(home, "asked") == lines(".", "asked", site=site)
        assert lines(home, "sent") == lines(".", "received", site=site)
    hashes = {line["header_sha256"] for line in lines(".", "received")}
    assert hashes == {
        hashlib.sha256(reply.header).hexdigest() for reply in network.replied if reply
    }
    assert all(datetime.fromisoformat(line["time"]).tzinfo for line in log("."))
    assert not any(line.get("said", {}).keys() & {"boxes", "shares"} for line in log(home))


def test_files_with_pictures_or_keys_are_private_to_their_owner(network, capsys, monkeypatch):
    network.join(*CLASSES)
    stop_at(network, 2)
    with pytest.raises(Killed):
        network.serve(SETTINGS | MASKED)
    home = SiteFolder.named("east").path
    monkeypatch.setattr(writer, "write_report", WRITE_REPORT)
    command(capsys, "data", "sites/east")
    muskox.train(
        data="sites/east",
        out="a",
        settings=SETTINGS
        | {"report.images": True, "evaluation.suite": "quick", "evaluation.attacks": "fgsm"},
        progress=False,
    )
    (masks,) = home.glob("masks-*")
    private = ["contact-sheet.html", "a/report.html", "a/examples.safetensors", "a/split.json"]
    for path in (*private, masks, home / "key.json", home / "audit.jsonl"):
        assert stat.S_IMODE(Path(path).stat().st_mode) == 0o600, path


@pytest.mark.parametrize(("typed", "hours"), [("12h", 12), ("30 days", 720), ("2W", 336)])
def test_an_expiry_as_people_type_it(typed, hours):
    assert (
        abs(invitation.expiry(typed) - datetime.now(UTC) - timedelta(hours=hours)).total_seconds()
        < 5
    )
    for wrong in ("30", "2001-01-01", "0d", "soon"):
        with pytest.raises(MuskoxError, match="such as 30d"):
            invitation.expiry(wrong)


def test_a_private_federation_from_dry_run_to_status_with_real_kills(capsys, monkeypatch):
    call = partial(command, capsys, "federation")
    write_sites("sites")
    with closing(Federation()) as federation:
        federation.invite("east", "north")
        call("invite", "west", "--expires", "2d")
        federation.home.invite("late", None, datetime.now(UTC) - timedelta(seconds=1))
        pins = [call("fingerprint", f"{site}.invitation").out.strip() for site in ("north", "west")]
        Path("policy.toml").write_text(
            f"max_epsilon = 4\nmin_sites = 3\npeers = {json.dumps(pins)}\n"
        )
        Path("strict.toml").write_text("max_epsilon = 1\n")
        settings = SETTINGS | MASKED | {"privacy.epsilon": 4, "rounds": 3}
        coordinator = federation.serve(settings)
        north, west = (
            federation.join("north", unmasked=False),
            federation.join("west", {2: "stall"}),
        )
        coordinator.says("Listening")
        join = ["join", "east.invitation", "--data", "sites/east", "--out", "at-east"]
        shown = call(*join, "--dry-run", "--policy", "policy.toml").out
        for words in ("privacy.epsilon = 4", "14 training", "reads only their sums"):
            assert words in shown
        assert (
            "would refuse it" in call(*join, "--dry-run", "--policy", "strict.toml", status=2).err
        )
        assert "expired on" in call("join", "late.invitation", *join[2:4], status=2).err
        assert not any(
            line.get("site") == "east" and line["event"] != "invited" for line in log("federation")
        )
        assert not Path("at-east").exists()

        east = federation.join("east", None, "--policy", "policy.toml")
        west.says("Stalled in round 2")
        found = json.loads(call("status", "--json").out)
        assert (found["serving"], found["round"], found["budget"]) == (True, 1, 4)
        assert 0 < found["sites"]["west"]["epsilon"] < 4
        assert found["sites"]["late"]["state"] == "expired"
        west.kill()
        coordinator.kill()
        assert "`serve` is not running" in call("status").out
        coordinator, west = federation.serve(settings), federation.join("west")
        assert "Privacy          epsilon" in coordinator.ends()
        said = [site.ends() for site in (east, north, west)]
        assert all(each.index("reads only their sums") < each.index("Data:") for each in said)
        assert len({each.split("fingerprint is ")[1][:47] for each in said}) == 1
        assert all(same(weights(f"at-{site}"), weights("run")) for site in CLASSES)

    assert "has the final model; last in round 3; epsilon" in call("status").out
    assert 3.9 < json.loads(call("status", "east.invitation", "--json").out)["epsilon"] <= 4
    monkeypatch.setattr("muskox.federation.site.join.PATIENCE_SECONDS", 0)
    assert "The run has ended" in call(*join).err
    call("revoke", "north")
    assert [line["event"] for line in log("federation") if line.get("site") == "north"][
        -1
    ] == "revoked"
