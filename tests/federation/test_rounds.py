"""The coordinator and its sites in one process, with a list in place of the network."""

import json
import shutil
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from muskox import MuskoxError, MuskoxWarning
from muskox.cli import terminal
from muskox.config import keys, recipes
from muskox.evaluation.runs.stored_run import evaluate_run
from muskox.federation.coordinator import delivery, pooled_scores, reply_checks
from muskox.federation.protocol import messages, run_config
from muskox.federation.site.join import Site, SiteOptions
from muskox.federation.site.site_folder import SiteFolder
from muskox.federation.transport.interface import Packet
from muskox.report.writer import write_report
from muskox.state import Task
from muskox.store.evaluations import Evaluation
from muskox.store.run_folder import RunFolder
from muskox.training.backends import eager
from muskox.training.simulation import train_other
from tests.support.common import (
    CLASSIFYING,
    make_job,
    metrics,
    resolved,
    same,
    snapshot,
    weights,
    write_folder,
)
from tests.support.federation_sites import (
    CLASSES,
    DEFAULT,
    FATCC,
    FLATS,
    REASONS,
    SETTINGS,
    round_of,
    simulated,
    spoilt,
)
from tests.support.memory_transport import StillWaitingError


@pytest.fixture
def dogs_at_east(network):
    """Or east's bee and west's dog could be one class, and those two alone would be asked."""
    write_folder("sites/east", ["dog"], seed=8)


def shown_for(run):
    return terminal.format_run(Path(run), RunFolder(Path(run)).summary())


def trained(run="run"):
    return [[each["client"] for each in line["clients"]] for line in metrics(run)]


@pytest.mark.parametrize(
    "settings",
    [
        FATCC | {"rounds": 3, "evaluation.every": 1, "server.average": 0.5, "server.momentum": 0.3},
        FLATS,
        FLATS | {"schedule.method": "I", "objective.name": "fatcc", "server.aggregator": "sfat"},
        SETTINGS | {"training.epochs": "auto", "data.share": 0.8, "server.aggregator": "fednova"},
    ],
    ids=["fatcc", "flats", "both", "auto"],
)
def test_the_weights_are_the_simulations(network, settings):
    network.join(*CLASSES)
    summary = network.serve(settings)
    simulation = simulated("sites", settings, "simulation")
    assert same(weights("run"), weights(simulation))
    assert summary["clean"] == pytest.approx(simulation.clean)
    assert all(same(weights(f"at-{site}"), weights("run")) for site in CLASSES)


def test_no_pixel_path_or_count_of_training_classes_leaves_a_site(network, tmp_path):
    network.join(*CLASSES)
    network.serve(FATCC | {"evaluation.every": 1, "evaluation.attacks": "fgsm"})
    replied = [reply for reply in network.replied if reply]
    assert {key for reply in replied for key in json.loads(reply.header)} == {
        "has_mixed_shapes",
        *("channels", "size", "uniform", "classes", "train", "validation", "test"),
        *("round", "examples", "point", "score", "trade", "losses", "outline", "epsilon"),
        *("window", "identity", "room", "channel", "mask", "abstains", "signature", "shares"),
        *("terms", "added", "boxes", "advert"),
    }
    groups = messages.unpack(
        next(reply.tensors for reply in replied if b"examples" in reply.header)
    )
    assert groups["weights"].keys() == weights("run").keys()
    assert groups["stats"].keys() == {"loss", "attacked", "contrast"}
    assert groups["sums"].keys() == {"means", "present"}
    headers = b"".join(packet.header for packet in replied + network.sent)
    assert str(tmp_path).encode() not in headers
    scores = [json.loads(reply.header).get("score") for reply in replied]
    assert [(each["by_class"], each["worst_class"]) for each in scores if each] == [([], None)] * 3
    assert {warning["message"] for each in scores if each for warning in each["warnings"]} == {""}
    assert not Path("run/examples.safetensors").exists()


def test_bad_replies_are_dropped_with_the_sites_name(network, capsys):
    faults = dict(enumerate(REASONS, 1))
    network.meddle = lambda site, request, reply: (
        spoilt(reply, faults[round_of(request)]) if site == "north" and round_of(request) else reply
    )
    network.join(*CLASSES)
    network.serve(FATCC | {"rounds": len(faults)})
    said = capsys.readouterr().err
    for line, reason in zip(metrics("run"), REASONS.values(), strict=True):
        assert reason in line["left_out"]["north"]
        assert f"Round {line['round']}: dropped the reply of north, because" in said
    assert trained() == [[0, 2]] * len(faults)


def test_nan_from_every_site_blames_the_settings(network):
    network.meddle = lambda site, request, reply: (
        spoilt(reply, "nan") if round_of(request) == 2 else reply
    )
    network.join(*CLASSES)
    with pytest.raises(MuskoxError, match=r"diverged in round 2, at every site.*round 1 is kept"):
        network.serve(SETTINGS)


def test_below_the_quorum_training_waits_and_says_for_whom_then_resumes(network, capsys):
    def vanish(site, request, reply):
        if site != "east" and round_of(request) == 2:
            return network.leave(site)
        return reply

    network.meddle, settings = vanish, FATCC | {"rounds": 3}
    network.join(*CLASSES)
    with pytest.raises(StillWaitingError):
        network.serve(settings, quorum=3, deadline=0.1, patience=0.5)
    said = capsys.readouterr().err
    assert (
        "waiting for north (offline), west (offline). 1 of 3 have answered, and the quorum is 3"
        in said
    )
    assert len(metrics("run")) == 1

    before = snapshot("run")
    with pytest.raises(MuskoxError, match="seed is 0 there and 1 here"):
        network.serve(settings | {"seed": 1})
    assert snapshot("run") == before

    network.meddle = lambda site, request, reply: reply
    network.join("north", "west")
    network.serve(settings)
    assert same(weights("run"), weights(simulated("sites", settings, "simulation")))


@pytest.mark.parametrize(("silent_for", "second"), [(1, [0, 1, 2]), (31, [0, 2])])
def test_a_round_waits_for_a_site_that_may_only_be_restarting(network, silent_for, second):
    network.join(*CLASSES)
    network.leave_after("north", lambda request: round_of(request) == 1)
    network.returning, network.silent_for = ["north"], silent_for
    network.serve(SETTINGS)
    assert trained() == [[0, 1, 2], second]


@pytest.mark.parametrize(("deadline", "silent_for"), [(60, 1e3), (1e-9, 1)])
def test_a_site_that_restarts_before_round_1_keeps_its_classes(network, deadline, silent_for):
    network.join("east", "north")
    network.leave_after("north", lambda request: len(network.sent) <= 2)
    network.returning, network.silent_for = ["north"], silent_for
    summary = network.serve(SETTINGS, quorum=1, deadline=deadline)
    assert summary["classes"] == ["ant", "bee", "cat", "dog"]


@pytest.mark.usefixtures("dogs_at_east")
def test_a_site_that_is_lost_before_round_1_is_named(network, capsys):
    network.join(*CLASSES)
    network.leave_after("north", lambda request: True)
    assert network.serve(SETTINGS, deadline=0.2)["classes"] == ["ant", "bee", "dog"]
    assert "Starting without north" in capsys.readouterr().err


def test_the_coordinator_stays_until_its_sites_have_heard_that_they_may_leave(network, monkeypatch):
    monkeypatch.setattr("muskox.federation.coordinator.delivery._MOMENT_SECONDS", 0)
    network.join("east")
    network.serve(SETTINGS)
    assert not network.online


@pytest.mark.usefixtures("dogs_at_east")
def test_a_newcomer_makes_up_a_quorum_that_was_lost(network):
    def swap(site, request, reply):
        if site == "west" and round_of(request) == 2:
            network.invited.remove("west")
            network.join("late")
            return None
        return reply

    write_folder("sites/late", ("ant", "yak"))
    network.meddle = swap
    network.join("east", "west")
    with pytest.warns(MuskoxWarning, match="agreed before round 1, without yak.*8 images are left"):
        summary = network.serve(SETTINGS, quorum=2)
    assert trained() == [[0, 1], [0, 2]]
    assert summary["classes"] == ["ant", "bee", "dog"]
    has_model = {row["site"]: row["has_model"] for row in summary["by_site"]}
    assert has_model == {"east": True, "west": False, "late": True}


@pytest.mark.usefixtures("dogs_at_east")
def test_an_absent_site_gets_the_model_later_and_more_rounds_can_follow(network, capsys):
    network.join(*CLASSES)
    network.leave("north")
    summary = network.serve(SETTINGS, deadline=0.2)
    said = capsys.readouterr().err
    assert "Starting without north" in said
    assert "The final model has not reached north" in said
    assert "north          has not received the final model" in shown_for("run")

    network.join("north")
    with pytest.warns(MuskoxWarning, match="without cat"):
        summary = network.serve(SETTINGS)
    assert summary["evaluation"]["sites"] == 3
    assert same(weights("at-north"), weights("run"))

    network.join(*CLASSES, new_run=True)
    with pytest.warns(MuskoxWarning, match="without cat"):
        network.serve(SETTINGS | {"rounds": 3})
    assert trained() == [[0, 1], [0, 1], [0, 1, 2]]
    assert same(weights("at-east"), weights("run"))


def test_a_request_for_a_site_that_has_since_restarted_is_let_pass(network):
    network.join("east")
    assert (
        network.online["east"].answer(Packet(messages.Evaluate(round=1, counted=0).encode()))
        is None
    )


def test_a_site_decodes_its_pictures_once_and_names_a_broken_one_only_to_itself(network):
    Path("sites/east/ant/broken.png").write_bytes(b"")
    network.join("east")
    with pytest.warns(MuskoxWarning, match="broken.png") as warned:
        network.serve(SETTINGS)
    assert len(warned) == 1
    assert not any(b"broken" in content for content in snapshot("run").values())


def test_classes_are_agreed_by_name_and_look_alikes_stop_the_run(network):
    write_folder("sites/a", ("Zoë", "red fox"))
    write_folder("sites/b", ("Zoe\u0308", "Red_Fox"))
    network.join("a", "b")
    with pytest.raises(MuskoxError, match=r"(?s)'Red_Fox' and 'red fox' look.*Red_Fox\|red fox"):
        network.serve(SETTINGS)


def test_sites_may_hold_one_class_each_but_not_between_them(network):
    for site, name in (("a", "ant"), ("b", "ant"), ("c", "bee")):
        write_folder(f"sites/{site}", (name,), seed=ord(site))
    network.join("a", "b")
    with pytest.raises(MuskoxError, match="one class between them, 'ant'"):
        network.serve(SETTINGS)
    network.join("c")
    listed = {"evaluation.attacks": "fgsm", "data.classes": "ant,bee"}
    assert network.serve(FATCC | listed)["classes"] == ["ant", "bee"]


def test_the_reports_show_each_site_and_keep_names_as_text(network):
    write_folder("sites/tiny", ("<script>", "ant"), each=1)
    network.join("east", "tiny", "west")
    summary = network.serve(FATCC | {"evaluation.suite": "quick", "evaluation.every": 1})
    rows = {row["site"]: row for row in summary["by_site"]}
    assert rows["tiny"]["clean"] is None
    right = sum(rows[site]["clean"] * rows[site]["images"] for site in ("east", "west"))
    assert summary["clean"] == pytest.approx(right / summary["evaluation"]["images"])
    assert "holds no images out" in shown_for("run")
    folders = [RunFolder(Path(name)) for name in ("run", "at-east", "at-tiny")]
    assert "Not scored" in terminal.format_run(Path("at-tiny"), folders[2].summary())
    for shown, texts in (
        (folders[:1], ["By site", "Clean accuracy by site", "&lt;script&gt;", "at 2 sites"]),
        (folders[1:2], ["the site <bdi>east"]),
        (folders[2:], ["The model was not scored"]),
        (folders, ["a federation"]),
    ):
        write_report(shown, Path("page.html"))
        page = Path("page.html").read_text()
        assert [text for text in texts if text not in page] == []
        assert "<script>" not in page


def test_the_coordinators_own_images_give_the_headline(network):
    network.join(*CLASSES)
    summary = network.serve(SETTINGS, data=write_folder("own", ("bee", "dog"), seed=9))
    assert summary["evaluation"]["on"].startswith("own")
    assert summary["evaluation"]["images"] == 16
    assert all(row["images"] for row in summary["by_site"])


def test_the_headline_is_there_while_the_coordinator_waits_for_a_site(network):
    network.join(*CLASSES)
    network.leave_after("north", lambda request: round_of(request) == 2)
    with pytest.raises(StillWaitingError):
        network.serve(SETTINGS, data=write_folder("own", ("bee", "dog"), seed=9), patience=0)
    assert RunFolder(Path("run")).summary().evaluation.on.startswith("own")


def test_a_site_evaluates_the_model_later_without_its_training_images(network):
    network.join(*CLASSES)
    held_out = network.serve(SETTINGS)["by_site"][0]
    with pytest.warns(MuskoxWarning, match="which training used"):
        (again,) = evaluate_run("at-east", None, {"evaluation.attacks": "fgsm"}, train_other)
    assert (again.images, again.clean) == (held_out["images"], held_out["clean"])


@pytest.mark.usefixtures("dogs_at_east")
def test_a_folder_is_kept_for_its_own_run(network):
    network.join("east", "west")
    network.serve(SETTINGS)
    with pytest.raises(MuskoxError, match="holds another run"):
        Site("west", "sites/west", Path("at-east"), SiteFolder.named("west"), SiteOptions())
    shutil.rmtree("run")
    network.join("east", "west", new_run=True)
    with pytest.raises(MuskoxError, match="holds another run"):
        network.serve(SETTINGS)
    shutil.rmtree("run")
    simulated("sites", SETTINGS, "run")
    with pytest.raises(MuskoxError, match="not a coordinator's"):
        network.serve(SETTINGS)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("data.source", "/etc"),
        ("DATA.SOURCE", "/etc"),
        ("data", {"source": "/etc"}),
        ("model.start", "runs/a"),
        ("evaluation.surrogate", "runs/a"),
        ("model.name", "custom"),
        ("model.name", "hf-hub:someone/model"),
        ("model.name", "local-dir:/etc"),
        ("objective.name", "custom"),
        ("objective.name", "os.system"),
        ("attack.name", "os:system"),
        ("preset", "/etc/recipe.toml"),
    ],
)
def test_a_site_refuses_settings_that_name_code_or_files(network, key, value):
    network.join("east")
    asked = messages.RunConfig(settings={key: value}, code={})
    for request in (
        messages.Describe(config=asked),
        messages.Prepare(run="0" * 16, config=asked, classes=["ant", "bee"]),
    ):
        with pytest.raises(run_config.RefusedSettingsError):
            network.online["east"].answer(Packet(request.encode()))


def test_every_setting_that_takes_a_path_is_the_sites_own():
    """A new setting that names a file fails here, until `run_config` knows of it."""
    takes_paths = set()
    for key in keys.fields():
        with suppress(MuskoxError):
            keys.build({key: "/some/file"})
            recipes.load(None, {key: "/some/file"})
            takes_paths.add(key)
    assert takes_paths - run_config.LOCAL.keys() == {
        "data.classes",
        "model.name",
        "model.config",
        "model.freeze",
    }


TASK = Task(1, 0, adversarial_ratio=1.0, lr=0.1, seed=0)


def reply_with(update):
    header = messages.TrainReply(round=1, examples=update.examples)
    return Packet(header.encode(), messages.pack(**messages.select_tensors(update)))


def honest(changes=None):
    """A reader, the first state, and a client's update."""
    job, state = make_job(changes)
    return reply_checks.UpdateReader(job), state, next(eager.backend(job)(state, [TASK])).update


@pytest.mark.parametrize("objective", CLASSIFYING)
def test_every_objectives_honest_update_is_accepted_whole(objective):
    reader, state, update = honest({"objective.name": objective, "objective.proximal": 0.1})
    packet = reply_with(update)
    assert len(packet.header + packet.tensors) <= reader.limit_size(state)
    read = reader.read(packet, state, TASK, update.examples)
    assert same(read.weights, update.weights)
    assert same(read.stats, update.stats)
    assert same(read.sums, update.sums)
    assert read.steps == update.steps


def test_a_reply_with_any_bytes_changed_is_dropped_or_sound():
    reader, state, update = honest()
    sent = reply_with(update)
    whole, cut = sent.header + sent.tensors, len(sent.header)

    @given(st.integers(0, 1200) | st.integers(0, len(whole)), st.binary(min_size=1, max_size=4))
    def check(at, patch):
        data = whole[:at] + patch + whole[at + len(patch) :]
        with suppress(reply_checks.BadReplyError):
            reader.read_header(packet := Packet(data[:cut], data[cut:]), TASK, update.examples)
            for name, value in reader.read(packet, state, TASK, update.examples).weights.items():
                assert value.shape == update.weights[name].shape
                assert torch.isfinite(value).all()

    check()


@pytest.mark.parametrize("shape", [[0, 2**63], [0, 2**62, 2**62]])
def test_an_empty_tensor_of_an_impossible_shape_is_dropped(shape):
    reader, state, _ = honest()
    index = json.dumps({"weights/a": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}})
    tensors = len(index).to_bytes(8, "little") + index.encode()
    packet = Packet(messages.TrainReply(round=1, examples=9).encode(), tensors)
    with pytest.raises(reply_checks.BadReplyError, match="its tensors cannot be read"):
        reader.read(packet, state, TASK, 9)


@pytest.mark.parametrize("count", [0, -1, 10**9, 2.5, "9"])
def test_a_site_cannot_join_with_an_absurd_count(count):
    header = json.dumps({"classes": ["ant"], "train": count, "validation": 0, "test": 0})
    with pytest.raises(reply_checks.BadReplyError, match="its 'train' is missing or absurd"):
        reply_checks.read_header(Packet(header.encode()), messages.DescribeReply)


def test_pooled_figures_count_each_image_once():
    def score(images, clean, samples, robust, warnings):
        row = {"name": "PGD-10", "kind": "iterated", "accuracy": robust, "alone": True}
        figures = {"images": images, "clean": clean, "samples": samples, "robust": robust}
        return Evaluation(**figures, attacks=[row], warnings=[{"code": each} for each in warnings])

    scores = {"a": score(30, 1.0, 30, 0.5, []), "b": score(10, 0.2, 10, 0.1, ["collapsed"])}
    pooled = pooled_scores.pool_evaluations(scores, resolved({}), []).plain()
    assert (pooled["clean"], pooled["robust"]) == pytest.approx((32 / 40, 16 / 40))
    assert pooled["attacks"][0]["accuracy"] == pytest.approx(16 / 40)
    assert [each["code"] for each in pooled["warnings"]] == ["collapsed-at-a-site"]


def test_a_site_has_the_summary_and_the_metrics_of_any_run(network):
    network.join(*CLASSES)
    settings = FATCC | {"evaluation.every": 1, "evaluation.attacks": "fgsm"}
    network.serve(settings)
    simulated("sites", settings, "simulation")
    site, *others = (
        json.loads(Path(run, "summary.json").read_text())
        for run in ("at-east", "run", "simulation")
    )
    for other in others:
        assert site.keys() == other.keys()
        assert site["evaluation"].keys() == other["evaluation"].keys()
    assert site["training_seconds"] == round(sum(n["seconds"] for n in metrics("at-east")), 1)
    for own, coordinators in zip(metrics("at-east"), metrics("run"), strict=True):
        assert own["loss"] == pytest.approx(coordinators["clients"][0]["loss"], abs=1e-5)
        assert own["clean"] == coordinators["by_site"]["east"]["clean"]


@pytest.mark.usefixtures("dogs_at_east")
def test_a_site_chooses_its_own_backend_and_nothing_of_the_training(network):
    network.join("east", own={"backend": "eager", "device": "cpu"})
    network.join("west")
    network.serve(SETTINGS)
    backends = [
        RunFolder(Path(f"at-{site}")).record().settings.backend for site in ("east", "west")
    ]
    assert backends == ["eager", "tuned"]
    with pytest.raises(MuskoxError, match=r"coordinator sets training\.lr"):
        network.join("north", own={"training.lr": 1})
    with pytest.raises(MuskoxError, match="device is 'cuda:99'"):
        network.join("north", own={"device": "cuda:99"})


def test_scores_are_asked_for_again_under_another_eps(network):
    settings = SETTINGS | {"objective.name": "fst", "evaluation.attacks": ["pgd"]}
    for eps in (0.001, 0.9):
        network.join(*CLASSES)
        network.serve(settings | {"attack.eps": eps})
        assert RunFolder(Path("at-east")).summary().evaluation.eps == eps


def test_sites_hear_that_they_may_leave_however_long_the_sum_of_scores_took(network, monkeypatch):
    def delay_the_sum(site, request, reply):
        if json.loads(request.header).get("label", {}).get("step") == "score":
            clock.late += delivery.GRACE_SECONDS
        return reply

    clock = SimpleNamespace(late=0, monotonic=lambda: time.monotonic() + clock.late)
    monkeypatch.setattr(delivery, "time", clock)
    network.join(*CLASSES, unmasked=False)
    network.meddle = delay_the_sum
    network.serve(DEFAULT | {"rounds": 1})
    assert not network.online
