"""The recipe that photos and scans get unasked: who gets it, and what it promises."""

import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tomli_w
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import muskox
from muskox import MuskoxError, MuskoxWarning, rng
from muskox.config import keys, recipes
from muskox.data.pool import Survey
from muskox.data.request import Request
from muskox.data.sources import open_source
from muskox.evaluation.metrics import Predictions
from muskox.federation.protocol import messages, run_config
from muskox.federation.site import dry_run
from muskox.methods import registry
from muskox.serving import predictions
from muskox.serving.predictor import open_model
from muskox.state import ADVISER_HEAD, ADVISER_SCORE, MAY_MIRROR, Task, add_prefix, strip_prefix
from muskox.store.evaluations import Evaluation
from muskox.store.run_folder import RunFolder
from muskox.training import muon, verdict
from muskox.training.client.batches import shuffled_batches
from muskox.training.measurements.eps_check import is_useless
from muskox.training.setup import auto, auto_data
from tests.support.common import blobs, make_job, resolved, same, weights, write_folder
from tests.support.federation_sites import simulated, write_sites
from tests.support.hub import ADVISER, BACKBONE
from tests.support.sweeps import run_in_process

pytestmark = pytest.mark.usefixtures("photo_models")

QUICK = {"rounds": 2, "evaluation.suite": "none", "evaluation.every": 0, "precision": "float32"}
QUICK |= {"model.enlarge": 1, "device": "cpu"}
COLOUR, SCANS = Survey(3, (384, 512), False), Survey(1, (512, 512), False)


@pytest.fixture
def train(monkeypatch):
    monkeypatch.setattr("muskox.report.writer.write_report", lambda *_, **__: None)

    def run(changes=None, out="run", data=None, **arguments):
        data, arguments = data or blobs(90, channels=3), {"progress": False} | arguments
        return muskox.train(data=data, out=out, settings=QUICK | (changes or {}), **arguments)

    return run


def choose(typed, survey=COLOUR, preset=None, **machine):
    recipe = recipes.read(preset, typed | {"data.source": "none"})
    return auto.from_survey(
        recipe, registry.build_methods(recipe.settings), survey, None, **machine
    )


def pooled(run):
    return RunFolder(Path(run)).checkpoint().pooled


@pytest.mark.parametrize("survey", [COLOUR, SCANS, Survey(3, (32, 32), True)])
def test_colour_images_and_large_grey_ones_get_it(survey):
    found = choose({}, survey)
    assert (found.model.name, found.model.adviser, found.rounds) == (BACKBONE, ADVISER, 100)
    assert (found.training.optimizer, found.schedule.sampled) == ("muon", "all")
    assert (found.attack.ramp, found.attack.lower) == (15, True)
    assert keys.table(found) == keys.table(choose({}, survey, "photos"))


def test_small_grey_images_and_other_recipes_do_not():
    assert choose({}, Survey(1, (28, 28), True)).model.name == "cnn"
    for typed in ({"model.pretrained": False}, {"model.name": "resnet9"}):
        assert choose(typed).training.optimizer == "sgd"
    assert choose({"model.name": "resnet34", "training.optimizer": "adamw"}).rounds == 30
    assert choose({}, preset="flats").model.adviser == "none"


@pytest.mark.parametrize(
    "typed",
    [
        {"server.momentum": 0.5},
        {"server.aggregator": "median"},
        {"privacy.secure_aggregation": True},
        {"training.flip": False},
        {"objective.name": "fatcc"},
        {"model.adviser": "none"},
    ],
)
def test_a_typed_key_changes_that_key_alone(typed):
    usual, found = keys.table(choose({})), keys.table(choose(typed))
    assert {k: found[k] for k in usual.keys() & found if found[k] != usual[k]} == typed


def test_another_pretrained_model_gets_all_but_the_network():
    found = choose({"model.name": "resnet50.a1_in1k"})
    assert (found.model.stages, found.model.adviser) == (4, ADVISER)
    assert (found.training.optimizer, found.training.batch_norm) == ("muon", "fixed")


@pytest.mark.parametrize(
    ("typed", "optimizer"),
    [
        ({"objective.name": "scaffold"}, "sgd"),
        ({"objective.proximal": 0.1}, "adamw"),
        ({"server.aggregator": "fednova"}, "adamw"),
    ],
)
def test_a_method_of_local_steps_gets_them_or_is_refused(typed, optimizer):
    assert choose(typed).training.optimizer == optimizer
    with pytest.raises(MuskoxError, match=r"training\.optimizer"):
        choose(typed | {"training.optimizer": "muon"})


@given(st.integers(49, 6000), st.integers(49, 6000))
def test_the_size_keeps_the_pictures_shape_and_never_enlarges_them(height, width):
    muon = keys.build({"training.optimizer": "muon", "model.name": "resnet18"})
    rows, columns = auto_data.choose_size(muon, Survey(3, (height, width), False))
    assert rows <= height
    assert columns <= width
    assert rows * columns < 1.2 * 128**2
    assert abs(rows * width - columns * height) <= (height + width) / 2


def test_a_gpu_sees_more_of_each_image():
    assert choose({}, has_gpu=True).model.enlarge > 1.5 * choose({}).model.enlarge


@pytest.mark.parametrize(
    ("name", "remedy"), [(BACKBONE, "model.pretrained=false"), (ADVISER, "model.adviser=none")]
)
def test_weights_that_cannot_be_downloaded_stop_the_run(train, hub, name, remedy):
    shutil.rmtree(hub / "timm" / name)
    with pytest.raises(MuskoxError, match=remedy):
        train()
    assert not Path("run").exists()


def test_it_says_what_it_picked_and_how_good_the_adviser_is(train, capsys):
    train({"rounds": 3}, progress=True)
    said = capsys.readouterr().err
    assert f"model {BACKBONE}, pretrained" in said
    assert "optimiser muon" in said
    assert "for a client in all" in said
    assert "It should take about" in said
    assert said.count("The adviser gets 100.0% of 7 validation images right") == 1


def test_only_small_photos_are_dimmed():
    found = [choose({}, survey).training.dim for survey in (Survey(3, (32, 32), True), COLOUR)]
    assert found == [0.3, 0]


def test_a_dimmed_image_is_attacked_within_as_much_less(train):
    seen = []

    def loss(model, x, y, perturb, context):
        attacked = perturb()
        seen.append(torch.stack([x.amax((1, 2, 3)), (attacked - x).abs().amax((1, 2, 3))], 1))
        return torch.nn.functional.cross_entropy(model(attacked), y), {}

    x, y = torch.full((90, 3, 16, 16), 0.5), torch.arange(90) % 2
    x[:, 0, 0, 0] = torch.arange(90) / 255  # or they would be copies
    plain = {"training.light": 0, "training.dim": 0.5, "model.adviser": "none", "attack.ramp": 0}
    train(plain | {"attack.name": "fgsm", "attack.eps": 0.1}, data=(x, y), objective=loss)
    light, reach = (torch.cat(seen) / torch.tensor([0.5, 0.1])).T
    is_dimmed = light < 1 - 1e-5
    assert 0.3 < is_dimmed.float().mean() < 0.7
    assert light.min() > 0.54
    assert (reach <= light + 1e-3).all()
    assert reach[~is_dimmed].max() > 0.999
    assert (reach / light)[is_dimmed].median() > 0.65


def test_skew_changes_neither_the_model_nor_its_adviser(train):
    plain = {"objective.name": "fst", "training.shift": 0, "training.flip": False, "rounds": 4}
    plain |= {"training.light": 0, "training.dim": 0}
    alone = train(plain | {"clients": 1}, "alone")
    skewed = train(plain | {"clients": 3, "data.dirichlet": 0.05}, "skewed")
    torch.testing.assert_close(weights(skewed), weights(alone), atol=2e-3, rtol=0)
    start = train(plain | {"training.lr": 1e-30, "rounds": 1}, "start")
    name = "network.stages.2.blocks.0.mlp.fc1.weight"
    moved, apart = (weights(alone)[name] - weights(each)[name] for each in (start, skewed))
    assert apart.norm() < 0.02 * moved.norm()
    heads = (strip_prefix(ADVISER_HEAD, pooled(run)) for run in (alone, skewed))
    torch.testing.assert_close(*heads, atol=0.05, rtol=0.01)


def test_fixed_batch_norm_is_neither_changed_nor_sent():
    typed = {"model.head": "cosine", "training.batch_norm": "fixed"}
    job, state = make_job(typed)
    assert any(name.endswith("running_var") for name in job.frozen)
    assert not any("running" in name for name in state.weights)


def test_rounds_work_through_a_clients_images_before_any_comes_again():
    job, _ = make_job({"clients": 1, "training.fraction": 0.25, "training.shift": 0})
    rounds = [
        {
            x.numpy().tobytes()
            for batch in shuffled_batches(job, Task(n, 0, 0, 0.1, n))
            for x in batch.x
        }
        for n in range(1, 4)
    ]
    assert [len(each) for each in rounds] == [-(-len(job.shards[0]) // 4)] * 3
    assert len(set.union(*rounds)) == sum(map(len, rounds))


@given(st.integers(2, 12), st.integers(0, 30), st.integers(0, 99))
def test_muon_evens_out_a_matrix_as_pytorchs_does(rows, more, seed):
    gradient = torch.randn(rows, rows + more, generator=rng.generator(seed))
    (weight := torch.zeros_like(gradient, requires_grad=True)).grad = gradient
    torch.optim.Muon([weight], lr=1, weight_decay=0, momentum=0, nesterov=False).step()
    torch.testing.assert_close(muon.orthogonalise(gradient), -weight.detach(), atol=0.12, rtol=0)


@pytest.mark.parametrize("decay", [0, 2, 30])
def test_a_wide_gradient_of_low_rank_gets_the_steps_of_a_square_one(decay):
    sizes = torch.arange(1, 65.0).pow(-decay)[:, None]
    left, right = torch.randn(2, 64, 64, generator=rng.generator(decay))
    square = left @ (sizes * right)
    wide = muon.orthogonalise(torch.cat([square, square], 1))
    expected = muon.orthogonalise(square.double()).float() / 2**0.5
    assert (wide[:, :64] - expected).norm() < 5e-3 * expected.norm()


def test_a_resumed_run_needs_no_hub_and_ends_the_same(train, hub):
    def interrupt(line):
        raise KeyboardInterrupt

    whole = train({"rounds": 3}, "whole")
    with pytest.raises(KeyboardInterrupt):
        train({"rounds": 3}, on_round=interrupt)
    shutil.rmtree(hub)
    assert same(weights(train({"rounds": 3})), weights(whole))
    assert same(pooled("run"), pooled("whole"))


def test_fine_tuning_keeps_the_recipe_and_needs_no_hub(train, hub):
    first = RunFolder(train().path).record().settings
    shutil.rmtree(hub)
    second = RunFolder(train({"model.start": "run"}, "next").path).record().settings
    assert (second.training, second.attack) == (first.training, first.attack)
    assert second.model.adviser == ADVISER


def test_a_sweep_trains_what_a_run_does(train, monkeypatch):
    run_in_process(monkeypatch)
    data = str(write_folder("photos", each=20, channels=3))
    values = QUICK | {"data.source": data, "grid": {"training.flip": [False]}}
    Path("grid.toml").write_text(tomli_w.dumps(values))
    muskox.run_sweep("grid.toml", out="out", progress=False)
    (row,) = Path("out/runs").glob("[!.]*")
    assert same(weights(row), weights(train({"training.flip": False}, data=data)))
    assert RunFolder(row).record().settings.model.adviser == ADVISER


@pytest.mark.parametrize("masked", [False, True])
def test_real_sites_train_what_their_simulation_does(network, masked):
    shutil.rmtree("sites")
    write_sites("sites", channels=3)
    settings = QUICK | {"rounds": 3, "threads": 1, "privacy.secure_aggregation": masked}
    settings |= {"data.classes": "ant,bee,cat,dog"}
    network.join("east", "north", "west")
    network.serve(settings | {"evaluation.suite": "quick", "evaluation.attacks": "fgsm"})
    simulation = simulated("sites", settings, "simulated")
    torch.testing.assert_close(weights("run"), weights(simulation), atol=2e-3 * masked, rtol=0)
    found, expected = pooled("run"), pooled(simulation)
    found = {k: v for k, v in found.items() if k not in {"bases", "blocks"}}  # of the compression
    # A simulation deals its validation images otherwise, so their sums round otherwise.
    thresholds = (each.pop("unknown/threshold") for each in (found, expected))
    torch.testing.assert_close(*thresholds, atol=0.05 if masked else 1e-3, rtol=0)
    torch.testing.assert_close(found, expected, atol=1e-2 * masked, rtol=0)
    curves = [RunFolder(Path(name)).trade() for name in ("at-east", "at-north", "at-west")]
    assert RunFolder(Path("run")).trade().test.images == sum(each.test.images for each in curves)
    assert same(*(RunFolder(Path(name)).adviser()[1] for name in ("run", "at-east")))
    assert RunFolder(Path("run")).model()[1].population is not None
    assert same(*(RunFolder(Path(name)).unknown()[0] for name in ("run", "at-east")))
    assert [row.images for row in RunFolder(Path("run")).unknown()[1].rates] == [96, 96]


@pytest.mark.parametrize("turned", [False, True])
def test_images_are_not_mirrored_where_left_and_right_are_the_classes(train, turned):
    x, y = blobs(200, classes=2, channels=3)
    run = train(data=(x.swapaxes(2, 3) if turned else x, y))
    assert bool(pooled(run)[MAY_MIRROR]) is not turned


def counts(right, robust=None, images=(20, 20, 20)):
    found = {"images": images, "right": right, "robust": robust or right}
    return {name: torch.tensor(values, dtype=torch.float64) for name, values in found.items()}


@pytest.mark.parametrize(
    ("model", "adviser", "expected"),
    [
        (counts((15, 12, 14), (9, 8, 9)), counts((19, 18, 19)), False),
        (counts((20, 0, 0)), counts((19, 18, 19)), True),
        (counts((19, 19, 0)), counts((19, 18, 19)), True),  # it has given up a class
        (counts((19, 19, 0)), counts((19, 18, 2)), False),  # which the adviser cannot find either
        (counts((18, 18, 18), (2, 3, 1)), counts((19, 18, 19)), True),
        (counts((20, 0, 0)), counts((7, 8, 6)), False),  # the labels are noise
        (counts((3, 0, 0), images=(3, 3, 3)), counts((3, 3, 3), images=(3, 3, 3)), False),
    ],
)
def test_a_model_is_judged_against_its_adviser(model, adviser, expected):
    assert is_useless(model, adviser) is expected


def faint(count=300):
    """The classes differ by 6 levels in 255, so an eps of 3 levels or more erases them."""
    y = np.arange(count) % 2
    x = np.random.default_rng(0).integers(124, 127, (count, 3, 16, 16))
    x[:, 0] += 6 * y[:, None, None] - 3
    return x.astype(np.uint8), y


FAINT = {"rounds": 40, "clients": 2, "training.fraction": 0.15, "data.validation": 0.2}
FAINT |= {"evaluation.suite": "quick", "evaluation.attacks": "bim", "model.mean": 0.49}
FAINT |= {"model.std": 0.02}  # or a random network would not see them


def test_an_eps_that_erases_the_classes_is_lowered_and_the_headline_says_so(train):
    with pytest.warns(muskox.MuskoxWarning, match=r"trained for eps [12]/255, .*the usual 8/255"):
        run = train(FAINT, data=faint())
    assert run.summary["evaluation"]["eps"] <= 2 / 255
    assert run.clean > 0.9
    with pytest.warns(muskox.MuskoxWarning):
        assert train(FAINT | {"evaluation.eps": "auto"}, data=faint()).summary == run.summary
    Path("run/checkpoint.safetensors").unlink()
    with pytest.warns(muskox.MuskoxWarning):
        assert train(FAINT, data=faint()).summary == run.summary
    assert RunFolder(run.path).record().settings.evaluation.eps == 8 / 255


def test_eps_is_not_lowered_for_a_model_that_has_no_defence():
    for typed in ({"objective.name": "fst"}, {"schedule.n_a": 0}, {"attack.eps": 0.01}):
        assert not choose(typed).attack.lower


def test_a_long_strip_is_still_as_wide_as_the_networks_stride():
    found = choose({}, Survey(3, (40, 1600), False))
    assert round(found.image_size[0] * found.model.enlarge) == 16


def test_the_dry_run_names_what_the_recipe_sends_before_the_run_is_settled(network):
    shutil.rmtree("sites")
    write_sites("sites", channels=3)
    network.join("east")
    given = recipes.load(None, {"data.source": "none"})
    offer = messages.Offer(config=run_config.share(given, given))
    text, _ = dry_run.describe(offer, network.online["east"])
    assert "In each of 100 rounds: the mean gradient" in text
    assert "number by class" in text


def test_a_site_alone_gets_as_many_images_a_round_as_the_federation(train):
    train({"evaluation.alone": True, "clients": 2, "training.fraction": 0.2, "rounds": 1})
    whole, own = (RunFolder(Path(name)).record() for name in ("run", "run/alone/0"))
    used = own.settings.training.fraction * own.data.train
    assert used == pytest.approx(min(own.data.train, 0.2 * whole.data.train))


def test_a_typed_eps_is_kept_and_a_collapse_is_a_failure(train):
    with pytest.raises(MuskoxError, match=r"collapsed.*8/255.*smaller attack\.eps"), pytest.warns():
        train(FAINT | {"attack.eps": "8/255", "rounds": 20}, data=faint())
    assert RunFolder(Path("run")).summary().evaluation.eps == 8 / 255


def test_pictures_of_other_shapes_keep_them_in_training_and_in_predict(train):
    """Stretched to one size, all of these would be the same picture."""
    generator = np.random.default_rng(0)
    for name, extent in (("tall", (12, 24)), ("wide", (24, 12)), ("square", (20, 20))):
        Path("photos", name).mkdir(parents=True)
        for number in range(15):
            pixels = generator.integers(150, 256, (*extent[::-1], 3), np.uint8)
            Image.fromarray(pixels).save(f"photos/{name}/{number}.png")
    run = train({"rounds": 8, "attack.eps": 0, "training.shift": 0}, data="photos")
    assert run.clean == 1
    paths = [Path("photos", name) for name in run.split()["test"]]
    found = predictions.predict(open_model(run.path), paths, predictions.Options())
    assert [each["class"] for each in found] == [path.parent.name for path in paths]


@pytest.mark.parametrize(("sideways", "pads"), [(0, False), (1, False), (4, True)])
def test_a_model_that_would_not_learn_black_bars_never_gets_them(sideways, pads):
    for number in range(20):
        Path("photos", name := "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        extent = (40, 30) if number < sideways else (30 + number % 2, 40)
        Image.new("RGB", extent, (200, 10 * number, 0)).save(f"photos/{name}/{number}.png")
    survey = open_source("photos", Request.from_settings(keys.build({}))).survey()
    assert choose({}, survey).data.pad is pads
    assert choose({"data.pad": not pads}, survey).data.pad is not pads


def test_a_model_does_not_hold_on_to_the_file_that_it_came_from():
    job, _ = make_job({"model.widths": "auto"}, data=blobs(channels=3))
    assert len(pickle.dumps(job.model.network.pretrained_cfg)) < 10_000


@pytest.mark.parametrize("found", [0, 9])
def test_a_class_that_is_given_up_does_not_pass_in_silence(found):
    labels = torch.arange(30) % 3
    figures = Predictions(labels, labels.clamp(max=1), None).figures("abc")
    summary = SimpleNamespace(evaluation=Evaluation(images=30, clean=2 / 3, clean_figures=figures))
    score = {"images": torch.full((3,), 10.0), "right": torch.tensor([10.0, 10, found])}
    settings, state = resolved({}), SimpleNamespace(pooled=add_prefix(ADVISER_SCORE, score))
    record = SimpleNamespace(classes=[*"abc"], scored_settings=settings)
    run = SimpleNamespace(settings=settings, state=state, record=record, folder=RunFolder(Path()))
    with (pytest.raises if found else pytest.warns)(
        (MuskoxWarning, MuskoxError)[found > 0], match="given up c"
    ):
        verdict.refuse_useless(run, summary)
