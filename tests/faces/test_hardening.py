"""`muskox faces harden` and `muskox faces train`, as a simulation and across homes."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional

import muskox
from muskox import MuskoxError
from muskox.config import recipes
from muskox.faces import hardening
from muskox.faces.detection import alignment
from muskox.faces.models import face_model, model_files
from muskox.federation.protocol import run_config
from muskox.models.networks import embedder
from muskox.models.onnx.builder import INPUT, OnnxBuilder
from tests.support.common import flags, metrics, same, weights
from tests.support.faces_support import CARD, command, foreign_model, portrait, saved

SHORT = {
    "rounds": 2,
    "clients": 2,
    "training.steps": 2,
    "training.batch_size": 8,
    "attack.ramp": 0,
    "precision": "float32",
    "threads": 1,
}


def crop(seed):
    coarse = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((112, 112), Image.Resampling.BICUBIC)


def batch(crops):
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 255


@pytest.fixture
def call(capsys, train):  # `train` leaves out the report
    foreign_model(batch=1)
    for number in range(24):
        saved(crop(number), f"crops/{number}.png")
    return partial(command, capsys)


def test_a_hardened_model_is_a_model_like_any_other(call):
    line = ("faces", "harden", "mine", "--data", "crops", "--out", "run")
    dark = {"corruption.kind": "dark", "corruption.clients": 1, "schedule.abr": 0.5}
    assert "muskox export run" in call(*line, *flags(SHORT | dark)).out
    assert [0 < each["attacked"] < 1 for each in metrics("run")] == [True, True]
    assert "has finished its 2 rounds" in call(*line, *flags(SHORT | dark)).err
    call("export", "run", "--out", "door.onnx")
    assert Path("door.onnx").stat().st_size < 200_000
    call("faces", "enroll", "door.onnx", saved(portrait(), "ann.png"), "--name", "Ann")
    assert "\tAnn\t" in call("faces", "recognize", "run", "ann.png").out
    assert "face model" in call("predict", "door.onnx", "ann.png", status=2).err
    call("faces", "harden", "run", "--data", "crops", "--out", "further", *flags(SHORT))
    before, after = weights("run"), weights("further")
    assert [after[k].equal(before[k]) for k in before if ".original." in k].count(False) == 0
    assert not same(before, after)
    assert "face model" in call("evaluate", "run", status=2).err


def test_hardening_brings_attacked_embeddings_nearer_to_the_originals(call, train):
    start, eps = hardening.prepare_start(Path("mine"), classifies=False), 16 / 255
    x = batch([crop(number).resize((32, 32)) for number in range(100, 164)])
    settings = SHORT | {"rounds": 6, "training.steps": 15, "training.batch_size": 12}
    settings["image_size"] = 32  # which is the model's own
    for number in range(24, 96):
        saved(crop(number), f"crops/{number}.png")
    changes = {"model.start": start, "model.enlarge": 1, "attack.eps": eps, "training.lr": 0.03}
    run = muskox.train("harden", data="crops", settings=settings | changes, progress=False)
    model = muskox.load_model(run)
    targets = model.network.original(x)

    def agreement(network):
        def cosine(images):
            found = network(images)
            return functional.cosine_similarity(found - found.mean(0), targets - targets.mean(0))

        point = x + eps * torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) / 4
        for _ in range(8):
            (slope,) = torch.autograd.grad(cosine(point.requires_grad_()).sum(), point)
            point = (point.detach() - eps / 3 * slope.sign()).clamp(x - eps, x + eps)
        return cosine(point).mean().item()

    assert 1 - agreement(model) < 0.9 * (1 - agreement(model.network.original))


@pytest.mark.parametrize("more", ["", 'colours = "BGR"'])
def test_the_run_begins_at_the_published_model_in_its_own_alignment(call, more):
    marks = "landmarks = [[9, 12], [23, 12], [16, 20], [10.2, 28.2], [21.8, 28.2]]\n"
    path = foreign_model(card=CARD + marks + more, channels_last=bool(more))
    model, source = face_model.open_face_model(path, 1), model_files.read(path)
    own = batch([alignment.warp(crop(0), alignment.LANDMARKS, model.layout)])
    _, network = hardening._for_our_crops(*hardening.to_pytorch(source, model), model.layout)
    wanted = torch.from_numpy(model.run(own.numpy())[1])
    assert functional.cosine_similarity(network.original(batch([crop(0)])), wanted) > 0.999


def test_hardening_begins_where_the_released_run_did_so_that_it_resumes():
    released = Path(__file__).parents[1] / "released" / "e458da4"
    start = hardening.prepare_start(released / "face-model", classifies=False)
    assert start.name in (released / "hardened" / "run.json").read_text()
    assert not load_file(start)["network.centre"].any()
    assert load_file(hardening.prepare_start(released / "face-model", classifies=True))[
        "network.centre"
    ].any()


def test_the_first_weights_are_kept_since_another_machine_would_round_them_otherwise(monkeypatch):
    first = hardening.prepare_start(foreign_model(), classifies=True).read_bytes()
    monkeypatch.setattr(hardening, "_guess_centre", lambda network: network.centre.fill_(1))
    assert hardening.prepare_start(Path("mine"), classifies=True).read_bytes() == first


def test_homes_harden_together_and_no_name_leaves(call, network):
    shutil.rmtree("sites")
    for home in ("east", "west"):
        for number in range(10):
            saved(crop(ord(home[0]) + number), f"sites/{home}/Grandma/{number}.png")
    start = {
        "model.start": str(hardening.prepare_start(Path("mine"), classifies=False)),
        "data.split": "folders",
    }
    network.join("east", "west", unmasked=False)
    assert network.serve(SHORT | start, preset="harden")["privacy"]["secure_aggregation"]
    together = SHORT | start | {"schedule.sampled": "all"}
    alone = muskox.train("harden", data="sites", settings=together, progress=False)
    torch.testing.assert_close(weights("run"), weights(alone), atol=1e-3, rtol=0)
    assert same(weights("at-east"), weights("run"))
    assert "Grandma" not in Path("run/run.json").read_text()


def save_people(folder, first, count):
    for person, name in enumerate(("Ann", "Bo", "Cy")):
        for number in range(first, first + count):
            saved(
                Image.blend(crop(1000 + person), crop(number), 0.3), f"{folder}/{name}/{number}.png"
            )


def test_a_face_model_becomes_a_classifier_of_its_people(call):
    save_people("people", 0, 16)
    quick = {"rounds": 12, "clients": 2, "evaluation.attacks": "pgd", "training.lr": 0.01}
    said = call("faces", "train", "mine", "--data", "people", "--out", "run", *flags(quick))
    assert "Clean accuracy   100.0%" in said.out
    assert not [name for name in weights("run") if ".original." in name]
    call("export", "run", "--out", "people.onnx")
    save_people("new", 50, 1)
    assert "Bo" in call("predict", "people.onnx", "new/Bo/50.png", "--always-answer").out.split()
    refusal = call("faces", "harden", "run", "--data", "crops", status=2).err
    assert "classifier's run" in refusal
    assert "model.start" in refusal


def test_homes_train_a_classifier_from_a_hardened_model(call, network):
    shutil.rmtree("sites")
    save_people("sites/east", 0, 8)
    save_people("sites/west", 8, 8)
    call("faces", "harden", "mine", "--data", "crops", "--out", "hardened", *flags(SHORT))
    network.join("east", "west", unmasked=False)
    changes = {"rounds": 2, "clients": 2, "evaluation.suite": "none", "model.start": "hardened"}
    assert network.serve(changes, preset="face-classifier")["privacy"]["secure_aggregation"]
    assert muskox.load_model("at-east").class_names == ["Ann", "Bo", "Cy"]


def test_a_home_that_gives_whole_photos_is_told_to_make_crops(call, network):
    shutil.rmtree("sites")
    for home in ("east", "west"):
        for number in range(10):
            saved(crop(ord(home[0]) + number).resize((160, 120)), f"sites/{home}/a/{number}.png")
    start = {"model.start": str(hardening.prepare_start(Path("mine"), classifies=False))}
    network.join("east", "west", unmasked=False)
    with pytest.raises(MuskoxError, match="faces prepare"):
        network.serve(SHORT | start, preset="harden")


def test_hardening_across_homes_serves_from_the_folder_that_is_named(call):
    call("federation", "init", "--address", "127.0.0.1:9", "--dir", "homes")
    said = call("faces", "harden", "mine", "--federation", "homes", status=2)
    assert "No site is invited" in said.err


def test_a_site_without_labels_refuses_a_run_that_needs_them():
    asked = run_config.share(recipes.load(), recipes.load())
    with pytest.raises(MuskoxError, match="They need labels"):
        run_config.accept(asked, {"data.labelled": False})


def test_mistakes_are_named(call):
    def refusal(*arguments):
        return call("faces", "harden", *arguments, status=2).err

    saved(portrait(), "photos/ann.png")
    assert "faces prepare" in refusal("mine", "--data", "photos")
    assert "--data" in refusal("mine")
    assert "leave model.start out" in refusal("mine", "--data", "crops", "--set", "model.start=a")
    unnamed = "faces", "train", "mine", "--data", "crops", "--set", "data.labelled=false"
    assert "needs names" in call(*unnamed, status=2).err
    fare = flags({"objective.name": "fare", "objective.prior": False})
    graph = OnnxBuilder(1, 3, 32, 32)
    Path("mine/net.onnx").write_bytes(graph.serialise(graph.add("Erf", INPUT)))
    assert "it uses Erf" in refusal("mine", "--data", "crops")
    assert "faces harden" in call("train", "harden", "--data", "crops", status=2).err
    assert "faces harden" in call("train", *fare, status=2).err


def test_a_description_from_a_coordinator_can_name_no_code(call):
    path = Path("mine")
    config, _ = hardening.to_pytorch(model_files.read(path), face_model.open_face_model(path, 1))
    described = json.loads(config.model_dump_json())
    described["graph"]["nodes"][0]["operation"] = "os.system"
    with pytest.raises(MuskoxError, match="cannot train"):
        embedder.build(json.dumps(described), (3, 112, 112), 1)
