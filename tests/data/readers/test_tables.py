"""Labels in a CSV, in the layouts and spellings that people have."""

import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import muskox
from muskox import MuskoxError, MuskoxWarning
from muskox.data.pool import Part
from muskox.data.readers.folder import file_tree, readings
from muskox.data.request import PLAIN
from muskox.evaluation.runs.stored_run import evaluate_run
from muskox.training.simulation import train_other
from tests.support import clinics
from tests.support.clinics import choices, labels, read, table
from tests.support.common import metrics, write_folder

FLAT = "{patient}v{view}.png"
FEW = {"east": 4, "north": 2, "west": 2}  # patients, where their number does not matter
pytestmark = pytest.mark.filterwarnings("error::muskox.MuskoxWarning")


def truth(rows):
    return {row["file"]: row["label"] for row in rows}


@pytest.fixture
def rows():
    return clinics.write("d", FLAT)


def test_flat_parts_take_their_labels_from_tables_and_are_never_classes():
    train = clinics.write("d", "train/" + FLAT, {"east": 6})
    test = clinics.write("d", "test/" + FLAT, {"east": 0, "west": 3}, views=1)
    for row in test:
        clinics.save(Path("d", row["file"]), np.full((16, 16), int(row["patient"][1:])))
    with pytest.raises(MuskoxError, match=r"test, train are parts, not classes.*CSV"):
        read("d")
    table("d/train.csv", [row | {"file": Path(row["file"]).stem} for row in train])
    table("d/sample_submission.csv", [row | {"label": "0"} for row in test])
    with pytest.warns(MuskoxWarning, match="3 test images without a label"):
        assert labels(read("d")) == truth(train)
    table("d/test.csv", [row | {"file": Path(row["file"]).name} for row in test])
    pool = read("d")
    assert labels(pool) == truth(train + test)
    assert np.bincount(pool.parts).tolist() == [18, 0, 3]


@pytest.mark.parametrize("columns", [("file", "patient", "label"), ("patient", "label")])
def test_files_of_one_name_are_told_apart_by_their_patient(columns):
    rows = clinics.write("d", "{patient}/{view}.png")
    table("d/labels.csv", [row | {"file": row["view"]} for row in rows], columns)
    pool = read("d")
    assert (labels(pool), pool.group_count) == (truth(rows), 30)


def test_a_name_that_could_be_several_files_is_refused_and_another_patients_is_not_taken():
    rows = clinics.write("d", "{patient}/scan{view}.png")
    table("d/labels.csv", [row | {"file": f"scan{row['view']}.png"} for row in rows])
    with pytest.raises(MuskoxError, match="could be several files"):
        read("d")
    clinics.save("d/E000/extra.png", np.zeros((16, 16)))
    table("d/labels.csv", [*rows, {"file": "E001/extra.png", "label": "normal"}])
    with pytest.warns(MuskoxWarning) as caught:
        assert labels(read("d")) == truth(rows)
    assert "1 row of labels.csv without a file: E001/extra.png" in str(caught[0].message)
    assert "1 picture without a label in labels.csv: E000/extra.png" in str(caught[1].message)


def test_a_table_without_a_header_and_numbers_that_a_spreadsheet_rewrote():
    for number in range(12):
        clinics.save(f"d/{number:05}.png", np.full((16, 16), number))
    wanted = {f"{number:05}.png": str(number % 2) for number in range(12)}
    Path("d/labels.csv").write_text("".join(f"{file},{n}\n" for file, n in wanted.items()))
    assert labels(read("d")) == wanted
    Path("d/labels.csv").write_text(
        ",age,id,label\n" + "".join(f"{11 - n},3,{n},{n % 2}.0\n" for n in range(12))
    )
    assert labels(read("d")) == wanted


def test_columns_give_the_site_the_part_and_the_group(rows, train):
    for row in rows:
        row["part"] = "Test" if row["patient"].endswith(("0", "1")) else "training"
    columns = ("file", "label", "site", "part", "patient")
    table("elsewhere.csv", rows, columns, ("Bild", "Befund", "Haus", "Teil", "Nummer"))
    with pytest.raises(MuskoxError, match="columns=label=Befund"):
        read("d", labels="elsewhere.csv")
    asked = {
        "labels": "elsewhere.csv",
        "columns": "label=Befund, site=haus, part=Teil",
        "group": "Nummer",
    }
    run = train({"data": asked, "clients": "auto"}, data="d")
    assert list(run.split()["clients"]) == ["east", "north", "west"]
    assert run.split()["test"] == sorted(row["file"] for row in rows if row["part"] == "Test")
    assert clinics.are_apart(clinics.sides(run, lambda file: file[:4]))
    with pytest.warns(MuskoxWarning, match="own sites are mixed"):
        assert read("d", split="iid", **asked).sites is None


def test_a_column_for_each_class_is_read_and_the_table_may_be_given_as_the_data(rows):
    marked = [
        row | {name: float(row["label"] == name) for name in ("normal", "tumour")} for row in rows
    ]
    table("d/truth.csv", marked, ("file", "normal", "tumour"))
    assert labels(read("d/truth.csv")) == truth(rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\nE000v0,a\nE000v0,b\n", "An image has one label here"),
        ("file,label\nE000v0,mass|effusion\n", "An image has one label here"),
        ("file,label\nE000v0,aa\nE000v1,bb\nE000v2,aa;bb\n", "An image has one label here"),
        ("file,mass,effusion\nE000v0,1,1\nE000v1,0,1\nE000v2,0,0\n", "label=effusion"),
        ("file,label\nE000v0,a\nE000v1,b\n", "88 pictures without a label"),
        ("file,label,split\nE000v0,a,train\nE000v1,b,spare\n", "train, val or test"),
        ("file,grade,size\nE000v0,a,3\n", "data.columns=label=NAME"),
        ('file,label\nE000v0,a\nE000v1,"b\nE000v2,a\n', "line 3 has a stray quote"),
        ('file,label,note\nE000v0,a,"\nE000v1,b,\nE000v2,a,"\n', "line 2 has a stray quote"),
        ("file,note,label\nE000v0,,a\nE000v1,left, upper,b\nE000v2,,a\n", "more cells than"),
        ("file,label\nother.png,a\n", "No column of .* names pictures"),
    ],
)
def test_a_table_that_cannot_be_used_says_why(rows, text, message):
    Path("d/labels.csv").write_text(text)
    with pytest.raises(MuskoxError, match=message):
        read("d")


def test_other_tables_leave_class_folders_as_they_were(train):
    before = read(write_folder("d")).fingerprint()
    Path("d/prices.csv").write_text("item,cost\nlens,3\n")
    Path("d/labels.csv").write_text("id,class\nant,Formica\nbee,Apis\ncat,Felis\n")
    assert read("d").fingerprint() == before
    Path("d/labels.csv").write_text(
        "file,label\n" + "".join(f"{n}.png,{n % 2}\n" for n in range(24))
    )
    assert read("d", group="none").classes == ["0", "1"]
    assert read("d", labels="none").fingerprint() == before


def test_a_run_of_the_first_release_passes_over_a_table_as_it_did(train):
    write_folder("d")
    first = train({"data.labels": "none"}, data="d")
    record = json.loads((first.path / "run.json").read_text())
    del record["settings"]["data.labels"]
    (first.path / "run.json").write_text(json.dumps(record | {"format": 1}))
    rows = [f"{path.relative_to('d')},{n % 2}" for n, path in enumerate(Path("d").rglob("*.png"))]
    Path("d/labels.csv").write_text("\n".join(["file,label", *rows]))
    assert train(data="d").summary["classes"] == ["0", "1"]
    assert train({"rounds": 3}, data="d", out=first.path).summary["classes"] == [
        "ant",
        "bee",
        "cat",
    ]


def test_a_run_whose_data_now_reads_otherwise_opens_and_scores_but_does_not_go_on(train):
    first = train({"data.classes": ["10", "2"]}, data=write_folder("d", ["2", "10"]))
    record = json.loads((first.path / "run.json").read_text())
    del record["settings"]["data.classes"]
    (first.path / "run.json").write_text(json.dumps(record | {"format": 1}))
    with pytest.raises(MuskoxError, match=r"cannot go on.*first release.*10 before 2"):
        train({"rounds": 3}, data="d", out=first.path)
    assert muskox.load_model(first).class_names == ["10", "2"]
    with pytest.warns(MuskoxWarning, match="which training used"):
        (score,) = evaluate_run(first, None, {"evaluation.attacks": "fgsm"}, train_other)
    assert score.clean == first.clean


def test_tiny_imagenet_is_read_as_it_unpacks():
    rows = clinics.write("d", "train/{label}/images/" + FLAT, {"east": 6})
    for number in range(4):
        clinics.save(f"d/val/images/val_{number}.png", np.full((16, 16), number))
        clinics.save(f"d/test/images/test_{number}.png", np.full((16, 16), 9 + number))
    held = {f"val_{n}.png": ("normal", "tumour")[n % 2] for n in range(4)}
    Path("d/val/val_annotations.txt").write_text(
        "".join(f"{k}\t{v}\t0\t1\t6\t7\n" for k, v in held.items())
    )
    with pytest.warns(MuskoxWarning, match="4 test images without a label"):
        pool = read("d")
    assert labels(pool) == truth(rows) | {f"val/images/{k}": v for k, v in held.items()}
    assert (pool.parts == Part.VALIDATION).sum() == 4


def peak_memory(count):
    """The memory that a manifest of so many rows takes. No picture is needed."""
    shutil.rmtree("d", ignore_errors=True)
    Path("d").mkdir()
    listing = file_tree.Listing(
        Path("d"), [f"P{n // 4:07}/{n % 4}.png" for n in range(count)], ["labels.csv"]
    )
    rows = (
        f"{n % 4}.png,P{n // 4:07},{n // 4 % 2},{'long notes ' * 100}{n}\n" for n in range(count)
    )
    Path("d/labels.csv").write_text("file,patient,label,notes\n" + "".join(rows))
    tracemalloc.start()
    assert len(readings.decide(listing, PLAIN).used) == count
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_a_manifest_costs_memory_for_its_index_alone(monkeypatch):
    monkeypatch.setattr("muskox.data.readers.tables.table._SAMPLED", 100)
    assert (peak_memory(3000) - peak_memory(500)) / 2500 < 400  # a row of the file has 1,100 bytes


@pytest.mark.parametrize("title", ["Name,Study 1\n", "Hospital:,St Mary\n", "Site,Class,Year\n"])
def test_a_title_with_a_known_word_is_no_header(rows, title):
    table("d/labels.csv", rows, ("file", "patient", "label"), before=title)
    pool = read("d")
    assert (labels(pool), pool.group_count, pool.sites) == (truth(rows), 30, None)


def test_a_column_of_row_numbers_or_of_places_is_not_the_file_or_the_label():
    rows = [
        {"id": n + 1, "image_id": 12 - n, "x": n, "y": n % 3, "label": str(n % 2)}
        for n in range(12)
    ]
    for row in rows:
        clinics.save(f"d/{row['image_id']}.png", np.full((16, 16), row["id"]))
    table("d/labels.csv", rows, ("id", "image_id", "label"))
    assert labels(read("d")) == {f"{row['image_id']}.png": row["label"] for row in rows}
    table("d/labels.csv", rows, ("image_id", "x", "y", "label"), ("image", "x", "y", "species"))
    with pytest.raises(MuskoxError, match="which column is the label"):
        read("d")


def test_another_column_of_a_test_table_never_passes_for_its_labels(rows):
    table("d/train.csv", rows[:60], ("file", "view", "label"))
    table("d/test.csv", rows[60:], ("file", "view"))
    with pytest.warns(MuskoxWarning, match="30 test images without a label"):
        assert labels(read("d")) == truth(rows[:60])


@pytest.mark.parametrize("columns", [("file",), ("file", "label")])
def test_lists_give_the_parts_and_no_later_table_undoes_them(rows, columns):
    table("d/train.csv", rows[:60], columns)
    table("d/test.csv", rows[60:], columns)
    table("d/labels.csv", rows, ("file", "patient", "label"))
    table("d/whole.csv", rows)
    pool = read("d")
    assert (np.bincount(pool.parts).tolist(), pool.group_count) == ([60, 0, 30], 30)


def test_a_test_part_in_class_folders_needs_no_table():
    rows = clinics.write("d", "train/{label}/" + FLAT)
    table("d/train.csv", rows)
    clinics.save("d/test/Tumour/a.png", np.zeros((16, 16)))
    assert labels(read("d"))["test/Tumour/a.png"] == "tumour"


@pytest.mark.parametrize("header", ["category", "Befund"])
def test_folders_are_not_the_classes_while_a_table_may_hold_them(header):
    rows = clinics.write("d", "{site}/" + FLAT)
    table("d/metadata.csv", rows, ("file", "patient", "label"), ("file", "patient", header))
    found = choices("d", "which column is the label")
    assert {flags: (pool.classes, pool.group_count) for flags, pool in found.items()} == {
        "data.columns=label=none": ([*clinics.SITES], 30),
        f"data.columns=label={header}": (["normal", "tumour"], 30),
    }


@pytest.mark.parametrize("name", ["export.json", "export.xml", "labels.mat", "a.xlsx"])
def test_a_file_that_may_hold_labels_and_cannot_be_read_stops_the_run(name):
    rows = clinics.write("d", "{site}/" + FLAT, FEW)
    Path("d", name).write_text(json.dumps({"images": rows}))
    with pytest.raises(MuskoxError, match=rf"(?s){name}.*data.labels=none"):
        read("d")
    assert read("d", labels="none").classes == [*clinics.SITES]


def test_rival_columns_are_asked_about_at_once_unless_they_agree(rows):
    rows = [r | {"ward": "ab"[r["view"] % 2], "code": int(r["label"] == "tumour")} for r in rows]
    headers = ("file", "Diagnosis", "Category", "Hospital", "Site")
    table("d/labels.csv", rows, ("file", "label", "view", "site", "ward"), headers)
    found = choices("d", "could each be the label")
    assert len({pool.fingerprint() for pool in found.values()}) == 4
    pool = found["data.columns=label=Diagnosis, site=Hospital"]
    assert (labels(pool), pool.site_names) == (truth(rows), [*clinics.SITES])
    table("d/labels.csv", rows, ("file", "label", "code", "site", "site"), headers)
    assert labels(read("d")) == truth(rows)


@pytest.mark.parametrize("header", ["corrected_label", "label_v2", "Final diagnosis"])
def test_a_second_opinion_is_a_rival_of_the_label(rows, header):
    first = [row | {"first": ("normal", "tumour")[n % 2]} for n, row in enumerate(rows)]
    table("d/labels.csv", first, ("file", "first", "label"), ("file", "label", header))
    found = choices("d", "could each be the label")
    assert labels(found[f"data.columns=label={header}"]) == truth(rows)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1250", "łagodny złośliwy"),
        ("cp1251", "норма опухоль"),
        ("cp1252", "gutartig bösartig"),
        ("cp1253", "καλοήθης όγκος"),
        ("cp1254", "sağl\u0131kl\u0131 tümör"),
        ("cp932", "正常 腫瘍"),
        ("cp949", "정상 종양"),
        ("gb18030", "正常 肿瘤"),
        ("mac-roman", "bénin sévère"),
    ],
)
def test_a_spreadsheet_s_own_encoding_is_read(encoding, names):
    rows = clinics.write("d", FLAT, FEW)
    rows = [row | {"label": names.split()[row["label"] == "tumour"]} for row in rows]
    lines = ["file;label", *(f"{row['file']};{row['label']}" for row in rows)]
    Path("d/labels.csv").write_text("\n".join(lines), encoding)
    assert labels(read("d")) == truth(rows)


def test_tables_or_folders_that_disagree_are_asked_about():
    rows = clinics.write("d", "{label}/" + FLAT)
    table("d/second.csv", changed := [rows[0] | {"label": "normal"}, *rows[1:]])
    found = {flags: labels(pool) for flags, pool in choices("d", "disagree").items()}
    assert found == {"data.labels=d/second.csv": truth(changed), "data.labels=none": truth(rows)}
    table("d/first.csv", rows)
    assert [*choices("d", "'tumour' and 'normal'")] == [
        "data.labels=d/first.csv",
        "data.labels=d/second.csv",
    ]


@pytest.mark.parametrize(
    ("image", "first", "cause"),
    [
        ("/data/upload/1/0a1b2c3d-{}.png", 1, None),
        ("/data/local-files/?d=scans%2F{}.png", 1, None),
        ("renamed{}.png", 1, "No column"),
        ("scan_{}", 1, "No column"),
        ("", 2, "only number the rows"),
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_a_row_s_number_is_never_taken_for_its_file_unasked(image, first, cause, step):
    rows = [{"id": first + n, "name": 20 - n, "choice": "ab"[n % 2]} for n in range(20)][::step]
    for row in rows:
        clinics.save(f"d/{row['name']}.png", np.full((4, 4), row["name"]))
        row["image"] = image.format(row["name"])
    table("d/project-1.csv", rows, ("choice", "id", *["image"] * bool(image)))
    if cause:
        assert [*choices("d", cause)] == ["data.columns=file=id"]
    else:
        assert labels(read("d")) == {f"{row['name']}.png": row["choice"] for row in rows}


@pytest.mark.parametrize("missing", ["", "N/A", "-", "?", "#VALUE!", "not recorded"])
def test_a_missing_value_is_no_label_patient_or_site(rows, missing):
    rows[0] |= {"label": missing}
    rows[3:9] = [
        row | {"patient": (missing, "Anonymous")[n % 2]} for n, row in enumerate(rows[3:9])
    ]
    rows[9] |= {"view": "long " * 40_000}
    table("d/labels.csv", rows, ("file", "label", "patient", "view"))
    with pytest.warns(MuskoxWarning, match=r"1 picture without a label|no group for 6 pictures"):
        pool = read("d")
    assert (labels(pool), pool.group_count) == (truth(rows[1:]), 28)
    table("d/labels.csv", [rows[1] | {"site": missing}, *rows[2:]], ("file", "label", "site"))
    with pytest.raises(MuskoxError, match=r"E000v1\.png belong to no site"):
        read("d")


def test_a_named_table_gives_the_labels_and_another_still_gives_the_lesions(rows):
    table("d/truth.csv", rows)
    table("d/about.csv", rows, ("file", "view", "patient"), ("image", "diagnosis", "lesion_id"))
    pool = read("d", labels="d/truth.csv")
    assert (labels(pool), pool.group_count) == (truth(rows), 30)


def test_a_workbook_s_sheets_may_be_the_parts_and_a_merged_cell_is_in_each_row(rows):
    cells = [[row["patient"], row["file"], row["label"]] for row in rows[:6] + rows[36:42]]
    for path in {*Path("d").iterdir()} - {Path("d", row[1]) for row in cells}:
        path.unlink()
    header = ["Patient", "File", "Class"]
    sheets = {"Train": [header, *cells[:6]], "Test": [header, *cells[6:]]}
    clinics.workbook("d/scans.xlsx", sheets, merged=["A2:A4", "A5:A7"])
    pool = read("d")
    assert (np.bincount(pool.parts).tolist(), np.bincount(pool.groups).tolist()) == (
        [6, 0, 6],
        [3] * 4,
    )


def test_an_earlier_run_on_a_table_that_is_now_asked_about_goes_on_with_the_answer(rows, train):
    table("d/labels.csv", rows)
    first = train(data="d")
    table("d/labels.csv", rows, ("file", "label", "view"), ("file", "Diagnosis", "Category"))
    with pytest.raises(MuskoxError, match="the data differs"):
        train({"rounds": 3, "data.columns": "label=Category"}, data="d", out=first.path)
    train({"rounds": 3, "data.columns": "label=Diagnosis"}, data="d", out=first.path)
    assert len(metrics(first.path)) == 3


def test_a_site_with_a_parts_word_in_its_name_is_a_site_whatever_its_case():
    rows = clinics.write("d", "{site}/" + FLAT, {"Mayo": 6, "Val de Grace": 6})
    rows[1] |= {"site": "MAYO", "patient": "m000"}
    table("d/labels.csv", rows, ("file", "site", "patient", "label"))
    pool = read("d")
    assert (pool.site_names, pool.group_count, pool.parts.max()) == (
        ["Mayo", "Val de Grace"],
        12,
        0,
    )


def test_patients_are_found_above_their_studies_and_under_an_unknown_header():
    rows = clinics.write("d", "{patient}/study{patient}-{view}/scan.png")
    table("d/labels.csv", rows)
    assert read("d").group_count == 30
    table(
        "e.csv", clinics.write("e", FLAT), ("file", "patient", "label"), ("file", "Akte", "label")
    )
    found = choices("e", "Akte may name patients", labels="e.csv")
    assert [pool.group_count for pool in found.values()] == [30, None]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("studio.json", '{{"image": "/data/upload/1/0a1b2c3d-{name}.png"}},'),
        ("stems.json", '"{name}": "{label}",'),
        ("{site}/{name}.json", '"{label}"'),
        ("Annotations/{name}.xml", "<name>{label}</name>"),
        ("{label}.txt", "{name}.png"),
        ("tumour_prediction.csv", "{name}.png,{label}"),
        ("y.json", "0,"),
        ("labels.csv", ""),
        ("output.manifest", '{{"source-ref": "s3://scans/{file}", "job": "{label}"}}'),
        ("notes.md", "| {name}.png | {label} |"),
        ("y.csv", "{label}"),
        ("train.csv.zip", "PK"),
    ],
)
def test_folders_are_not_the_classes_while_another_file_may_hold_the_labels(name, line):
    for row in clinics.write("d", "{site}/" + FLAT, FEW):
        row["name"] = Path(row["file"]).stem
        (path := Path("d", name.format(**row))).parent.mkdir(exist_ok=True)
        with path.open("a") as file:
            print(line.format(**row), file=file)
    with pytest.raises(MuskoxError, match=r"data\.labels=none"):
        read("d")
    assert read("d", labels="none").classes == [*clinics.SITES]


@pytest.mark.parametrize("name", ["GroundTruth", "meta.psv", "meta/a/b/table.csv", "with_bbox.csv"])
def test_a_table_is_found_under_any_name_and_at_any_depth(name):
    rows = clinics.write("d", "{site}/" + FLAT, FEW)
    Path("d", name).parent.mkdir(parents=True, exist_ok=True)
    table(f"d/{name}", rows)
    pool = choices("d", "may hold")[f"data.labels=d/{name}"] if "bbox" in name else read("d")
    assert labels(pool) == truth(rows)


def test_checksums_and_a_dicomdir_are_no_labels():
    rows = clinics.write("d", "{label}/" + FLAT)
    for name in ("SHA256SUMS", "DICOMDIR"):
        Path("d", name).write_text("".join(f"{n:x}f  {r['file']}\n" for n, r in enumerate(rows)))
    assert labels(read("d")) == truth(rows)


@pytest.mark.parametrize("folder", ["hospital_{site}", "patient{patient[3]}", "fold_{view}"])
def test_folders_that_are_called_sites_or_patients_are_not_the_classes_unasked(folder):
    clinics.write("d", f"{folder}/{FLAT}", FEW)
    assert [*choices("d", "may not be classes")] == ["data.labels=none"]


@pytest.mark.parametrize("word", ["unknown", "unsure", "not sure", "unlabeled/"])
def test_a_word_that_may_stand_for_no_label_is_asked_about(word):
    rows = clinics.write("d", "{label}/" + FLAT if "/" in word else FLAT, FEW)
    if "/" in word:
        clinics.save(f"d/{word}a.png", np.zeros((16, 16)))
    else:
        table("d/labels.csv", [rows[0] | {"label": word}, *rows[1:]])
    found = choices("d", "could be a class")
    assert [len(pool.classes) for pool in found.values()] == [2, 3]


def test_a_patient_who_is_named_only_in_a_first_row_stops_the_run(rows):
    rows = [row | {"patient": row["patient"] * (row["view"] == 0)} for row in rows]
    table("d/labels.csv", rows, ("patient", "file", "label"))
    with pytest.raises(MuskoxError, match="names each group once"):
        read("d")


def test_a_tables_name_does_not_put_the_test_folder_into_training():
    rows = clinics.write("d", "train/" + FLAT, {"east": 6})
    for n in range(3):
        clinics.save(f"d/test/new{n}.png", np.full((16, 16), n))
        rows.append(rows[n] | {"file": f"test/new{n}.png", "patient": f"new{n}"})
    table("d/training_data.csv", rows)
    assert np.bincount(read("d").parts).tolist() == [18, 0, 3]


@pytest.mark.parametrize(("header", "marks"), [("is_test", (False, True)), ("isTrain", (1, 0))])
def test_a_column_of_flags_gives_the_parts(rows, header, marks):
    flagged = [row | {header: marks[n < 6]} for n, row in enumerate(rows)]
    table("d/labels.csv", flagged, ("file", "label", header))
    assert np.bincount(read("d").parts).tolist() == [len(rows) - 6, 0, 6]


@pytest.mark.parametrize("place", ["d/a/b/c/diagnoses.txt", "d/diagnoses.html", "labels.csv"])
def test_sites_are_not_the_classes_while_a_file_elsewhere_names_the_pictures(place):
    rows = clinics.write("d", "{site}/" + FLAT, FEW)
    Path(place).parent.mkdir(parents=True, exist_ok=True)
    if place.endswith(".html"):
        Path(place).write_text("".join(f"<td>{row['file']}</td>" for row in rows))
    else:
        table(place, [row | {"file": Path(row["file"]).name} for row in rows])
    if place.endswith(".txt"):
        assert labels(read("d")) == truth(rows)
    else:
        with pytest.raises(MuskoxError, match=r"data\.labels=none"):
            read("d")


def test_minus_one_beside_zero_may_be_no_label(rows):
    table("d/labels.csv", [row | {"label": n % 3 - 1} for n, row in enumerate(rows)])
    with pytest.raises(MuskoxError, match="'-1' could be a class"):
        read("d")


def test_several_test_folders_are_all_tested():
    for n, part in enumerate(["train", "test_A", "test_B", "external_test"]):
        write_folder(Path("d", part), ["ant", "bee"], 2, seed=n)
    assert np.bincount(read("d").parts).tolist() == [4, 0, 12]
