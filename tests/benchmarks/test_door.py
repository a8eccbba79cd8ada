import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from benchmarks.door import accuracy, people, rate
from benchmarks.door.__main__ import main
from muskox.faces.gallery.contents import Gallery
from muskox.faces.matching.stranger_scores import measure_scores
from muskox.faces.matching.templates import Templates
from tests.support.faces_support import crowd, portrait, saved, tiny_run


def test_attempts_are_counted_as_a_door_would():
    enrolled = crowd(3, 1, seed=1)
    first, second, _ = enrolled.vectors
    # Person 0 is seen as themselves, as person 1, and not at all. Person 2 looks like person 0.
    vectors = np.stack([first, second, first * np.nan, first])
    owners = np.array([0, 0, 0, 2])
    trial = accuracy.Trial(
        enrolled, Templates.from_faces(enrolled), owners, owners, {"clean": vectors}
    )
    members, strangers = trial.attempts("clean", [np.array([0, 1])])
    assert members == pytest.approx([0, np.inf, np.inf], abs=1e-6)
    assert strangers == pytest.approx([0], abs=1e-6)


def test_the_radii_let_in_the_stated_shares():
    strangers = np.random.default_rng(0).random(5000)
    assert accuracy.below(strangers, accuracy.radii(strangers)) == [0.01, 0.001]


def test_a_stranger_with_a_members_face_puts_a_household_past_the_rate():
    faces = crowd(12, 16, seed=1, spread=0.3)
    blank = Gallery("", "", scores=measure_scores(faces.names, faces.vectors))
    everyone = {name: faces.vectors[faces.names == name] for name in dict.fromkeys(faces.names)}
    protocol = rate.Protocol(households=3, frames=(1, 3))
    assert [(row["true"], row["within"]) for row in rate.measure(blank, everyone, protocol)] == [
        (1, 1)
    ] * 2
    twins = everyone | {f"twin of {name}": vectors[::-1] for name, vectors in everyone.items()}
    assert [row["within"] for row in rate.measure(blank, twins, protocol)] == [0, 0]


def test_the_split_puts_each_person_in_one_part():
    for number in range(40):
        Path(f"all/{number}").mkdir(parents=True)
    assert people.split(Path("all"), Path("out")) == {"validation": 15, "test": 20, "training": 5}
    assert sorted(int(path.name) for path in Path("out").glob("*/*")) == list(range(40))


def test_the_table_is_measured_and_attacks_do_harm(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(people, "_distinct", lambda rows: rows)  # these all are one photo
    monkeypatch.setattr(accuracy, "_DRAWS", 10)
    for name, tint in enumerate([*product((0.5, 1), repeat=3)][1:7]):
        for angle in range(3):
            photo = portrait(tint).rotate(angle / 4).reduce(2)
            saved(photo, f"people/{name}/{angle}.png")
    run = tiny_run(tmp_path_factory)
    sizes = ["--enrolled", "2", "--attacked", "6", "--steps", "5"]
    main(["accuracy", str(run), "--people", "people", "--json", "door.json", *sizes])
    rows = json.loads(Path("door.json").read_text())["models"][run.name]["conditions"]
    assert rows.keys() >= {"clean", "dark", "grey", "eyes covered"}
    for attack in ("4/255", "a patch"):
        assert rows[f"dodging, {attack}"]["true"][0] < rows["clean"]["true"][0]
    assert rows["impersonating, 4/255"]["false"][0] > rows["clean"]["false"][0]
