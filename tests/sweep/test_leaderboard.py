"""`muskox leaderboard`: the rows that ship, and a user's own beside them."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muskox.cli.leaderboard import leaderboard
from muskox.errors import MuskoxError, MuskoxWarning
from muskox.store.evaluations import ClassRow
from muskox.sweep.leaderboard import entries, measurement, ranking
from tests.support.sweeps import OUT, read_csv, read_histories, run_in_process, shrink_sample

ROOT = Path(__file__).parents[2]
METHOD = """
from torch.nn.functional import cross_entropy

def blend(model, x, y, perturb, context):
    return cross_entropy(model(x), y) + cross_entropy(model(perturb()), y), {}

def timid(model, x, y, perturb, context):
    return cross_entropy(model(x), y) * (float("nan") if context.lr > 0.05 else 1), {}

def broken(model, x, y, perturb, context):
    return cross_entropy(model(x), y) * float("nan"), {}
"""


def shipped():
    return entries.Entries.read(entries.SHIPPED).entries


def own():
    return entries.Entries.read(OUT / entries.FILE).entries


def raw(part):
    (path,) = OUT.glob(f"results/leaderboard-{part}-of-mine*/runs.csv")
    return read_csv(path)


def forget():
    measurement._study.cache_clear()
    measurement.hash_terms.cache_clear()


@pytest.fixture
def tiny(monkeypatch):
    """The real terms, for two rounds on the embedded sample."""
    text = measurement._TERMS.read_text()
    for old, new in {
        "rounds = 40": "rounds = 2",
        "data = { share": 'data = { source = "sample", share',
        "samples = 200": 'samples = 20, attacks = ["fgsm"]',
    }.items():
        assert old in text
        text = text.replace(old, new)
    Path("terms.toml").write_text(text)
    Path("board_methods.py").write_text(METHOD)
    monkeypatch.setattr(measurement, "_TERMS", Path("terms.toml").absolute())
    run_in_process(monkeypatch)
    shrink_sample(monkeypatch, train=2400, test=100)
    forget()
    yield
    forget()


def test_every_built_in_method_has_a_row_on_todays_terms():
    methods = {method.labels[0]: method.settings for method in measurement.built_in_methods()}
    assert {each.name: each.settings for each in shipped()} == methods
    assert {each.terms for each in shipped()} == {measurement.hash_terms()}
    tasks = [f"{data}, Dirichlet {n}" for data in ("Fashion-MNIST", "MNIST") for n in (0.1, 0.5)]
    assert all([trial.task for trial in each.trials] == tasks for each in shipped())


def test_the_docs_show_the_rows_that_ship():
    page = (ROOT / "docs/results.md").read_text("utf-8")
    picture = (ROOT / "docs/leaderboard.svg").read_text("utf-8")
    means = ranking.to_markdown(ranking.rank(shipped())).split("\n\n")[1]
    assert re.sub("[ :-]", "", means) in re.sub("[ :-]", "", page)
    assert all(f">{100 * each.mean('robust'):.1f}<" in picture for each in shipped())


def test_showing_it_trains_and_writes_nothing(capsys):
    leaderboard()
    shown = capsys.readouterr().out
    best = max(shipped(), key=lambda each: each.mean("robust"))
    assert shown.splitlines()[4].startswith(f"| {best.name} ")
    assert not list(Path().iterdir())


def test_a_row_of_ones_own_trains_alone_and_stays(tiny, capsys):
    name = "Mine | <b>&$x_1"
    leaderboard(OUT, name, ["objective.name=board_methods:blend"])
    assert len(before := read_histories()) == 6  # the tries are reused at Dirichlet 0.1
    assert {row["on"] for row in raw("tuning")} == {"validation"}
    assert {row["on"] for row in raw("test")} == {"test"}
    (entry,) = own()
    for trial, row in zip(entry.trials, raw("test"), strict=True):
        tries = [each for each in raw("tuning") if each["axis: Data"] == trial.data]
        best = max(tries, key=lambda each: float(each["Clean"]) + float(each["Robust"]))
        assert trial.lr == float(best["axis: training.lr"])
        assert 100 * trial.clean == pytest.approx(float(row["Clean"]))
        assert trial.megabytes == pytest.approx(2 * 5 * 2 * 54_290 * 4 / 1e6, rel=0.01)
    capsys.readouterr()

    leaderboard(OUT)
    shown = capsys.readouterr().out
    assert r"| Mine \| \<b\>\&\$x_1" in shown
    assert all(f"| {each.name} " in shown for each in shipped())
    assert read_histories() == before
    results = OUT / "results/leaderboard"
    assert name in "".join(ElementTree.parse(results / "leaderboard.svg").getroot().itertext())
    assert r"\&\$x\_1" in (results / "leaderboard.tex").read_text("utf-8")
    assert (results / "leaderboard.pdf").read_bytes().startswith(b"%PDF")


def test_a_rate_that_diverges_merely_loses(tiny):
    leaderboard(OUT, "Timid", ["objective.name=board_methods:timid"])
    assert {trial.lr for trial in own()[0].trials} == {0.03}
    with pytest.raises(MuskoxError, match=r"Broken failed on MNIST. Training diverged"):
        leaderboard(OUT, "Broken", ["objective.name=board_methods:broken"])
    assert [each.name for each in own()] == ["Timid"]


def test_a_row_on_other_terms_is_kept_but_not_ranked(capsys):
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
    for method in measurement.built_in_methods():
        changes = method.settings or {"objective.name": "fedpgd"}
        assert measurement.define_method("Mine", changes).settings == changes


def test_a_warning_names_its_rows():
    first, second, *_ = shipped()
    trials = [trial.changed(warnings=["zero-gradients"]) for trial in first.trials]
    shown = ranking.to_markdown([first.changed(trials=trials), second])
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


def test_a_collapsed_model_is_ranked_last_and_never_bold():
    first, *rest = ranking.rank(shipped())
    trials = [trial.changed(warnings=["collapsed"]) for trial in first.trials]
    ranked = ranking.rank([first.changed(trials=trials), rest[0]])
    assert [each.name for each in ranked] == [rest[0].name, first.name]
    row = ranking.to_markdown(ranked).splitlines()[5]
    assert "†" in row
    assert "**" not in row
