"""A practitioner's figures, by class and by site, and the probabilities of `predict`."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import muskox
from muskox import MuskoxWarning
from muskox.cli import terminal
from muskox.evaluation.metrics import Predictions, log_odds, sum_tallies
from muskox.federation.transport.interface import Packet
from muskox.report import phrases
from muskox.store.evaluations import Evaluation, SiteRow
from muskox.store.run_folder import RunFolder
from tests.support import clinics
from tests.support.common import TINY, blobs, flags, same, weights, write_folder
from tests.support.faces_support import command
from tests.support.federation_sites import SETTINGS, simulated

pytestmark = [
    pytest.mark.filterwarnings("ignore::muskox.MuskoxWarning"),
    pytest.mark.usefixtures("short_autoattack"),
]
LEARNS = {
    "rounds": 6,
    "training.epochs": 4,
    "model.widths": [8, 8, 32, 32],
    "training.optimizer": "adamw",
    "training.lr": 0.003,
}
QUICK = {"evaluation.suite": "quick", "evaluation.attacks": "fgsm"}


@pytest.fixture
def call(capsys):
    return partial(command, capsys)


def answers(seed, classes, count=300):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % (classes + 1) % classes
    logits = torch.randn(count, classes, generator=generator) + torch.eye(classes)[labels]
    return Predictions(labels, logits.argmax(1), log_odds(logits)), logits.double().softmax(
        1
    ).numpy()


@given(seed=st.integers(0, 99), classes=st.integers(2, 6))
def test_the_figures_are_scikit_learns(seed, classes):
    found, chances = answers(seed, classes)
    figures, pair = found.figures([*map(str, range(classes))]), (found.labels, found.classes)
    matrix = np.zeros((classes, classes), int)
    for cell in figures.confusion:
        matrix[int(cell.true), int(cell.given)] = cell.images
    assert np.array_equal(matrix, metrics.confusion_matrix(*pair))
    assert figures.balanced == pytest.approx(metrics.balanced_accuracy_score(*pair))
    scores = chances if classes > 2 else chances[:, 1]
    assert figures.auc == pytest.approx(metrics.roc_auc_score(pair[0], scores, multi_class="ovr"))
    for label, row in enumerate(figures.classes):
        one = [each == label for each in pair]
        assert row.sensitivity == pytest.approx(metrics.recall_score(*one))
        assert row.specificity == pytest.approx(metrics.recall_score(*one, pos_label=0))
        assert row.precision == pytest.approx(metrics.precision_score(*one))
        assert row.sensitivity_interval[0] < row.sensitivity < row.sensitivity_interval[1]


@given(seed=st.integers(0, 99), classes=st.integers(2, 6), cut=st.integers(1, 299))
def test_the_sites_counts_add_up_to_the_figures_of_all_their_images(seed, classes, cut):
    found, names = answers(seed, classes)[0], [*map(str, range(classes))]
    sites = [found.take(rows).tally() for rows in torch.arange(300).tensor_split([cut])]
    summed, whole = sum_tallies(sites, names), found.figures(names)
    assert (summed.confusion, summed.balanced) == (whole.confusion, whole.balanced)
    assert summed.auc == pytest.approx(whole.auc, abs=0.005)


def test_figures_under_attack_are_those_of_the_known_worst_case():
    """The model reads the mean pixel, so the worst attack moves that by eps."""
    generator = torch.Generator().manual_seed(0)
    y = torch.arange(200) % 4 == 0
    level = 0.42 + 0.16 * y + 0.07 * torch.randn(200, generator=generator)
    score = muskox.evaluate(
        lambda x: 40 * (x.mean((1, 2, 3)) - 0.5),
        level.view(-1, 1, 1, 1).expand(-1, 1, 4, 4),
        y,
        eps=0.03,
    )
    for figures, seen in (
        (score.clean_figures, level),
        (score.attacked_figures, level + 0.03 - 0.06 * y),
    ):
        assert figures["auc"] == pytest.approx(metrics.roc_auc_score(y, seen), abs=1e-3)
        assert [c["images"] for c in figures["confusion"]] == metrics.confusion_matrix(
            y, seen > 0.5
        ).ravel().tolist()
    assert score.attacked_figures["accuracy"] == score.robust


def test_the_closing_lines_say_when_accuracy_hides_a_missed_class():
    def closing(found):
        labels = torch.tensor([0] * 300 + [1] * 100)
        given = torch.tensor([0] * 287 + [1] * (13 + found) + [0] * (100 - found))
        figures = Predictions(labels, given, None).figures(["normal", "tumour"])
        evaluation = Evaluation(images=400, clean=figures.accuracy, clean_figures=figures)
        return terminal.format_evaluations(Path(), [evaluation])

    assert "finds only 12 of 100 tumour. The accuracy of 74.8% hides that" in closing(12)
    assert "sensitivity 12.0% (12 of 100), specificity 95.7%" in closing(12)
    assert "hides" not in closing(80)


def test_the_guides_three_clinics_get_their_report(call):
    rows = clinics.write("scans", "{site}/{patient}_{view}.png", bits=12)
    clinics.table("scans/labels.csv", rows, ("file", "label", "site", "patient"))
    settings = (
        TINY | LEARNS | {"clients": "auto", "evaluation.alone": True, "evaluation.suite": "quick"}
    )
    said = call("train", "--data", "scans", "--out", "run", *flags(settings)).out
    summary = muskox.open_run("run").summary
    assert summary["clean"] > 0.9
    assert sum(row["images"] for row in summary["by_site"]) == summary["evaluation"]["images"]
    for number, row in enumerate(summary["by_site"]):
        alone = muskox.open_run(f"run/alone/{number}").summary["evaluation"]
        assert (alone["images"], alone["samples"]) == (row["images"], row["samples"])
        assert (alone["clean"], alone["robust"]) == (row["alone"]["clean"], row["alone"]["robust"])
    assert all(word in said for word in ("Worst site", "; alone", "tumour: sensitivity"))
    page = Path("run/report.html").read_text()
    assert all(
        word in page for word in ("Was it worth joining?", "Specificity", "The worst site is")
    )


def test_a_site_alone_is_the_run_that_it_would_have_had_by_itself(train):
    for seed, site in enumerate(("east", "west")):
        write_folder(f"d/{site}", seed=seed, each=10)
    train(
        {"data.split": "folders", "clients": "auto", "evaluation.alone": True, "threads": 1},
        data="d",
        out="both",
    )
    by_itself = train({"clients": 1, "threads": 1}, data="d/west")
    assert same(weights("both/alone/1"), weights(by_itself))


def test_simulated_clients_are_compared_on_their_own_mix_with_their_own_first_weights(train):
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 3))
    run = train({"data.split": "shards", "data.shards": 1, "evaluation.alone": True}, model=module)
    assert sorted([each["name"] for each in row["classes"]] for row in run.summary["by_site"]) == [
        ["0"],
        ["1"],
        ["2"],
    ]
    first = [RunFolder(run.path / place).record().first_weights for place in (".", "alone/2")]
    assert first[0] == first[1] is not None


def write_clinics(root):
    for seed, (site, bits) in enumerate(zip(clinics.SITES, (12, 10, 12), strict=True)):
        place, views = "{patient}_{view}.png", 2 + bits // 12
        rows = clinics.write(f"{root}/{site}", place, {site: 15}, views, bits, seed)
        spelt = [
            row | {"label": row["label"].title() if site == "west" else row["label"]}
            for row in rows
        ]
        clinics.table(f"{root}/{site}/labels.csv", spelt, ("file", "label", "patient"))


def test_a_federation_agrees_on_classes_and_window_and_sums_the_figures(network):
    shutil.rmtree("sites")
    write_clinics("sites")
    network.join("east", "west")
    network.join("north", own={"evaluation.alone": True})
    window = {"data.window": "0,4095"}  # or the sites' depths, which differ, would stop it
    window["data.draw"] = "auto"
    summary = network.serve(SETTINGS | QUICK | window)
    run = simulated("sites", SETTINGS | window, "simulated")
    assert same(weights("run"), weights(run))
    summed, whole = (each["evaluation"]["clean_figures"] for each in (summary, run.summary))
    assert summed["confusion"] == whole["confusion"]
    assert summary["evaluation"]["attacked_figures"]["accuracy"] == pytest.approx(summary["robust"])
    assert [row["alone"] for row in summary["by_site"]] == [None] * 3
    assert muskox.open_run("at-north").summary["by_site"][0]["alone"]["robust"] is not None
    assert not any(b"E00" in reply.header for reply in network.replied if reply)


def test_a_site_may_keep_its_counts_and_a_coordinator_cannot_choose_its_columns(network):
    network.join("east", "west")
    network.join("north", own={"report.counts": False})
    summary = network.serve(SETTINGS | {"data.columns": "label=patient"})
    assert [bool(row["classes"]) for row in summary["by_site"]] == [True, False, True]
    assert summary["evaluation"]["clean_figures"]["images"] < summary["evaluation"]["images"]
    assert not any(b"patient" in order.header for order in network.sent)


def test_counts_that_do_not_fit_are_dropped(network):
    def meddle(site, order, reply):
        header = json.loads(reply.header)
        if site == "east" and header.get("score"):
            header["score"]["tallies"]["clean"]["answers"][0][1] = 99
            network.leave(site)
        return Packet(json.dumps(header).encode(), reply.tensors)

    network.join("east", "north", "west")
    network.meddle = meddle
    summary = network.serve(SETTINGS, deadline=0.5)
    assert [row["has_model"] for row in summary["by_site"]] == [False, True, True]


@pytest.fixture
def rare(train):
    """One image in ten is of the class 1, and they are hard to tell from the others."""
    generator = np.random.default_rng(0)
    y = (np.arange(1500) % 10 == 0).astype(int)
    level = 110 + 20 * y + generator.normal(0, 15, len(y))
    x = (
        (level[:, None, None] + generator.normal(0, 20, (len(y), 16, 16)))
        .clip(0, 255)
        .astype(np.uint8)
    )
    for number, image in enumerate(x[:300]):
        clinics.save(f"new/{number:03}.png", image)
    settings = {"rounds": 4, "attack.eps": 0, "data.validation": 0.3, "data.split": "iid"}
    return train(LEARNS | settings | {"training.epochs": 1}, data=(x[300:], y[300:])).path


def test_the_answer_is_the_likeliest_and_a_prevalence_moves_only_probabilities(call, rare):
    def predicted(*options):
        results = json.loads(
            call("predict", rare, "new", "--json", "--always-answer", *options).out
        )
        chances = [
            each["probability"] for r in results for each in r["top"] if each["class"] == "1"
        ]
        return [r["class"] for r in results], np.array(chances)

    given, chances = predicted()
    assert given.count("1") > 60  # the balanced answer flags far more than a tenth
    assert given == ["1" if chance > 0.5 else "0" for chance in chances]
    assert given[::10].count("1") > 18  # of the 30 that are of the rare class
    assert chances[::10].mean() + np.delete(chances, np.s_[::10]).mean() == pytest.approx(
        1, abs=0.1
    )
    usual = predicted("--prevalence", "training")[1]
    assert usual.mean() == pytest.approx(0.1, abs=0.03)
    again, rarer = predicted("--prevalence", "1=1%")
    assert again == given
    assert rarer / (1 - rarer) == pytest.approx(usual / (1 - usual) / 11, rel=0.05)
    cautious = predicted("--abstain", "80%")[0]
    sure = np.where(np.array(given) == "1", chances, 1 - chances) >= 0.8
    assert 0 < sure.sum() < 300
    assert cautious == [
        name if is_sure else None for name, is_sure in zip(given, sure, strict=True)
    ]
    for typed, message in (
        ("2=5%", "CLASS=SHARE"),
        ("0=90%,1=90%", "add up to 180%"),
        ("1=5", "5%"),
    ):
        assert message in call("predict", rare, "new", "--prevalence", typed, status=2).err


def test_predict_names_what_it_skips_and_what_is_unlike_the_training_images(call, rare):
    clinics.save("new/night.png", np.arange(256).reshape(16, 16) // 16)
    Path("new/notes.docx").touch()
    said = call("predict", rare, "new", "--json", "--always-answer")
    assert "notes.docx" in said.err
    assert "night.png (darker)" in said.err
    assert [Path(r["path"]).name for r in json.loads(said.out) if "unlike" in r] == ["night.png"]


def test_fine_tuning_keeps_the_classes_that_the_new_data_lacks(train, call):
    first = train(LEARNS | {"data.split": "iid"}, data=write_folder("first", each=20))
    write_folder("second", ["ant", "Bee", "dog"], 20, seed=1)
    for path in Path("second/dog").iterdir():
        clinics.save(path, np.random.default_rng(int(path.stem)).integers(0, 40, (16, 16)))
    settings = {"model.start": first.path, "model.widths": "auto", "training.lr": 0.003}
    for rounds in (1, 2):
        tuned = train(settings | {"rounds": rounds}, data="second", out="tuned")
    model = muskox.load_model(tuned)
    assert model.class_names == ["ant", "bee", "cat", "dog"]
    x, y = blobs(30, seed=5)
    assert (model(torch.from_numpy(x[y == 2]) / 255).argmax(1) == 2).all()
    scored = json.loads(call("evaluate", "tuned", "--json", *flags(QUICK)).out)
    assert (scored["on"], scored["clean"]) == ("test", tuned.clean)
    other = train(settings, data=write_folder("third", ["oak", "pine"]))
    assert other.summary["classes"] == ["oak", "pine"]


def test_a_class_that_validation_lacks_keeps_its_probability(train):
    x, y = blobs()
    run = train(
        data={
            "x_train": x,
            "y_train": y,
            "x_val": blobs(seed=1)[0][::3],
            "y_val": y[::3],
            "x_test": blobs(seed=2)[0],
            "y_test": y,
        }
    )
    assert RunFolder.existing(run).model()[1].population.shift == pytest.approx([np.log(1 / 3)] * 3)


def test_an_interval_counts_patients_and_so_covers_the_truth():
    generator, covered = np.random.default_rng(0), Counter()
    for _ in range(200):
        groups = torch.arange(30).repeat_interleave(torch.tensor(generator.integers(1, 20, 30)))
        is_right, labels = torch.tensor(generator.random(30) < 0.7)[groups], groups % 2
        found = Predictions(labels, labels.where(is_right, 1 - labels), None, groups)
        figures = found.figures("ab")
        halves = [found.take(half).tally() for half in (groups < 9, groups >= 9)]
        assert sum_tallies(halves, "ab") == figures
        row, plain = figures.classes[0], replace(found, groups=None).figures("ab").interval
        spans = figures.interval, row.sensitivity_interval, row.specificity_interval, plain
        covered.update(n for n, (low, high) in enumerate(spans) if low < 0.7 < high)
    assert min(covered[0], covered[1], covered[2]) > 180 > 120 > covered[3]


def test_figures_side_by_side_are_of_the_same_images_and_a_missing_class_is_named(train):
    (x, y), (x_test, y_test) = blobs(), blobs(90, seed=1)
    y_test = np.random.default_rng(0).integers(0, 2, 90)
    data = {"x_train": x, "y_train": y, "x_test": x_test, "y_test": y_test}
    data |= {"group_train": np.arange(120), "group_test": 200 + np.arange(90) // 30}
    scoring = {"evaluation.attacks": "fgsm", "evaluation.samples": 11, "evaluation.eps": 1e-6}
    with pytest.warns(MuskoxWarning):
        run = train(scoring | {"rounds": 4, "training.epochs": 4}, data=data)
    summary = RunFolder(run.path).summary()
    found, text = summary.evaluation, terminal.format_run(run.path, summary)
    assert found.robust == found.sample_clean != found.clean
    assert all(row.robust == row.sample_clean for row in found.by_class)
    assert found.interval[1] - found.interval[0] > 0.6  # of three patients
    assert f"Clean accuracy   {found.robust:.1%}  on 11 test images ({found.clean:.1%} on" in text
    assert "None of these images is of 2, so" in text
    assert "The model sees   16x16" in text
    assert not (run.path / "examples.safetensors").exists()


def test_the_worst_site_is_the_least_robust():
    rows = [SiteRow(site=str(r), has_model=True, clean=1, robust=r) for r in (1, 0.5)]
    assert phrases.describe_worst_site(rows) == "0.5, with 100.0% clean and 50.0% robust"
