"""A sweep's folder outlives a release's change of its presets and defaults."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from muskox import MuskoxError, migrations
from muskox.config import keys, recipes
from muskox.documents import digest
from muskox.methods import registry
from muskox.sweep import runner
from muskox.sweep.folder import SweepFolder
from muskox.sweep.spec import plans, snapshot, study_file
from tests.support.common import blobs
from tests.support.sweeps import ATTACKED, OUT, TWO_RATES, plan, read_histories, read_runs


def stored_settings():
    return [json.loads(path.read_text())["settings"] for path in OUT.glob("runs/*/run.json")]


@pytest.fixture
def new_release(monkeypatch):
    """Changes a preset, a setting's default, a scoring default and a method's option."""

    def upgrade():
        shutil.copytree(recipes._PRESETS, "presets")
        path = Path("presets/fatcc-mnist.toml")
        path.write_text(path.read_text().replace("share = 0.1\n", "share = 0.5\n"))
        monkeypatch.setattr(recipes, "_PRESETS", path.parent)
        better = {"server.momentum": 0.5, "evaluation.queries": 7, "objective.mart_weight": 2.0}
        usual = registry.defaults() | better
        monkeypatch.setattr(registry, "defaults", lambda: usual)
        snapshot.current.cache_clear()

    yield upgrade
    snapshot.current.cache_clear()


@pytest.mark.parametrize("preset", ["fatcc-mnist", "base.toml"])
def test_a_half_finished_sweep_goes_on_as_it_began(sweep, new_release, preset):
    Path("base.toml").write_text('preset = "fatcc-mnist"')
    values = TWO_RATES | {"preset": preset, "objective.name": "mart", "model.mean": 0.5}
    sweep(values, only=["lr=0.01"])
    before, (first,) = read_histories(), read_runs()
    assert not plan(values).outdated
    new_release()
    assert plan(values).outdated == [preset]
    assert not sweep(values).failed
    assert before.items() < read_histories().items()
    assert read_runs()[0] == first
    changed = ("data.share", "server.momentum", "objective.mart_weight", "evaluation.queries")
    assert [[each[key] for key in changed] for each in stored_settings()] == [
        [0.1, 0, 6, "auto"]
    ] * 2

    shutil.rmtree(OUT)
    sweep(values, only=["lr=0.01"])
    assert [[each[key] for key in changed] for each in stored_settings()] == [[0.5, 0.5, 2, 7]]


def test_a_preset_or_setting_that_came_later_is_stored_when_first_seen():
    today = snapshot.current()
    defaults = {k: v for k, v in today.defaults.items() if not k.startswith("server.")}
    snapshot.Snapshot(defaults=defaults, presets={"flats": {"rounds": 1}}).write(OUT / "sweep.json")
    SweepFolder(OUT).create()
    stored = snapshot.Snapshot.read(OUT / "sweep.json")
    assert stored.defaults == today.defaults
    assert stored.presets == today.presets | {"flats": {"rounds": 1}}


@pytest.mark.parametrize(("mark", "steps"), [({}, 40), ({"edition": 1}, 40), ({"edition": 2}, 15)])
def test_a_folder_of_format_1_has_the_presets_of_its_release(mark, steps):
    OUT.mkdir()
    (OUT / "sweep.json").write_text(json.dumps({"format": 1} | mark))
    study = replace(study_file.load("fatcc-table2"), others=())
    for _ in range(2):
        planned = plans.plan(study, plans.SweepRequest(seeds="1"), OUT)
        specs = {row.labels: spec for _, row, spec in planned.wanted()}
        assert specs["MNIST", "FedPGD"].settings.attack.steps == steps
        SweepFolder(OUT).create()
    assert json.loads((OUT / "sweep.json").read_text())["format"] == 2


@pytest.mark.parametrize("release", [0, 1, 2])
def test_a_surrogate_is_found_under_the_name_that_format_1_gave_it(sweep, release):
    values = TWO_RATES | ATTACKED | {"evaluation.surrogate": "cnn"}
    sweep(values, only=["lr=0.01"])
    (folder,) = OUT.glob("surrogates/cnn-*")
    recipe = {"rounds": 10, "clients": 1, "seed": 0, "image_size": "auto", "device": None}
    recipe |= {"data.source": str(Path("blobs.npz").resolve()), "data.split": "iid"}
    recipe |= {"model.name": "cnn", "objective.name": "fst", "evaluation.suite": "none"}
    recipe |= keys.flatten({"training": {"optimizer": "adamw", "lr": 3e-4, "batch_size": 64}})
    key = migrations.surrogate_keys(recipe | {"evaluation.every": 0})[release]
    older = folder.rename(folder.with_name(f"cnn-{digest(key)[:10]}"))
    before = read_histories()
    assert not sweep(values).failed
    assert [*OUT.glob("surrogates/cnn-*")] == [older]
    assert before.items() < read_histories().items()


def test_an_option_at_its_default_is_the_same_run_as_none(sweep):
    sweep({"objective.name": "fatcc"})
    before = read_histories()
    listed = plan({"objective.name": "fatcc", "grid": {"objective.alpha": ["10", 5]}})
    assert [line.split()[0] for line in runner.list_runs(listed, OUT)] == ["done", "not", "2"]
    assert read_histories() == before


def test_a_newer_format_is_refused():
    OUT.mkdir()
    (OUT / "sweep.json").write_text('{"format": 3}')
    with pytest.raises(MuskoxError, match="Upgrade muskox"):
        SweepFolder(OUT)


@pytest.mark.parametrize("kind", ["for_photos", "for_colour"])
def test_colour_images_get_the_preset_that_the_folder_began_with(sweep, kind):
    photos = {"data.source": "none", "model.name": "cnn", "model.pretrained": False}
    presets = {"for_photos": {}, kind: photos | {"training.lr": 0.123}}
    snapshot.current().changed(**presets).write(OUT / "sweep.json")
    x, y = blobs(channels=3)
    np.savez("blobs.npz", x_train=x, y_train=y)
    assert not sweep({"model.widths": "auto", "rounds": 1}).failed
    assert [each["training.lr"] for each in stored_settings()] == [0.123]
