"""One random labelled set, written in many forms, always gives the same data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import clinics

pytestmark = pytest.mark.filterwarnings("error::muskox.MuskoxWarning")
CLASSES = [("bénin", "no finding", "Größe 2"), ("0", "1", "10"), ("person", "bus", "target")]
PARTS = [("train", "test"), ("Training_set", "Test_set"), ("seg_train", "seg_test")]
HEADERS = [
    {"file": "file", "label": "label", "patient": "patient", "site": "site", "part": "split"},
    {"file": "Image", "label": "Diagnosis", "patient": "MRN", "site": "Hospital", "part": "Set"},
    {
        "file": "file_name",
        "label": " DX",
        "patient": "Subject ID",
        "site": "Centre",
        "part": "part",
    },
]
SAVED = [
    (".csv", {"delimiter": ","}),
    (".csv", {"delimiter": ";", "encoding": "cp1252", "before": "sep=;\r\n"}),
    (".csv", {"delimiter": "|", "encoding": "utf-8-sig", "quoting": 1}),
    (".csv", {"before": "Scans of 2026,,\n,,\n", "lineterminator": "\r"}),
    (".txt", {"delimiter": "\t", "encoding": "utf-16"}),
    (".tsv", {"delimiter": "\t", "lineterminator": "\n"}),
    (".xlsx", {}),
    (".jsonl", {}),
    (".parquet", {}),
]
NAMED = [
    lambda path: path,
    lambda path: Path(path).name,
    lambda path: Path(path).stem,
    lambda path: "C:\\Export\\" + path.replace("/", "\\").upper(),
    lambda path: f"/data/upload/3/8f3a2b1c-{Path(path).name}",
]


def make_rows(seed, classes):
    """Every site has every class in training, and a patient has one class and one part."""
    generator, rows = np.random.default_rng(seed), []
    for patient, number in enumerate(generator.permutation(900)[:16] + 1):
        label = classes[patient % 3 if patient < 12 else generator.integers(3)]
        facts = {"label": label, "site": ("east", "west")[patient % 2], "patient": f"{number:03}"}
        for view in range(generator.integers(2, 4)):
            rows.append(facts | {"part": int(patient >= 12), "view": view, "shade": len(rows)})
    return [rows[n] for n in generator.permutation(len(rows))]


def write_pictures(rows, place, parts):
    shutil.rmtree("d", ignore_errors=True)
    for row in rows:
        row["file"] = place.format(**row | {"part": parts[row["part"]]})
        clinics.save(Path("d", row["file"]), np.full((4, 4), row["shade"]))


def write_table(stem, records, saved):
    path, headers = Path("d", stem + saved[0]), [*records[0]]
    if path.suffix == ".xlsx":
        clinics.workbook(path, {"Sheet1": [headers, *(each.values() for each in records)]})
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(each) + "\n" for each in records))
    elif path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        clinics.table(path, records, headers, **saved[1])


def check(rows, **data):
    pool = clinics.read("d", **data)
    found = {
        int(pixels.max()): (pool.classes[label], pool.site_names[site], int(part > 0))
        for pixels, label, site, part in zip(
            pool.pixels, pool.labels, pool.sites, pool.parts, strict=True
        )
    }
    assert found == {row["shade"]: (row["label"], row["site"], row["part"]) for row in rows}
    patient = {row["file"]: row["patient"] for row in rows}
    pairs = {(patient[file], group) for file, group in zip(pool.files, pool.groups, strict=True)}
    assert len(pairs) == pool.group_count == 16


@settings(max_examples=15)
@given(
    seed=st.integers(0, 99),
    classes=st.sampled_from(CLASSES),
    parts=st.sampled_from(PARTS),
    place=st.sampled_from(
        ["{site}/{part}/{label}/", "{part}/{site}/{label}/", "{site}/{part}/images/{label}/"]
    ),
    name=st.sampled_from(
        ["{patient}_{view}.png", "P{patient}/{view}.png", "view{view}_patient{patient}a.png"]
    ),
)
def test_folders_and_names_give_the_same_data(seed, classes, parts, place, name):
    write_pictures(rows := make_rows(seed, classes), place + name, parts)
    check(rows, split="folders")


@settings(max_examples=60)
@given(st.data())
def test_tables_give_the_same_data(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    classes, parts, headers, named = pick(*CLASSES), pick(*PARTS), pick(*HEADERS), pick(*NAMED)
    rows, is_one_hot = make_rows(pick(*range(99)), classes), pick(False, True)
    divided = pick("whole", "two tables", "by part", "by site", "by patient")
    folder = {"by part": "{part}/", "by site": "{site}/"}.get(divided)
    write_pictures(rows, (folder or pick("", "{site}/", "a/b/")) + "scan{shade}.png", parts)

    def write(stem, some, *roles):
        records = []
        for row in some:
            cells = row | {"file": named(row["file"]), "part": parts[row["part"]]}
            cells["patient"] = row["patient"].lstrip("0") if row["view"] else row["patient"]
            cells["label"] = row["label"].replace(" ", (" ", "\xa0", "  ")[row["view"]])
            record = {headers[role]: cells[role] for role in roles}
            if is_one_hot and record.pop(headers["label"], None):
                record |= {f"{name} ": float(name == row["label"]) for name in classes}
            records.append(record | {"Note": f'café, "left"; see\n{row["shade"]}'})
        write_table(stem, records, pick(*SAVED))

    if divided == "whole":
        write(pick("labels", "metadata"), rows, *data.draw(st.permutations([*headers])))
    elif divided == "two tables":
        write("truth", rows, "file", "label")
        write("about", rows[::-1], "site", "file", "patient", "part")
    elif divided == "by patient":
        write("scans", rows, "file", "patient")
        write(
            "cohort", {r["patient"]: r for r in rows}.values(), "patient", "label", "site", "part"
        )
    else:
        for top in sorted({row["file"].split("/")[0] for row in rows}):
            some = [row for row in rows if row["file"].startswith(top)]
            write(f"{top}/_classes", some, *(role for role in headers if role not in divided))
    check(rows, split="folders" if divided == "by site" else "auto")
