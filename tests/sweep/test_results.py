"""Tables, files and plots, from scores that the tests store themselves."""

import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

import muskox
from muskox.config import names
from muskox.errors import MuskoxError
from muskox.evaluation import suites
from muskox.store.evaluations import Evaluation
from muskox.sweep.folder import SweepFolder
from muskox.sweep.spec import measures, plans, study_file
from muskox.sweep.tables import layout, markup, plots, results, writer
from muskox.sweep.tables.markup import Cell, TextTable
from tests.support.sweeps import read_csv, run_in_process, skip_plots

TWO = """
seeds = 3
rounds = 4
grid.objective.name = ["fedpgd", "fatcc"]
gaps = [{ row = ["fatcc"], over = "fedpgd", Clean = 7 }]
published = { measures = ["Clean"], rows = [["fatcc", 96.74]] }
"""


class Stored:
    def __init__(self, text, **options):
        Path("mine.toml").write_text(text, "utf-8")
        self.plan = plans.plan(study_file.load("mine.toml"), plans.SweepRequest(**options))
        self.folder = SweepFolder(Path("out"))
        self.folder.create()
        self.rows = self.plan.tables[0][1]

    def put(self, row, seed, *by_round, warnings=(), lost=(), failure=None, **terms):
        spec = self.rows[row].specs[seed]
        usual = {"on": "test", "images": 1000, "samples": 200, "suite": "quick", "eps": 8 / 255}
        usual |= {
            "norm": "linf",
            "surrogate": None,
            "warnings": [{"code": c} for c in warnings],
        } | terms
        scored = [round_ for round_ in spec.rounds if round_ not in lost]
        rounds = {
            round_: Evaluation(**usual, clean=clean / 100, robust=clean / 200)
            for round_, clean in zip(scored, by_round, strict=False)
        }
        facts = {"trained_on": 6000, "fingerprint": "f" * 64, "seconds": 1.5, "failure": failure}
        self.folder.find_run(spec).update_scores(spec, **facts, rounds=rounds, lost=list(lost))

    @property
    def result(self):
        return results.gather(self.plan, self.folder)[0]

    def lay_out(self, position=0):
        return layout.lay_out(self.result, self.plan)[position]

    def texts(self, position=0):
        return [[str(cell) for cell in row] for row in self.lay_out(position).rows]

    def write(self):
        writer.write(self.plan, [self.result], Path("results"))
        return Path("results")


def test_mean_and_sample_deviation_stand_beside_the_published_figure(monkeypatch):
    skip_plots(monkeypatch)
    stored = Stored(TWO)
    for seed, clean in enumerate([90.0, 92.0, 97.0]):
        stored.put(1, seed, clean)
    assert stored.lay_out().heads == ["objective.name", "Clean", "Robust", "Seeds"]
    assert stored.texts() == [
        ["fedpgd", "not run", "not run", "0"],
        ["fatcc", "93.0 ± 3.6 (96.74)", "46.5 ± 1.8", "3"],
    ]
    absent, row = read_csv(stored.write() / "table.csv")
    assert (absent["status"], absent["Clean mean"]) == ("not run", "")
    assert float(row["Clean deviation"]) == pytest.approx(13**0.5, abs=1e-4)
    assert (row["Clean mean"], row["Clean published"], row["seeds"]) == ("93", "96.74", "3")


def test_one_seed_has_no_deviation_and_failures_are_counted(monkeypatch):
    skip_plots(monkeypatch)
    stored = Stored(TWO)
    stored.put(0, 0, failure="It diverged.")
    stored.put(1, 0, 80.0)
    stored.put(1, 2, failure="It diverged.")
    assert stored.texts() == [
        ["fedpgd", "failed", "failed", "0, 1 failed"],
        ["fatcc", "80.0 (96.74)", "40.0", "1, 1 failed"],
    ]
    raw = read_csv(stored.write() / "runs.csv")
    assert [(row["row"], row["seed"], row["status"], row["Clean"]) for row in raw] == [
        ("fedpgd", "0", "failed", ""),
        ("fatcc", "0", "done", "80"),
        ("fatcc", "2", "failed", ""),
    ]


def test_gaps_pair_the_seeds():
    stored = Stored(TWO)
    for seed, (base, ours) in enumerate([(10.0, 15.0), (50.0, 55.0)]):
        stored.put(0, seed, base)
        stored.put(1, seed, ours)
    stored.put(1, 2, 99.0)
    assert stored.texts(1) == [["fatcc", "fedpgd", "+5.0 ± 0.0 (+7)", "2"]]


def test_the_last_rounds_are_averaged_once_all_are_scored():
    stored = Stored(TWO, changes={"evaluation.last": 3})
    stored.put(0, 0, 10.0, 20.0, 60.0)
    stored.put(1, 0, 10.0, 20.0)
    assert [row[1] for row in stored.texts()] == ["30.0", "not run (96.74)"]
    notes = " ".join(stored.lay_out().notes)
    for fact in (
        "Trained on 6,000 images",
        "clean on 1,000 test images",
        "200 attacked at eps 8/255",
        "mean of the last 3 of 4 rounds",
        "seeds of 0, 1, 2",
        "--set evaluation.last=3",
    ):
        assert fact in notes


def test_rounds_without_weights_are_owned_up_to():
    stored = Stored(TWO, changes={"evaluation.last": 3})
    stored.put(0, 0, 60.0, lost=[2, 3])
    assert stored.texts()[0][1] == "60.0"
    assert "earlier rounds are left out" in stored.lay_out().notes[-1]


def test_rows_that_were_measured_differently_are_named():
    stored = Stored(TWO)
    stored.put(0, 0, 50.0, eps=0.3, warnings=["collapsed"])
    stored.put(1, 0, 50.0, warnings=["masked-gradients"])
    notes = stored.lay_out().notes
    assert any(note.startswith("objective.name fedpgd:") and "eps 0.3" in note for note in notes)
    assert "Warning, masked gradients: objective.name fatcc." in notes
    assert [row[2] for row in stored.texts()] == ["25.0†", "25.0"]


def test_a_curve_ends_in_the_table_and_is_not_averaged():
    stored = Stored("by_round = 2\n" + TWO)
    stored.put(1, 0, 10.0, 30.0)
    stored.put(1, 1, 20.0, 50.0)
    assert stored.texts()[1][1] == "40.0 ± 14.1 (96.74)"
    absent, series = plots.make_plots(stored.result)[0].series
    assert not absent.points
    assert [(x, figure.mean) for x, figure in series.points] == [(2, 15), (4, 40)]
    assert series.published == [(4, 96.74)]


def test_a_numeric_axis_goes_across_and_the_last_other_gives_the_lines():
    stored = Stored("""
        [grid]
        training.flip = [false, true]
        attack.eps = ["8/255", "2/255"]
        objective.name = ["fst", "fatcc"]
        """)
    for row in range(4):
        stored.put(row, 0, float(row))
    clean, robust = plots.make_plots(stored.result)
    assert (clean.title, robust.title) == (
        "Training flip false: Clean",
        "Training flip false: Robust",
    )
    points = {each.label: [(x, f.mean) for x, f in each.points] for each in clean.series}
    assert points == {"fst": [(2 / 255, 2), (8 / 255, 0)], "fatcc": [(2 / 255, 3), (8 / 255, 1)]}


def test_plots_of_an_earlier_command_do_not_stay(monkeypatch):
    skip_plots(monkeypatch)
    stored = Stored(TWO)
    stored.put(0, 0, 50.0)
    assert (stored.write() / "plots" / "table-1.svg").exists()
    assert not list((Stored(TWO, changes={"rounds": 5}).write() / "plots").iterdir())


def test_figures_of_an_evaluation():
    def row(name, accuracy, alone=True):
        return {"name": name, "kind": "", "accuracy": accuracy, "alone": alone}

    attacks = [row("FGSM", 0.5), row("AutoAttack", 0.25), row("FGSM, transfer", 0.75)]
    evaluation = {"clean": 1.0, "robust": 0.125, "attacks": [*attacks, row("Square", 0.1, False)]}
    assert measures.extract(Evaluation(**evaluation, images=8, samples=8)) == {
        "Clean": 100,
        "FGSM": 50,
        "AutoAttack": 25,
        "FGSM transfer": 75,
        "Mean": 37.5,
        "Robust": 12.5,
    }


def test_every_attack_has_a_column_and_transfer_stands_beside_white_box():
    usual = {"stride": 0.25, "queries": None, "transfer": True, "plugins": {}}
    every = [name for name in names.BUILT_IN[names.SCORING] if name != "one-pixel"]
    chains = suites.build_chains("quick", every, **usual)
    chains += suites.build_chains("quick", ["one-pixel"], norm="l0", **usual)
    assert {chain.label.replace(",", "") for chain in chains} <= set(measures.NAMES)
    assert measures.sort_names(["FFGSM transfer", "Clean"]) == ("Clean", "FFGSM", "FFGSM transfer")


HOSTILE = ["<script>alert(1)</script>", "=1+1", r"$\bad{$ 50% & #_^~", "_a|b", "[x](y) *z*", "人"]


def hostile(labels):
    grid = {"Method": {label: {"rounds": n + 1} for n, label in enumerate(labels)}}
    stored = Stored(tomli_w.dumps({"title": labels[0], "note": labels[0], "grid": grid}))
    for row in range(len(labels)):
        stored.put(row, 0, 50.0)
    return stored.write()


def test_labels_stay_text():
    folder, tags, texts = hostile(HOSTILE), set(), []

    class Page(HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.add(tag)

        def handle_data(self, data):
            texts.append(data)

    Page().feed((folder / "index.html").read_text("utf-8"))
    assert "script" not in tags
    assert set(HOSTILE) <= set(texts)
    assert [row["Method"] for row in read_csv(folder / "table.csv")][:2] == [HOSTILE[0], "'=1+1"]
    assert set(HOSTILE) <= set(
        ElementTree.parse(folder / "plots" / "table-1.svg").getroot().itertext()
    )
    assert r"\$\textbackslash{}bad\{\$ 50\% \& \#\_" in (folder / "table.tex").read_text("utf-8")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles():
    wider = shutil.copy(crossed().write() / "wide/table.tex", "wider.tex")
    folder = hostile([*HOSTILE[:-1], "*"])
    start = r"\documentclass{article}\usepackage{booktabs, adjustbox}\begin{document}"
    (folder / "paper.tex").write_text(
        start + r"\input{table}\input{wide/table}\input{wider}\end{document}"
    )
    shutil.copy(wider, folder / "wider.tex")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout


@given(st.text(st.sampled_from(list("ab_ |*`<>[]()\\&$~#!\n")), max_size=12))
def test_markdown_shows_any_label_as_it_is(label):
    from markdown_it import MarkdownIt

    text = markup.to_markdown(
        TextTable("Title", ["Name", "Clean"], 1, [[Cell(label), Cell("1")]], [])
    )
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    *_, name, figure = (token.children for token in tokens if token.type == "inline")
    assert {child.type for child in name} <= {"text"}
    assert "".join(child.content for child in name) == " ".join(label.split())
    assert figure[0].content == "1"


def test_a_label_that_looks_like_a_number_or_a_rule_stays_as_it_is():
    rows = [[Cell(label), Cell("1.50")] for label in ("1e3", "007", r"\hline", "[1]")]
    table = TextTable("Title", ["Name", "Clean"], 1, rows, [])
    markdown, latex = markup.to_markdown(table), markup.to_latex(table, "t")
    assert all(text in each for text in ("1e3", "007", "1.50") for each in (markdown, latex))
    assert all(text in latex for text in (r"\textbackslash{}hline", "{[}1]"))


def test_both_marks_are_superscripts_in_latex():
    table = TextTable("Title", ["Clean"], 0, [[Cell("1.0†")], [Cell("2.0‡")]], [])
    latex = markup.to_latex(table, "t")
    assert all(text in latex for text in (r"1.0$^\dagger$", r"2.0$^\ddagger$"))


def test_a_folder_of_other_files_is_left_alone():
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(MuskoxError, match=r"holds other files \(notes.txt\)"):
        SweepFolder(Path("out"))


CROSSED = """
seeds = 1
measures = ["Clean"]
grid.data.dirichlet = [0.1, 0.5, 5]
grid.objective.name = ["fedpgd", "fatcc"]
"""


def crossed():
    stored = Stored(CROSSED)
    for row, clean in enumerate([61.0, 70.0, 90.0, 80.0]):
        stored.put(row, 0, clean, warnings=["collapsed"] * (row == 1))
    return stored


def test_the_wide_form_sets_the_other_axes_side_by_side_with_the_best_in_bold(monkeypatch):
    skip_plots(monkeypatch)
    folder = crossed().write()
    head, _, *rows = (folder / "wide/table.md").read_text().splitlines()[2:6]
    assert [[cell.strip() for cell in row.split("|")[1:-1]] for row in (head, *rows)] == [
        ["Method", "Dirichlet concentration 0.1: Clean", "Dirichlet concentration 0.5: Clean"],
        ["fedpgd", "61.0", "**90.0**"],
        ["fatcc", "70.0", "80.0"],
    ]
    latex = " ".join((folder / "wide/table.tex").read_text().split())
    for part in (
        r"\label{tab:table:wide}",
        r"\cmidrule(lr){3-3}",
        r"& \textbf{90.0} \\",
        "{lrr} \\toprule",
    ):
        assert part in latex


def test_plots_are_pdf_too_with_fitted_axes_and_the_raw_figures_have_each_axis():
    folder = crossed().write()
    pdf = (folder / "plots/table-1.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Type3" not in pdf
    texts = {each.text for each in ElementTree.parse(folder / "plots/table-1.svg").iter()}
    assert {"Dirichlet concentration", "60", "95"} <= texts
    assert not {"0", "100"} & texts
    last = read_csv(folder / "runs.csv")[-1]
    assert (last["axis: data.dirichlet"], last["axis: objective.name"]) == ("0.5", "fatcc")


def test_a_sweep_from_python_gives_its_rows(monkeypatch):
    run_in_process(monkeypatch)
    crossed()
    rows = muskox.run_sweep(Path("mine.toml"), out="out", jobs=0, only="dirichlet=0.5,5")
    assert [row["mean"].get("Clean") for row in rows] == [90, 80, None, None]
    assert rows[0]["axes"] == {"data.dirichlet": "0.5", "objective.name": "fedpgd"}
    (row,) = muskox.run_sweep(
        "mine.toml",
        out="real",
        small=True,
        settings={"training": {"lr": 0.01}},
        only=["dirichlet=0.1", "name=fatcc"],
        progress=False,
    )
    assert (row["seeds"], row["failed"], row["deviation"]["Clean"]) == (1, 0, None)
    (run,) = Path("real/runs").glob("[!.]*")
    assert row["mean"]["Clean"] == pytest.approx(100 * muskox.open_run(run).clean)
