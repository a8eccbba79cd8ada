import json
import shlex
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.support.common import snapshot
from tests.support.faces_support import (
    TINTS,
    command,
    no_face,
    photo_of,
    portrait,
    saved,
    side_by_side,
    tint_model,
    tiny_onnx,
    tiny_run,
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tiny_run(tmp_path_factory)


@pytest.fixture
def call(capsys):
    return partial(command, capsys, "faces")


@pytest.fixture(autouse=True)
def household(private_home):
    for name in ("Ann", "Bob"):
        saved(portrait(TINTS[name]), f"home/{name}/1.png")
    saved(portrait(TINTS["stranger"]), "stranger.png")


def names(call, model, *photos):
    results = json.loads(call("recognize", model, *photos, "--json").out)
    return [sorted(face["userid"] for face in result["faces"]) for result in results]


def test_enroll_list_recognize_and_remove(call, run, tmp_path_factory):
    saved(no_face(), "home/Cy/wall.png")
    said = call("enroll", run, "home")
    assert "Ann\t1 photo\nBob\t1 photo\n" in said.out
    assert "wall.png: no face" in said.out
    assert "not enrolled: Cy" in said.err
    assert "only near-certain matches" in said.err
    exported = tiny_onnx(tmp_path_factory)  # a run and its file share a gallery
    assert names(call, exported, "home", "stranger.png") == [["Ann"], ["Bob"], [], ["unknown"]]
    lines = call("recognize", run, "home").out.splitlines()
    assert lines[0].startswith("home/Ann/1.png\tAnn\t1.00\t")
    assert lines[2] == "home/Cy/wall.png\t(no face)"

    call("enroll", run, "stranger.png", "--name", "../Dee")
    assert names(call, run, "stranger.png") == [["../Dee"]]
    assert "Did you mean 'Ann'" in call("remove", "Bob", "Anne", status=2).err
    call("remove", "ann")
    listed = json.loads(call("list", "--json").out)
    assert (listed["people"], listed["calibrated"]) == ({"../Dee": 1, "Bob": 1}, False)
    assert names(call, run, "home/Ann") == [["unknown"]]
    call("remove", "Bob", "../Dee")
    assert call("list").out == "Nobody is enrolled.\n"


def test_strangers_set_the_threshold_but_not_those_trained_on(call, run):
    for number, tint in enumerate(np.random.default_rng(0).uniform(-0.06, 0.06, (10, 3))):
        photo = portrait((TINTS["stranger"] + tint).clip(max=1))
        saved(photo, f"street/{number}/1.png")
    saved(portrait(), "street/Cat/1.png")  # one of the model's classes
    saved(no_face(), "street/0/wall.png")
    said = call("enroll", run, "home", "--strangers", "street", "--false-accepts", "10%")
    assert "set for 10% false accepts, on 10 photos of 10 strangers" in said.out
    assert "wall.png: no face\nKept 10 photos of 10 strangers." in said.out
    assert "trained on: Cat" in said.err
    call("confirm", "Bob", call("photos", "Bob").out.split()[0])  # this model takes him for Ann
    saved(side_by_side(*map(portrait, TINTS.values())), "three.jpg")
    assert names(call, run, "three.jpg") == [["Ann", "Bob", "unknown"]]
    assert "has 9 photos of 9 strangers" in call("remove", "0").err
    assert "It takes 1,000 photos" in call("enroll", run, "--false-accepts", "0,1%").err


def test_a_doubtful_photo_is_asked_about_and_every_edit_can_be_undone(call):
    def counts():
        return json.loads(call("list", "--json").out)["people"]

    model, _ = tint_model(), [photo_of(name, n) for name in ("Ann", "Bob") for n in range(4)]
    photo_of("Bob", 4).rename("photos/Ann/wrong.png")
    question = call("enroll", model, "photos").err
    assert "looks like Bob. Is it Ann?" in question
    assert "Already there: 9 photos." in call("enroll", model, "photos").out
    photo, picture, note = call("photos", "ann").out.splitlines()[-1].split("\t")
    assert (Path(picture).read_bytes()[:2], note) == (b"\xff\xd8", "set aside: looks like Bob")

    no = shlex.split(question.partition("No:  muskox faces")[2])
    assert call(*no).out == "Moved 1 photo from Ann to Bob.\n"
    assert counts() == {"Ann": 4, "Bob": 5}
    assert call("undo").out == "Undone: Moved 1 photo from Ann to Bob.\n"
    assert call("confirm", "Ann", photo).err == ""
    call("delete", "Ann", photo)
    call("rename", "Ann", "Anna")
    assert (
        "No:  muskox faces merge Ana Anna"
        in call("enroll", model, "photos/Ann/0.png", "--name", "Ana").err
    )
    call("merge", "Ana", "Anna")
    call("merge", "Bob", "anna")
    assert counts() == {"Anna": 8}
    call("undo")
    call("remove", "Bob")
    assert "cannot be undone" in call("undo", status=2).err
    assert counts() == {"Anna": 4}
    assert len([*Path("gallery/pictures").iterdir()]) == 4


def test_a_gallery_among_the_people_is_not_taken_for_one(call):
    for _ in range(2):
        said = call("enroll", tint_model(), "home", "--gallery", "home/gallery")
    assert "Already there: 2 photos.\nAnn\t1 photo\nBob\t1 photo\nThe" in said.out


def test_mistakes_get_a_plain_message_and_change_nothing(call, run, tmp_path_factory):
    saved(no_face(), "wall.png")
    saved(portrait(), "known/cat/1.png")
    call("enroll", run, "home")
    before = snapshot(".")
    other = tiny_run(tmp_path_factory, seed=1)
    for arguments, message in [
        (["enroll", run], "Give the photos"),
        (["enroll", run, "home/Ann"], "add --name"),
        (["enroll", run, "stranger.png"], "add --name"),
        (["enroll", run, "wall.png", "--name", "Cy"], "No photo shows exactly one face"),
        (["enroll", run, "stranger.png", "--name", "unknown"], "what a stranger is called"),
        (["enroll", run, "home", "--false-accepts", "1"], "such as 1%"),
        (["enroll", run, "home", "--false-accepts", "0.1"], "with its % sign"),
        (["enroll", run, "home", "--false-accepts", "0.001%"], "from 0.01% to 10%"),
        (["enroll", run, "home", "--strangers", "known"], "trained on every one"),
        (["enroll", run, "home", "--gallery", "home"], "is not a gallery"),
        (["enroll", run, "home", "--gallery", "wall.png"], "Give --gallery a folder"),
        (["enroll", other, "home"], "another model"),
        (["recognize", other, "home"], "another model"),
        (["serve", other, "--port", 0], "another model"),
        (["recognize", run, "home", "--gallery", "typo"], "There is no gallery"),
        (["list", "--gallery", "typo"], "There is no gallery"),
        (["remove", "Ann", "--gallery", "typo"], "There is no gallery"),
        (["undo", "--gallery", "typo"], "There is no gallery"),
        (["photos", "Anne"], "Did you mean 'Ann'"),
        (["delete", "Ann", "123"], "Ann has no photo 123"),
        (["rename", "Ann", "bob"], "merge the two"),
        (["rename", "Ann", "unknown"], "what a stranger is called"),
        (["merge", "Ann", "ann"], "one person already"),
        (["merge", "Ann", "Cy"], "nobody called 'Cy'"),
    ]:
        assert message in call(*arguments, status=2).err
    assert snapshot(".") == before
    assert not Path("typo").exists()
