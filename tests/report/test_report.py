import base64
import html
import io
import re

import numpy as np
import pytest
from PIL import Image

import muskox
from muskox.config.settings import replace
from muskox.errors import MuskoxError
from muskox.report.writer import MOST_RUNS, check_target, find_runs, write_report
from muskox.store.records import ScheduleChange
from tests.support.report_runs import (
    COLLAPSED,
    HOSTILE,
    evaluation,
    unmeasured,
    write_examples,
    write_run,
)


@pytest.fixture
def blank_charts(monkeypatch):
    """For tests of the text. Drawing takes most of a page's time."""
    monkeypatch.setattr("muskox.report.charts._draw", lambda *_: None)


def page_of(*folders, **options):
    out = folders[0].path / "page.html"
    write_report(folders, out, **options)
    return out.read_text(encoding="utf-8")


def text_of(page):
    body = re.sub(r"</?(b|bdi|code)\b[^>]*>", "", page.rpartition("</style>")[2])
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def verdict_of(page):
    return text_of(re.search(r'<section class="verdict.*?</section>', page, re.S)[0])


def pixels_of(page, alt):
    encoded = re.search(f'base64,([^"]*)" alt="{alt}', page)[1]
    return np.array(Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB"))


def test_training_ends_with_a_report_of_its_result(tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (80, 16, 16), dtype=np.uint8)
    settings = {
        "rounds": 2,
        "model.widths": [4, 4, 8, 8],
        "training.epochs": 1,
        "evaluation.attacks": ["fgsm"],
        "evaluation.samples": 8,
        "report.images": True,
    }
    with pytest.warns(UserWarning, match="too weak|collapsed"):
        run = muskox.train(data=(x, np.arange(80) % 2), out=tmp_path, settings=settings)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"{run.robust:.1%} of 8 " in verdict_of(page)
    assert "too weak to establish robustness" in verdict_of(page)
    assert pixels_of(page, "A clean image").shape == (16, 16, 3)
    assert "Other evaluations" not in page
    assert str(tmp_path) not in page


def test_the_verdict_and_its_breakdowns(tmp_path):
    page = page_of(write_run(tmp_path, skipped=["/private/a.jpg", "/private/b.jpg"]))
    verdict, text = verdict_of(page), text_of(page)
    assert verdict.startswith("The model gets 40.0% of 200 test images right under every attack")
    for fact in ("eps 8/255", "33.5% to 46.9%", "87.5%", "quick suite", "PGD-10 · APGD-T"):
        assert fact in verdict
    for fact in (
        "Accuracy on validation images",
        "PGD-10 45.0% + APGD-T 40.0%",
        "The worst class is cat: 0.0% robust",
        "Top covered: 54% of the rows 32.0%",
        "lighter attack, so they are upper bounds",
        "Skipped 2 unreadable pictures",
    ):
        assert fact in text
    assert "FatCC paper" not in text
    assert "/private" not in page


@pytest.mark.usefixtures("blank_charts")
def test_the_fatcc_mean_is_labelled_and_kept_out_of_the_verdict(tmp_path):
    own = evaluation(0.2, suite="fatcc", attacks={"FGSM": 0.7, "AutoAttack": 0.2})
    page = page_of(write_run(tmp_path, own))
    assert "45.0%. It is only for comparing with the FatCC paper" in text_of(page)
    assert "45.0%" not in verdict_of(page)


@pytest.mark.usefixtures("blank_charts")
def test_a_collapsed_model_is_flagged_and_ranked_last(tmp_path):
    collapsed = write_run(tmp_path / "one-class", evaluation(0.8, warnings=[COLLAPSED]))
    verdict = verdict_of(page_of(collapsed))
    assert verdict.startswith("This model has collapsed, and is not robust.")
    assert COLLAPSED["message"] in verdict
    table = verdict_of(page_of(collapsed, write_run(tmp_path / "sound")))
    assert table.index("sound") < table.index("one-class")
    assert "80.0%" not in table


@pytest.mark.usefixtures("blank_charts")
def test_a_run_without_attacks_is_not_measured_until_it_is_evaluated(tmp_path):
    folder = write_run(tmp_path, unmeasured())
    page = page_of(folder)
    assert "Robust accuracy not measured" in verdict_of(page)
    assert "By attack" not in page
    folder.save_evaluation("elsewhere", evaluation(0.1, eps=0.3, suite="standard"))
    folder.save_evaluation("planned", evaluation(0.25))
    assert "gets 25.0%" in verdict_of(page_of(folder))


@pytest.mark.parametrize("trained", [0, 1])
@pytest.mark.usefixtures("blank_charts")
def test_an_unfinished_run_says_so(tmp_path, trained):
    verdict = verdict_of(page_of(write_run(tmp_path, trained=trained)))
    assert f"unfinished. It has trained {trained} of 3 rounds. It has no score yet." in verdict


@pytest.mark.usefixtures("blank_charts")
def test_a_lengthened_run_dates_its_figures(tmp_path):
    folder = write_run(tmp_path)
    record = folder.record()
    record = record.changed(settings=replace(record.settings, rounds=9))
    change = ScheduleChange(after_round=3, before=3, to=9)
    folder.save_record(record.changed(schedule_changes=[change]))
    text = text_of(page_of(folder))
    assert "3 of 9 rounds. The figures are for the model after round 3." in text
    assert "rounds went from 3 to 9" in text


@pytest.mark.parametrize(
    ("own", "later", "wins"),
    [
        ({}, {"suite": "standard", "samples": 100}, False),
        ({}, {"suite": "fatcc", "attacks": {"AutoAttack": 0.3}}, True),
        ({}, {"samples": 400}, True),
        ({}, {"samples": 100}, False),
        ({"suite": "standard"}, {"samples": 500}, True),
        ({}, {"suite": "flats", "samples": 500}, True),
        ({"suite": "flats"}, {"samples": 100}, False),
        ({"suite": "flats"}, {"suite": "custom", "attacks": {"FGSM": 0.3}, "samples": 500}, True),
        ({}, {"suite": "standard", "eps": 0.1}, False),
        ({}, {"suite": "standard", "norm": "l2"}, False),
        ({}, {"suite": "standard", "on": "validation"}, False),
        ({}, {"suite": "standard", "augment": ["dark"]}, False),
    ],
)
@pytest.mark.usefixtures("blank_charts")
def test_a_lower_figure_leads_only_where_it_measures_the_same_thing(tmp_path, own, later, wins):
    folder = write_run(tmp_path, evaluation(0.4, **own))
    folder.save_evaluation("later", evaluation(0.3, **later))
    page = page_of(folder)
    leading, listed = ("30.0%", "40.0%") if wins else ("40.0%", "30.0%")
    others = text_of(page.partition("Other evaluations")[2])
    assert f"gets {leading}" in verdict_of(page)
    assert listed in others
    assert leading not in others


@pytest.mark.usefixtures("blank_charts")
def test_results_of_an_earlier_model_are_left_out(tmp_path):
    folder = write_run(tmp_path)
    folder.save_evaluation("stale", evaluation(0.123, suite="standard", rounds=2))
    write_examples(folder, rounds=2)
    text = text_of(page_of(folder))
    assert "12.3%" not in text
    assert "holds no test images" in text


@pytest.mark.usefixtures("blank_charts")
def test_images_are_shown_and_can_be_left_out(tmp_path):
    folder = write_run(tmp_path)
    page = page_of(folder)
    for alt, level in (("A clean image", 51), ("Its perturbation", 255), ("The adversarial", 59)):
        assert (pixels_of(page, alt) == level).all()
    assert "True class: cat Clean ✓ cat" in text_of(page)
    assert "Adversarial ✗ dog" in text_of(page)
    assert "This page holds test images" in page
    switched_off = page_of(folder, images=False)
    folder.drop_examples()
    for without in (switched_off, page_of(folder)):
        assert without.count("image/png") == page.count("image/png") - 6
        assert "holds no test images" in without


@pytest.mark.usefixtures("blank_charts")
def test_the_schedule_shows_each_role(tmp_path):
    page = page_of(write_run(tmp_path))
    legend = {name: colour for colour, name in re.findall(r'#(\w+)"></i>([^<]+) \(\d', page)}
    first_round = [bytes(cell).hex() for cell in pixels_of(page, "How each client")[:3, 0]]
    assert first_round == [legend["Adversarial"], legend["Plain, corrupted"], legend["Sat out"]]


def test_names_stay_text(tmp_path):
    by_site = {"data.split": "folders"}
    sites = [*HOSTILE[:3], "bell\a"]
    page = page_of(write_run(tmp_path, classes=HOSTILE, settings=by_site, sites=sites))
    assert "<script" not in page
    assert "<img src=x" not in page
    for name in [*HOSTILE, r"bell\x07"]:
        assert name in text_of(page)


@pytest.mark.usefixtures("blank_charts")
def test_no_folder_of_the_machine_is_named(tmp_path):
    paths = {"data.source": "/home/ada/scans", "evaluation.surrogate": r"C:\Users\ada\other"}
    paths["model.start"] = "/home/ada/first"
    own = evaluation(surrogate="/home/ada/other")
    page = page_of(*(write_run(tmp_path / name, own, settings=paths) for name in "ab"))
    assert "data.source scans" in text_of(page)
    assert not re.search(r"[/\\]ada[/\\]", text_of(page))
    assert str(tmp_path) not in page


def test_a_huge_run_gives_a_small_page(tmp_path):
    classes = [f"class {index}" for index in range(1000)]
    page = page_of(write_run(tmp_path, classes=classes, clients=500, rounds=1000))
    assert len(page) < 600_000
    assert "The next 200 of 988 more classes" in page


def test_runs_measured_alike_are_ranked(tmp_path):
    runs = [write_run(tmp_path / f"run-{robust}", evaluation(robust)) for robust in (0.2, 0.6)]
    page = page_of(*runs, write_run(tmp_path / "stopped", trained=1))
    table = verdict_of(page)
    assert re.search(r"run-0\.6.*run-0\.2.*Not ranked stopped.*unfinished", table)
    assert "not all comparable" not in table
    assert "Accuracy against eps: run-0.2 from 87.5% to 6.7%; run-0.6 from 87.5% to 20.0%" in page


@pytest.mark.parametrize(
    ("changes", "data", "term"),
    [
        ({"eps": 0.01}, {}, "eps"),
        ({"norm": "l2"}, {}, "norm"),
        ({"suite": "flats"}, {}, "suite"),
        ({"on": "validation"}, {}, "data"),
        ({}, {"fingerprint": "other"}, "data"),
    ],
)
@pytest.mark.usefixtures("blank_charts")
def test_runs_measured_otherwise_are_not_ranked_together(tmp_path, changes, data, term):
    higher = write_run(tmp_path / "higher", evaluation(0.6, **changes), **data)
    table = verdict_of(page_of(write_run(tmp_path / "lower"), higher))
    assert f"not all comparable. They differ in {term}." in table
    assert table.index("lower") < table.index("higher")


@pytest.mark.usefixtures("blank_charts")
def test_runs_are_found_once_in_order_and_told_apart(tmp_path):
    for name in ("a/seed-10", "a/seed-2", "b/seed-2", "a/seed-2/surrogates/alexnet"):
        write_run(tmp_path / name, trained=0)
    found = find_runs([tmp_path, tmp_path / "b" / ".." / "a" / "seed-2"])
    assert [run.path for run in found] == [
        tmp_path / name for name in ("a/seed-2", "a/seed-10", "b/seed-2")
    ]
    assert re.findall("<summary><bdi>(.*?)<", page_of(*found)) == [
        "a/seed-2",
        "seed-10",
        "b/seed-2",
    ]


def test_paths_without_runs_or_with_too_many_are_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    for name, message in (
        ("gone", "does not exist"),
        ("notes.txt", "is a file"),
        ("", "holds none"),
    ):
        with pytest.raises(MuskoxError, match=message):
            find_runs([tmp_path / name])
    for index in range(MOST_RUNS + 1):
        (tmp_path / str(index)).mkdir()
        (tmp_path / str(index) / "run.json").touch()
    with pytest.raises(MuskoxError, match=f"{MOST_RUNS + 1} runs.*at most {MOST_RUNS}"):
        find_runs([tmp_path])


def test_only_a_page_is_overwritten(tmp_path):
    for name in ("old.html", "model.safetensors"):
        (tmp_path / name).touch()
    assert check_target(tmp_path) == tmp_path / "report.html"
    assert check_target(tmp_path / "old.html") == tmp_path / "old.html"
    with pytest.raises(MuskoxError, match="left alone"):
        check_target(tmp_path / "model.safetensors")


@pytest.mark.usefixtures("blank_charts")
def test_the_text_and_the_table_name_the_same_worst_class(tmp_path):
    rows = [
        {"name": name, "images": 9, "clean": clean, "samples": 4, "robust": 0}
        for name, clean in (("ant", 0.9), ("bee", 0.2), ("cat", 0.5))
    ]
    write_report([write_run(tmp_path, evaluation(by_class=rows))], tmp_path / "page.html")
    section = (tmp_path / "page.html").read_text().partition("<h2>By class")[2]
    assert re.findall("<bdi>(.*?)</bdi>", section)[:4] == ["bee", "bee", "cat", "ant"]


@pytest.mark.filterwarnings("ignore::muskox.MuskoxWarning")
@pytest.mark.usefixtures("blank_charts")
def test_a_comparison_groups_seeds_and_plots_what_a_method_logs(train):
    scored = {"evaluation.attacks": "fgsm", "objective.name": "fatcc"}
    runs = [train(scored | {"seed": seed}) for seed in (0, 1)]
    other = train(scored | {"training.lr": 0.001})
    page, (first, second) = (
        page_of(*find_runs([run.path for run in (*runs, other)])),
        (run.clean for run in runs),
    )
    assert page.count("</b>, 2 seeds") == 1
    assert f"{(first + second) / 2:.1%} ± {100 * abs(first - second) / 2**0.5:.1f}" in page
    assert "Logged: contrast" in page
