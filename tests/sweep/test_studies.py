"""The built-in studies: what they ask for, their published figures, and their small forms."""

import csv
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from muskox.documents import digest
from muskox.sweep import runner
from muskox.sweep.execute import jobs
from muskox.sweep.folder import SweepFolder
from muskox.sweep.spec import plans, small_study, study_file
from tests.support.sweeps import run_in_process, shrink_sample

STUDIES = ["fatcc", "flats", "controls", "peers", "robust", "hostile"]


@cache
def plan(name):
    """Without the rest of its paper, which only adds rounds to keep."""
    return plans.plan(replace(study_file.load(name), others=()), plans.SweepRequest(seeds="1"))


@cache
def table(name):
    return study_file.load(name).tables[0]


def specs(name):
    return {row.labels: spec for _, row, spec in plan(name).wanted()}


def run_keys(name):
    return {spec.run_key for _, _, spec in plan(name).wanted()}


def test_every_table_and_plot_of_both_papers_is_a_study():
    fatcc = [f"table{n}" for n in range(2, 6)] + [f"figure{n}" for n in range(2, 7)]
    flats = [f"table{n}" for n in range(1, 8)]
    flats += [f"figure{n}" for n in ("2a", "2b", "2c", 6, 9, 10, 11, 12)]
    for paper, names in (("fatcc", fatcc), ("flats", flats)):
        assert [each.name for each in study_file.load(paper).tables] == names
        assert all(each.published or each.gaps for each in study_file.load(paper).tables)
    assert sorted(STUDIES) == [name for name in study_file.list_studies() if "-" not in name]


@pytest.mark.parametrize(
    ("typed", "name", "tables"),
    [
        ("FatCC Table IV", "fatcc-table4", 1),
        ("flats-fig.10", "flats-figure10", 1),
        ("flats-figure2", "flats-figure2", 3),
    ],
)
def test_names_as_the_papers_write_them(typed, name, tables):
    study = study_file.load(typed)
    assert (study.name, len(study.tables)) == (name, tables)


@pytest.mark.parametrize(
    ("study", "row", "figures"),
    [
        ("fatcc-table2", ("MNIST", "FedPGD"), [72.96, 4.44]),
        ("fatcc-table3", ("MNIST", "1", "5"), [96.98, 50.70]),
        ("fatcc-table3", ("CIFAR-10", "5", "1"), [18.94, 14.57]),
        ("fatcc-table4", ("MNIST", "Non-IID", "FatCC"), [96.74, 73.04, 80.46, 55.68, 25.06, 23.38]),
        ("fatcc-table4", ("CIFAR-10", "IID", "FedALP"), [27.38, 21.68, 21.03, 21.06, 17.70, 16.28]),
        ("fatcc-table5", ("CIFAR-10", "FatCC without calibration"), [33.70, 23.05]),
        ("flats-table1", ("10", "15", "12"), [73.2, 4.2]),
        ("flats-table1", ("7", "5", "5"), [81.9]),
        ("flats-table2", ("3", "25%"), [83.0, 64.9, 65.0, 68.45]),
        ("flats-table3", ("4", "25%"), [57.6, 61.7, 63.2, 62.4]),
        ("flats-table4", ("1", "50%"), [73.6, 39.3, 40.6, 47.3]),
        ("flats-table5", ("Bright", "4", "50%"), [10.4, 69.0, 69.5, 58.3]),
        ("flats-table6", ("2", "50%", "Bright + Clean"), [36.5, 71.7, 72.5, 63.8]),
        ("flats-table7", ("4", "50%", "Dark + Clean"), [36.1, 70.2, 70.5, 61.8]),
    ],
)
def test_published_figures(study, row, figures):
    assert list(table(study).published[row].values()) == figures


def test_every_row_of_a_papers_table_has_its_figures():
    for paper in ("fatcc", "flats"):
        for each, rows in plan(paper).tables:
            assert each.name.startswith("figure") or len(each.published) == len(rows)


def test_a_run_has_the_same_published_figures_in_every_table():
    """The papers repeat their figures, and FatCC's RA is the mean of Table IV's five."""
    seen, repeats = {}, 0
    for name in ("fatcc", "flats", "controls"):
        for each, row, spec in plan(name).wanted():
            figures = dict(each.published.get(row.labels, {}))
            if "BIM" in figures:
                figures["Mean"] = sum(list(figures.values())[1:]) / 5
            for measure, figure in figures.items():
                key = (spec.run_key, *spec.scoring["evaluation.augment"], measure)
                repeats += key in seen
                assert seen.setdefault(key, figure) == pytest.approx(figure, abs=0.011)
    assert repeats > 100


def test_the_gaps_of_the_controls_are_those_of_table_iv():
    gain = table("controls-gain")
    gaps = [gap for gap in gain.gaps if gap.published]
    assert len(gaps) == 3
    for gap in gaps:
        upper, lower = gain.published[gap.row], gain.published[gap.over]
        assert gap.published == pytest.approx({name: upper[name] - lower[name] for name in upper})


@pytest.mark.parametrize(
    ("study", "other", "shared"),
    [
        ("fatcc-table2", "fatcc-table4", 3),
        ("fatcc-table3", "fatcc-table4", 3),
        ("fatcc-table5", "fatcc-table4", 4),
        ("fatcc-figure2", "fatcc-table4", 4),
        ("fatcc-figure3", "fatcc-table4", 12),
        ("controls", "fatcc-table4", 6),
        ("peers", "controls", 3),
        ("flats-table6", "flats-table5", 4),
        ("flats-table7", "flats-table5", 4),
        ("flats-figure2", "flats-table1", 11),
    ],
)
def test_tables_share_runs(study, other, shared):
    assert len(run_keys(study) & run_keys(other)) == shared


@pytest.mark.parametrize(
    ("study", "row", "settings"),
    [
        ("fatcc-table3", ("CIFAR-10", "2", "5"), {"objective.beta": 2, "objective.alpha": 5}),
        ("fatcc-table4", ("MNIST", "IID", "FST"), {"data.split": "iid", "objective.name": "fst"}),
        ("fatcc-figure4", ("MNIST", "30", "FedALP"), {"clients": 30, "data.share": 1}),
        ("fatcc-figure5", ("MNIST", "FatCC"), {"clients": 20, "data.dirichlet": 1}),
        ("flats-table1", ("10", "16", "8"), {"clients": 16, "schedule.sampled": 8}),
        ("flats-table5", ("Dark", "4", "25%"), {"corruption.kind": "dark", "schedule.abr": 0.25}),
        (
            "controls-gain",
            ("Fashion-MNIST", "Logits times 8.1"),
            {"objective.alpha": 8.1, "objective.beta": 0, "objective.contrast": False},
        ),
        ("robust-skew", ("MNIST", "Central"), {"clients": 1}),
        (
            "robust-central",
            ("Fashion-MNIST", "Central"),
            {"clients": 1, "training.batch_size": 160},
        ),
    ],
)
def test_rows_have_the_settings_of_their_labels(study, row, settings):
    assert settings.items() <= specs(study)[row].training.items()


def test_no_two_rows_of_a_table_are_the_same():
    for name in ("fatcc", "flats", "controls", "peers", "robust-skew"):
        for each, rows in plan(name).tables:
            distinct = {(row.specs[0].run_key, digest(row.specs[0].scoring)) for row in rows}
            assert len(distinct) == len(rows), each.name


def test_fatcc_scores_its_last_five_rounds_and_tuning_never_sees_the_test_set():
    assert {spec.rounds for spec in specs("fatcc-table4").values()} == {(96, 97, 98, 99, 100)}
    assert {n.scoring["evaluation.on"] for n in specs("controls-tuning").values()} == {"validation"}


def test_a_table_alone_keeps_the_rounds_for_the_papers_curves():
    planned = plans.plan(study_file.load("flats-table3"), plans.SweepRequest(seeds="1"))
    assert {job.kept_rounds for job in jobs.make_jobs(planned, SweepFolder(None))} == {
        tuple(range(1, 11))
    }


@pytest.mark.parametrize("name", STUDIES)
def test_the_small_form_runs(name, monkeypatch):
    run_in_process(monkeypatch)
    shrink_sample(monkeypatch, train=2400, test=40)
    changes = {}
    if name in {"fatcc", "flats"}:  # they have many runs, and scoring each round takes longest
        monkeypatch.setitem(small_study._SETTINGS, "rounds", 2)
        changes = {"evaluation.last": 1}
    planned = plans.plan(study_file.load(name), plans.SweepRequest(small=True, changes=changes))
    result = runner.run(planned, Path("out"))
    assert [job.failure() for job in result.failed] == []
    assert "not run" not in result.tables
    assert result.tables.count("Scaled down") == len(planned.tables)
    for each, _ in planned.tables:
        assert (result.page.parent / "plots" / f"{each.name}-1.svg").exists()
        with (result.page.parent / f"{each.name}.csv").open(newline="") as file:
            for row in csv.DictReader(file):
                empty = {head for head, value in row.items() if head.endswith("mean") and not value}
                assert empty <= {"AutoAttack mean", "Backdoor mean"}
