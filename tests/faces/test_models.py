"""Face models by name, with a card, and from dlib's file."""

import bz2
import hashlib
import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from muskox import MuskoxError
from muskox.faces.gallery import edits
from muskox.faces.gallery.contents import Gallery
from muskox.faces.gallery.faces import NO_FACES, UNKNOWN
from muskox.faces.matching import stranger_scores
from muskox.faces.matching.matcher import Matcher
from muskox.faces.models import card, dlib_resnet, model_files
from muskox.faces.models.face_model import open_face_model
from tests.support.faces_support import (
    CARD,
    TINTS,
    cache_detector_weights,
    command,
    crowd,
    foreign_model,
    identify,
    photo_of,
    portrait,
    saved,
)

PIXELS = np.random.default_rng(0).random((3, 3, 32, 32), np.float32)
PUBLIC = crowd(200, 12, seed=9)
SCORES = stranger_scores.measure_scores(PUBLIC.names, PUBLIC.vectors)


@pytest.fixture
def call(capsys):
    for name in ("Ann", "Bob"):
        saved(portrait(TINTS[name]), f"home/{name}/1.png")
    return partial(command, capsys, "faces")


def features(path, pixels=PIXELS):
    return open_face_model(Path(path), 1).run(pixels)[1]


def test_an_unmeasured_model_lets_no_stranger_in_whatever_its_makers_threshold(call):
    foreign_model(card=CARD + "threshold = -0.9")
    assert "muskox faces enroll MODEL --strangers FOLDER" in call("enroll", "mine", "home").err
    assert "\tunknown\t" in call("recognize", "mine", photo_of("stranger", 0)).out
    assert "\tBob\t" in call("recognize", "mine/net.onnx", "home/Bob").out
    assert json.loads(call("list", "--json").out)["calibrated"] is False
    foreign_model(card="mean = 0\nstd = 255")
    assert "another model" in call("recognize", "mine", "home", status=2).err


def test_the_card_and_the_files_shape_decide_how_pixels_are_fed():
    plain = features(foreign_model())
    assert features(foreign_model(batch=1, channels_last=True)) == pytest.approx(plain, abs=1e-3)
    swapped = foreign_model(card=CARD + 'colours = "bgr"')
    assert features(swapped, PIXELS[:, ::-1]) == pytest.approx(plain, abs=1e-3)
    unscaled = foreign_model(card="\ufeffmean = [0, 0, 0]\r\nstd = 255")
    assert features(unscaled, 2 * PIXELS - 1) == pytest.approx(plain, abs=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Write net.card.toml beside it"),
        ("mean = 1", "Write net.card.toml beside it"),
        (CARD + 'colors = "RGB"', "colours"),
        ("mean = 0\nstd = 0", "std: Input should be greater than 0"),
        (CARD + "size = 64", "cannot run on a face of 64"),
        (
            CARD + "landmarks = [[0.3, 0.4], [0.7, 0.4], [0.5, 0.6], [0.3, 0.8], [0.7, 0.8]]",
            "pixels",
        ),
        (CARD + "format = 2", "Upgrade muskox"),
    ],
)
def test_a_wrong_card_is_named(text, message):
    with pytest.raises(MuskoxError, match=message):
        features(foreign_model(card=text))


def test_a_folder_must_hold_one_known_model(call):
    assert "Give the model first" in call("enroll", "home", "home", status=2).err
    foreign_model(), foreign_model("mine/other.onnx")
    assert "several models" in call("enroll", "mine", "home", status=2).err
    Path(dlib_resnet.FILE).write_bytes(b"not dlib's")
    assert "not the file that dlib's maker" in call("enroll", ".", "home", status=2).err
    assert dlib_resnet.URL in call("enroll", "dlib", "home", status=2).err


def test_dlibs_file_is_used_as_it_was_downloaded(monkeypatch):
    monkeypatch.setattr(dlib_resnet, "SHA256", hashlib.sha256(b"weights").hexdigest())
    monkeypatch.setattr(dlib_resnet, "to_onnx", bytes.upper)
    Path("dlib").mkdir()
    (packed := Path("dlib", f"{dlib_resnet.FILE}.bz2")).write_bytes(bz2.compress(b"weights"))
    assert model_files.read(Path("dlib")).content == model_files.read(packed).content == b"WEIGHTS"
    packed.write_bytes(packed.read_bytes()[:20])
    with pytest.raises(MuskoxError, match="download it again"):
        model_files.read(Path("dlib"))


@pytest.fixture
def hub(tmp_path):
    """A stand-in for huggingface.co on loopback, with a stand-in for SFace."""
    content, asked = foreign_model(card=None, batch=1).read_bytes(), []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(200)
            headers = {"X-Repo-Commit": "a" * 40, "ETag": '"b"', "Content-Length": len(content)}
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        places = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        yield own | places | {"NO_PROXY": "127.0.0.1"}, hashlib.sha256(content).hexdigest(), asked
        server.shutdown()


WITHOUT_TORCH = """
import pathlib, sys
sys.modules["torch"] = None
from muskox.cli.main import main
from muskox.faces.models import model_files
if digest := sys.argv.pop(1):
    model_files._SFACE_SHA256 = digest
    model_files._CARDS = pathlib.Path()
main()
"""


def test_a_known_name_is_fetched_once_and_checked_and_needs_no_torch(call, hub):
    environment, digest, asked = hub
    cache_detector_weights()
    Path("sface.toml").write_text(CARD)

    def run(digest, *arguments):
        line = [sys.executable, "-c", WITHOUT_TORCH, digest, "faces", *arguments]
        return subprocess.run(line, env=environment, capture_output=True, text=True)

    refused = run("", "enroll", "sface", "home")
    assert "Downloading opencv/face_recognition_sface" in refused.stderr
    assert "not the file that sface's maker published" in refused.stderr
    assert (
        "/opencv/face_recognition_sface/resolve/main/face_recognition_sface_2021dec.onnx" in asked
    )
    asked.clear()
    assert "Ann\t1 photo" in run(digest, "enroll", "SFace", "home").stdout
    assert "\tAnn\t" in run(digest, "recognize", "sface", "home/Ann").stdout
    assert asked == []


def test_the_shipped_cards_are_sound():
    assert card.read(model_files._CARDS / "sface.toml").layout(112).landmarks[2] == 56 + 71.7j
    assert card.read(model_files._CARDS / "dlib.toml").strangers.people >= 70


@pytest.mark.skipif("MUSKOX_DLIB" not in os.environ, reason="MUSKOX_DLIB names dlib's folder")
def test_dlibs_file_gives_dlibs_own_embeddings():
    dlib, folder = pytest.importorskip("dlib"), Path(os.environ["MUSKOX_DLIB"])
    chip = np.asarray(portrait().crop((57, 40, 207, 190)))
    theirs = dlib.face_recognition_model_v1(str(folder / dlib_resnet.FILE))
    ours = features(folder, chip.transpose(2, 0, 1)[None] / np.float32(255))[0]
    assert ours == pytest.approx(np.array(theirs.compute_face_descriptor(chip)), abs=1e-5)


def let_in(people, newcomers, rate=0.01, strangers=NO_FACES):
    door = Matcher(Gallery("", "", rate, people, strangers, scores=SCORES))
    return np.mean([name != UNKNOWN for name, _ in identify(door, newcomers.vectors)])


@pytest.mark.parametrize(
    ("size", "photos", "rate"), [(1, 1, 0.01), (4, 5, 0.01), (40, 20, 0.01), (4, 10, 0.001)]
)
def test_a_models_scores_hold_the_rate_for_any_gallery_without_strangers(size, photos, rate):
    newcomers = crowd(3000, 2, seed=0)
    found = [let_in(crowd(size, photos, 100 + n), newcomers, rate) for n in range(10)]
    assert rate / 10 < np.mean(found) < rate / 1.5
    assert sorted(found)[8] <= rate


def test_the_fewer_people_were_measured_the_stricter_the_radius():
    few, some, many = (
        SCORES.model_copy(update={"people": n}).radius(
            np.array([10] * 4), 0.01, np.empty((0, 4)), 0
        )
        for n in (15, 40, 85)
    )
    assert few < some < many


def test_a_households_own_strangers_correct_for_its_camera():
    def filmed(faces):
        vectors = faces.vectors + np.float32(0.12)
        return replace(faces, vectors=vectors / np.linalg.norm(vectors, axis=1, keepdims=True))

    home, newcomers = filmed(crowd(1, 10, 1)), filmed(crowd(3000, 1, 2))
    alone, few, many = (
        let_in(home, newcomers, strangers=own)
        for own in (NO_FACES, filmed(crowd(8, 5, 3)), filmed(crowd(60, 5, 3)))
    )
    assert alone > 0.025
    assert alone > few > many
    assert many < 0.02


@given(st.lists(st.integers(1, 50), min_size=1, max_size=20), st.floats(1e-4, 0.05))
def test_another_person_or_a_lower_rate_never_widens_the_radius(photos, rate):
    def radius(photos, rate):
        return SCORES.radius(np.array(photos), rate, np.empty((0, len(photos))), 0)

    assert 0 < radius([*photos, 1], rate) <= radius(photos, rate) <= radius(photos, 2 * rate)


def test_measure_writes_scores_that_enroll_then_uses(call):
    foreign_model(card="# mine\n" + CARD)
    assert "at least 10" in call("measure", "mine", "home", status=2).err
    for person, tint in enumerate(np.random.default_rng(0).uniform(0.4, 1, (10, 3))):
        for angle in range(5):
            tinted = portrait(tint).reduce(2).rotate(2 * angle)
            saved(tinted, f"public/{person}/{angle}.png")
    assert "10 people in mine/net.card.toml" in call("measure", "mine", "public").out
    assert Path("mine/net.card.toml").read_text().startswith("# mine")
    assert "this model's scores for 10 strangers" in call("enroll", "mine", "home").out
    assert "this model's scores for 10 strangers" in call("list").out
    foreign_model(card=Path("mine/net.card.toml").read_text().replace("127.5", "100"))
    said = call("enroll", "mine", "home", "--gallery", "other")
    assert "measured with another model" in said.err
    assert "10 strangers" not in said.out


def test_a_photo_whose_crop_was_rounded_otherwise_counts_once():
    faces = crowd(2, 3, seed=1)
    again = replace(faces, digests=faces.digests + 1)
    assert len(edits.add(Gallery("", "", people=faces), again).people) == 6


def test_strangers_unlike_the_household_never_widen_the_radius():
    photos, far = np.array([5, 5]), np.full((50, 2), 1.5, np.float32)
    assert SCORES.radius(photos, 0.01, far, 25) == SCORES.radius(photos, 0.01, far[:0], 0)
