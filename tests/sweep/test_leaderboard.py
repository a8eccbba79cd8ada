"""`muskox leaderboard`: the rows that ship, and a user's own beside them."""

import json
import re
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks import leaderboard as script
from muskox.cli.leaderboard import leaderboard
from muskox.data import sources, splits
from muskox.data.pool import View
from muskox.data.request import Request
from muskox.errors import MuskoxError, MuskoxWarning
from muskox.methods import registry
from muskox.store.evaluations import ClassRow
from muskox.store.run_folder import RunFolder
from muskox.sweep.leaderboard import boards, chart, entries, measurement, ranking, terms
from tests.support.sweeps import OUT, read_csv, read_histories, run_in_process, shrink_sample

ROOT = Path(__file__).parents[2]
DRAW = chart.draw
METHOD = """
from torch.nn.functional import cross_entropy

def blend(model, x, y, perturb, context):
    return cross_entropy(model(x), y) + cross_entropy(model(perturb()), y), {}

def timid(model, x, y, perturb, context):
    diverges = context.lr > 0.05 or context.settings["seed"]
    return cross_entropy(model(x), y) * (float("nan") if diverges else 1), {}

def broken(model, x, y, perturb, context):
    return cross_entropy(model(x), y) * float("nan"), {}
"""


def shipped():
    return entries.load(entries.SHIPPED)


def own():
    return entries.load(OUT / entries.FILE)


def raw(task, part):
    (path,) = OUT.glob(f"results/leaderboard-{task}-{part}-of-mine*/runs.csv")
    return read_csv(path)


def forget():
    terms._study.cache_clear()
    terms.hash_terms.cache_clear()


@pytest.fixture
def blank_chart(monkeypatch):
    """The shipped rows take seconds to draw."""
    monkeypatch.setattr(chart, "draw", lambda _: (b"", b""))


@pytest.fixture
def tiny(monkeypatch, blank_chart):
    """The real terms, for two rounds, rates and seeds, on the embedded sample."""
    text = terms._TERMS.read_text()
    for old, new in {
        "rounds = 40": "rounds = 2",
        "seeds = 3": "seeds = 2",
        ", 0.3]": "]",
        "data = { share": 'data = { source = "sample", share',
        "samples = 500": 'samples = 20, attacks = ["fgsm"]',
    }.items():
        assert old in text
        text = text.replace(old, new)
    Path("terms.toml").write_text(text)
    Path("board_methods.py").write_text(METHOD)
    monkeypatch.setattr(terms, "_TERMS", Path("terms.toml").absolute())
    monkeypatch.setitem(terms.TUNING, "evaluation.samples", 20)
    run_in_process(monkeypatch)
    shrink_sample(monkeypatch, train=2400, test=100)
    forget()
    yield
    forget()


def make_entry(name, terms="new", **tasks):
    """Each task has, for each seed, how many of 100 images withstood the attack."""
    first = shipped()[0].trials[0].changed(samples=100, warnings=[])
    trials = [
        first.changed(data=data, seed=seed, robust=n / 100, withstood=("1" * n).ljust(100, "0"))
        for data, counts in tasks.items()
        for seed, n in enumerate(counts)
    ]
    return entries.Entry(name=name, settings={}, terms=terms, trials=trials)


def show(*rows):
    return ranking.to_markdown(boards.select([*rows], [])[0])


def test_the_newest_rows_that_ship_are_the_built_in_methods_on_todays_terms():
    newest = [each for each in shipped() if each.terms == shipped()[-1].terms]
    assert newest == [measurement.begin(method, newest) for method in terms.built_in_methods()]
    for each in newest:
        assert [trial.seed for trial in each.trials] == [0, 1, 2] * (len(each.tries) // 3)
        assert all(len(trial.withstood) == trial.samples == 500 for trial in each.trials)


def test_the_docs_show_the_rows_that_ship():
    board = boards.select(shipped(), [])[0]
    page = (ROOT / "docs/results.md").read_text("utf-8")
    picture = (ROOT / "docs/leaderboard.svg").read_text("utf-8")
    assert ranking.to_markdown(board).partition("\n\n")[2] in page
    assert all(f">{100 * each.mean('robust'):.1f}<" in picture for each in board.entries)


def test_showing_it_trains_and_writes_nothing(capsys):
    leaderboard()
    best = max(boards.select(shipped(), [])[0].entries, key=lambda each: each.mean("robust"))
    assert capsys.readouterr().out.splitlines()[4].startswith(f"| {best.name} ")
    assert not list(Path().iterdir())


def test_a_row_of_ones_own_trains_alone_and_stays(tiny, capsys, monkeypatch):
    name, changes = "Mine | <b>&$x_1", ["objective.name=board_methods:blend"]
    leaderboard(OUT, name, changes)
    assert len(before := read_histories()) == 6  # the best try is the first seed
    (entry,) = own()
    for task, data in (("fashion-mnist", "Fashion-MNIST"), ("mnist", "MNIST")):
        assert {row["on"] for row in raw(task, "tuning")} == {"validation"}
        tries = [row for row in raw(task, "tuning") if "collapsed" not in row["warnings"]]
        best = max(
            tries or raw(task, "tuning"), key=lambda r: float(r["Clean"]) + float(r["Robust"])
        )
        trials = [trial for trial in entry.trials if trial.data == data]
        for trial, row in zip(trials, raw(task, "test"), strict=True):
            assert (row["on"], trial.seed) == ("test", int(row["seed"]))
            assert trial.lr == float(best["axis: training.lr"])
            assert 100 * trial.clean == pytest.approx(float(row["Clean"]))
            assert trial.withstood.count("1") / 20 == pytest.approx(trial.robust)
            assert trial.megabytes == pytest.approx(2 * 5 * 2 * 54_290 * 4 / 1e6, rel=0.01)
    assert "Unpack data/dataset-resized.zip" in capsys.readouterr().err

    monkeypatch.setattr(chart, "draw", DRAW)
    leaderboard(OUT)
    shown = capsys.readouterr().out
    assert r"| Mine \| \<b\>\&\$x_1" in shown
    assert "| FedPGD " in shown
    assert read_histories() == before
    results = OUT / "results/leaderboard"
    assert name in "".join(ElementTree.parse(results / "leaderboard.svg").getroot().itertext())
    assert r"\&\$x\_1" in (results / "leaderboard.tex").read_text("utf-8")
    assert (results / "leaderboard.pdf").read_bytes().startswith(b"%PDF")

    method = terms.define_method(name, {"objective.name": "board_methods:blend"})
    assert measurement.begin(method, own()) == entry
    edited = entry.changed(code=dict.fromkeys(entry.code, "other"))
    assert not measurement.begin(method, [edited]).trials


def test_a_rate_or_a_seed_that_diverges_merely_loses(tiny):
    leaderboard(OUT, "Timid", ["objective.name=board_methods:timid"])
    assert {trial.lr for trial in own()[0].trials} == {0.03}
    assert [(t.clean > 0) for t in own()[0].trials] == [True, False] * 2
    with pytest.raises(MuskoxError, match=r"Broken failed on Fashion-MNIST. Training diverged"):
        leaderboard(OUT, "Broken", ["objective.name=board_methods:broken"])
    assert [each.name for each in own()] == ["Timid"]


def test_the_shipped_board_is_filled_in_sittings_that_need_no_earlier_runs(tiny, monkeypatch):
    two = terms.built_in_methods()[::15]
    Path("results.md").write_text("<!-- leaderboard -->\n<!-- end of the leaderboard -->", "utf-8")
    earlier = [each.changed(terms="earlier") for each in boards.select(shipped(), [])[0].entries]
    entries.Entries(entries=earlier).write(Path("shipped.json"))
    monkeypatch.setattr(entries, "SHIPPED", Path("shipped.json"))
    monkeypatch.setattr(script, "DOCS", Path())
    monkeypatch.setattr(terms, "built_in_methods", lambda: two)
    monkeypatch.setattr(terms, "MINUTES", {"fashion-mnist": 1, "mnist": 1})
    script.fill(Path("none"), None, 0, None)
    before = Path("results.md").read_text("utf-8")

    for sitting in ("first", "second"):
        assert Path("results.md").read_text("utf-8") == before
        monkeypatch.setattr(script, "time", SimpleNamespace(monotonic=count(0, 60).__next__))
        assert not script.fill(Path(sitting), None, 2, None)
    assert {path.name[:10] for path in Path("second/runs").iterdir()} == {"sample-fst"}
    board = boards.select(shipped(), [])[0]
    assert (len(board.entries), board.tasks) == (2, ["Fashion-MNIST, Dirichlet 0.1"])
    assert ranking.to_markdown(board).partition("\n\n")[2] in Path("results.md").read_text("utf-8")


def test_photos_must_be_trashnets_and_give_each_row_ten_passes(monkeypatch):
    for name in ("glass", "metal"):
        Path("photos", name).mkdir(parents=True)
        Image.new("RGB", (64, 48)).save(f"photos/{name}/1.jpg")
    with pytest.raises(MuskoxError, match=r"does not hold TrashNet's 2,527 photos\. Unpack"):
        leaderboard(OUT, "Mine", ["server.momentum=0.5"], data=Path("photos"))
    assert not OUT.exists()
    monkeypatch.setattr(terms, "_TRASHNET", {"glass": 1, "metal": 1})
    task = terms.list_tasks(Path("photos"))[-1]
    for _, row, spec in terms.plan(task, [*terms.built_in_methods()]).wanted():
        settings, training = spec.settings, spec.settings.training
        epochs = registry.build_methods(settings).objective.local_epochs
        passes = settings.rounds * training.steps * training.batch_size * 5 / 1500 or sum(
            training.fraction * epochs(training.epochs, r + 1) for r in range(settings.rounds)
        )
        assert 9.8 <= passes <= 10, row.labels
        assert (settings.model.pretrained, training.optimizer) == (True, "sgd")


def test_every_seed_is_tested_on_the_same_photos_and_none_of_them_chose_the_rate(tiny, monkeypatch):
    pictures = np.random.default_rng(0).integers(0, 256, (2, 60, 36, 48, 3), np.uint8)
    for name, own_pictures in zip(("glass", "metal"), pictures, strict=True):
        Path("photos", name).mkdir(parents=True)
        for number, picture in enumerate(own_pictures):
            Image.fromarray(picture).save(f"photos/{name}/{number}.png")
    monkeypatch.setattr(terms, "_TRASHNET", {"glass": 60, "metal": 60})
    task = terms.list_tasks(Path("photos"))[-1]
    small = {k: v for k, v in task.settings.items() if not k.startswith("model.")}
    task = replace(task, settings=small | {"model.name": "cnn", "data.dirichlet": 100})
    begun = measurement.begin(terms.built_in_methods()[0], [])
    (entry,), _ = measurement.measure([begun], [task], OUT, None)
    assert [trial.seed for trial in entry.trials] == [0, 1]
    runs = [RunFolder(path).existing_record().settings for path in OUT.glob("runs/*")]
    assert {settings.seed for settings in runs} == {0, 1}
    assert len({read_held_out(settings) for settings in runs}) == 1


def read_held_out(settings):
    source = sources.open_source(settings.data.source, Request.from_settings(settings))
    parts = splits.hold_out(pool := source.load(View.from_settings(settings)), settings)
    return pool.pixels[parts.validation].tobytes(), pool.pixels[parts.test].tobytes()


def test_a_task_counts_once_every_row_has_it():
    old, a = make_entry("Old", "old", x=[5]), make_entry("A", x=[5, 6], y=[7, 8])

    def select(b, *mine):
        found = boards.select([old, a, make_entry("B", **b)], [*mine])
        return [("".join(sorted(e.name for e in each.entries)), len(each.tasks)) for each in found]

    assert select({}) == [("Old", 1)]
    assert select({}, make_entry("M", x=[1, 2])) == [("M", 1), ("Old", 1)]
    assert select({"y": [1, 2]}) == [("AB", 1)]
    whole = {"x": [1, 2], "y": [1, 2]}
    assert select(whole, make_entry("M", x=[1, 2])) == [("ABM", 1)]
    assert select(whole, make_entry("M", "old", x=[1])) == [("AB", 2), ("MOld", 1)]
    assert "not every row has it: x, Dirichlet" in show(a, make_entry("B", y=[1, 2]))


def test_ranks_overlap_where_a_difference_is_within_the_noise(blank_chart):
    counts = {"A": [62, 60, 58], "B": [57, 61, 59], "C": [20, 21, 22]}
    rows = [make_entry(name, x=each, y=each[::-1]) for name, each in counts.items()]
    lines = show(*rows).splitlines()[4:7]
    assert [line.split("|")[-2].strip() for line in lines] == ["1 to 2", "1 to 2", "3"]
    ranking.write(boards.select(rows, []), Path())
    assert re.search(r"1\. A +\| +\| +\+1\.0 \| \*\*\+39\.0", Path("leaderboard.md").read_text())
    assert "Rank" not in show(make_entry("A", x=[60]), make_entry("B", x=[20]))


def test_a_row_on_other_terms_is_kept_but_not_ranked(blank_chart, capsys):
    leaderboard(OUT)
    old = entries.Entries(entries=[shipped()[0].changed(name="Older", terms="other")])
    old.write(OUT / entries.FILE)
    with pytest.warns(MuskoxWarning, match="Left out 1 row measured on other terms"):
        leaderboard(OUT)
    assert "Older" not in capsys.readouterr().out
    assert json.loads((OUT / entries.FILE).read_text()) == old.versioned()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("Mine", ["attack.steps=10"], "attack.steps is the same for every row"),
        ("Mine", ["training.lr=0.5"], "training.lr is the same for every row"),
        ("Mine", ["evaluation.suite=quick"], "is the same for every row"),
        ("Mine", ["rounds=41"], "41 passes over the images, and a row may have 40"),
        ("Mine", ["training.epochs=2"], "80 passes"),
        ("Mine", ["training.epochs=auto"], "as a number"),
        ("Mine", ["rounds=400", "training.steps=2"], "42.67 passes"),
        ("Mine", ["objective.name=feddynat", "training.epochs=4"], "60 passes"),
        ("Mine", ["attack.name=pgd-l2"], "under a threat of its own"),
        ("Mine", ["attack.name=occlusion"], "under a threat of its own"),
        ("Mine", [], "Say what your method is"),
        (" ", ["server.momentum=0.5"], "needs a name"),
        ("fatcc", ["server.momentum=0.5"], "Give yours another name"),
        (None, ["server.momentum=0.5"], "Name it with --add"),
    ],
)
def test_unequal_terms_are_refused_before_anything_is_written(name, changes, message):
    with pytest.raises(MuskoxError, match=message):
        leaderboard(OUT, name, changes)
    assert not OUT.exists()


def test_a_user_may_set_all_that_a_built_in_row_sets():
    for method in terms.built_in_methods():
        changes = method.settings or {"objective.name": "fedpgd"}
        assert terms.define_method("Mine", changes).settings == changes


def test_a_warning_names_its_rows():
    first, second, *_ = shipped()
    trials = [trial.changed(warnings=["zero-gradients"]) for trial in first.trials]
    shown = show(first.changed(trials=trials), second)
    assert f"Warning, zero gradients: {first.name}." in shown


def classes(*shares):
    return [
        ClassRow(name=str(n), images=9, clean=1, samples=9, robust=share)
        for n, share in enumerate(shares)
    ]


def test_the_worst_client_is_weighed_by_its_own_classes():
    counts = [[30, 10, 0], [0, 5, 15], [0, 0, 0]]
    found = measurement.worst_client(["0", "1", "2"], counts, classes(0.2, 0.6, 1.0))
    assert found == pytest.approx(0.75 * 0.2 + 0.25 * 0.6)


@given(
    st.lists(st.lists(st.integers(1, 99), min_size=3, max_size=3), min_size=1, max_size=5),
    st.lists(st.floats(0, 1), min_size=3, max_size=3),
)
def test_the_worst_client_lies_between_the_worst_class_and_all_the_images(counts, shares):
    totals = [*map(sum, zip(*counts, strict=True))]
    pooled = sum(n * share for n, share in zip(totals, shares, strict=True)) / sum(totals)
    found = measurement.worst_client(["0", "1", "2"], counts, classes(*shares))
    assert min(shares) - 1e-9 <= found <= pooled + 1e-9


def test_a_collapsed_run_counts_as_not_robust_at_all():
    stuck = make_entry("Stuck", x=[10, 10])
    stuck = stuck.changed(trials=[stuck.trials[0], stuck.trials[1].changed(warnings=["collapsed"])])
    weak, last = show(stuck, make_entry("Weak", x=[6, 6])).splitlines()[4:6]
    assert weak.startswith("| Weak")
    assert " 5.0† " in last
