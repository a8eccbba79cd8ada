import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import typer
from safetensors.torch import load_file

from muskox.cli.main import app, main
from muskox.config import recipes
from tests.support.common import MUSKOX, TINY, flags, write_folder
from tests.support.report_runs import write_run

pytestmark = pytest.mark.filterwarnings("always::muskox.MuskoxWarning")


def commands(command=None, name="muskox"):
    command = command or typer.main.get_command(app)
    inner = getattr(command, "commands", {}).items()
    return [name, *(each for word, one in inner for each in commands(one, f"{name} {word}"))]


CHEAP = ["--set", "evaluation.attacks=fgsm"]
NAMES = ("=SUM(A1)", "[red]\x1b[2J", "cat")


@pytest.fixture
def muskox(monkeypatch, capsys):
    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["muskox", *map(str, arguments)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as end:
            main()
        said = capsys.readouterr()
        assert end.value.code == status, said.err
        return said

    return call


@pytest.fixture
def run(train, tmp_path):
    data = write_folder(tmp_path / "pictures", NAMES, each=20)
    return train({"rounds": 6, "data.split": "iid", "training.epochs": 8}, data=data).path


def test_train_evaluate_and_report(muskox, tmp_path):
    data = write_folder(tmp_path / "pictures")
    said = muskox(
        "train", "--data", data, "--out", "a", *flags(TINY | {"evaluation.suite": "quick"})
    )
    assert said.out.startswith("Clean accuracy")
    assert "at eps 0.05, quick suite, on the same images (95% interval" in said.out
    assert "training images" in said.err
    result = json.loads(muskox("evaluate", "a", "--eps", "8/255", "--samples", 4, "--json").out)
    assert (result["eps"], result["samples"], result["images"]) == (8 / 255, 4, 5)
    assert "8/255" in (tmp_path / "a" / "report.html").read_text()
    shutil.copytree("a", "b")
    assert muskox("report", "a", "b", "--out", "both.html").out == "both.html\n"
    assert "Robust" in (tmp_path / "both.html").read_text()


def test_a_report_into_a_folder_names_the_page(muskox, tmp_path):
    write_run(tmp_path / "a", trained=0)
    assert muskox("report", "a", "--out", "a").out == f"{Path('a', 'report.html')}\n"


def test_presets_are_listed_and_printed(muskox):
    assert [line.split()[0] for line in muskox("presets").out.splitlines()] == list(
        recipes.presets()
    )
    assert 'eps = "32/255"' in muskox("presets", "FatCC-Fashion").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "fatcc-fashon"], "Did you mean 'fatcc-fashion'"),
        (["train", "--set", "rounds"], "KEY=VALUE"),
        (["train", "missing.toml"], "Cannot read missing.toml"),
        (["train", "."], "--data ."),
        (["train", "--data", "nowhere"], "does not exist"),
        (["evaluate", "."], "not a run folder"),
        (["evaluate", ".", "--suite", "quik"], "Did you mean 'quick'"),
        (["presets", "flat"], "Did you mean 'flats'"),
    ],
)
def test_a_mistake_gives_one_line_and_status_2(muskox, arguments, message):
    said = muskox(*arguments, status=2)
    (line,) = said.err.splitlines()
    assert message in line
    assert not said.out


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["presets"],
        ["train", "fatcc-mnist", "--set", "attack.epss=3"],
        ["evaluate", "a", "--suite", "x"],
    ],
)
def test_help_and_refusals_do_not_import_torch(arguments):
    done = subprocess.run(
        [MUSKOX[0], "-X", "importtime", *MUSKOX[1:], *arguments], capture_output=True, text=True
    )
    assert "| muskox.cli.main" in done.stderr
    assert "torch" not in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("command", ["data", "report"])
def test_looking_at_data_or_a_run_does_not_import_torch(request, command):
    given = request.getfixturevalue("run") if command == "report" else write_folder("photos", NAMES)
    done = subprocess.run(
        [MUSKOX[0], "-X", "importtime", *MUSKOX[1:], command, given], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert "| muskox.cli.main" in done.stderr
    assert "torch" not in done.stderr


def test_a_class_name_cannot_drive_the_terminal(muskox, run, tmp_path):
    other = write_folder(tmp_path / "other", NAMES[1:2], seed=1)
    said = muskox("evaluate", run, "--data", other, *CHEAP)
    assert r"Worst class      [red]\x1b[2J" in said.out
    assert "\x1b" not in said.out + said.err


def test_other_data_is_matched_by_name_and_training_images_are_left_out(muskox, run, tmp_path):
    other = write_folder(tmp_path / "other", NAMES, each=5, seed=1)
    shutil.rmtree(other / NAMES[0])
    shutil.copytree(tmp_path / "pictures" / "cat", other / "cat" / "old")
    said = muskox("evaluate", run, "--data", other, "--json", *CHEAP)
    result = json.loads(said.out)
    assert "Left out 16 of 30 images, which training used" in said.err
    assert [(row["name"], row["images"]) for row in result["by_class"]] == [
        (NAMES[1], 5),
        ("cat", 9),
    ]
    assert result["clean"] > 0.9
    (other / "cat").rename(other / "Cats")
    assert "Did you mean 'cat'" in muskox("evaluate", run, "--data", other, status=2).err


def test_the_runs_own_data_gives_its_own_test_set_wherever_it_has_moved(muskox, run, tmp_path):
    (tmp_path / "pictures").rename(tmp_path / "moved")
    assert "--data" in muskox("evaluate", run, status=2).err
    result = json.loads(muskox("evaluate", run, "--data", "moved", "--json", *CHEAP).out)
    assert (result["on"], result["images"]) == ("test", 12)


def test_test_images_that_were_taken_out_stay_out(muskox, run):
    for more, kept in (
        ([], False),
        (["--set", "report.images=true"], True),
        ([], True),
        (["--set", "report.images=false"], False),
    ):
        muskox("evaluate", run, *CHEAP, *more)
        assert (run / "examples.safetensors").exists() == kept


def test_another_run_at_another_size_serves_as_the_surrogate(muskox, run, train, tmp_path):
    other = train({"image_size": 20, "data.channels": 3}, data=tmp_path / "pictures").path
    said = muskox(
        "evaluate",
        run,
        "--suite",
        "flats",
        *flags({"evaluation.surrogate": other, "evaluation.queries": 5}),
    )
    assert all(f"{name}, transfer" in said.out for name in ("FGSM", "FFGSM", "Square-CE"))


def test_the_flats_suite_trains_an_alexnet_once_on_the_same_split(muskox, run, monkeypatch):
    monkeypatch.setattr("muskox.evaluation.runs.surrogates._EPOCHS", 1)
    monkeypatch.setattr("muskox.training.setup.auto._FEWEST_STEPS", 1)
    command = ("evaluate", run, "--suite", "flats", "--set", "evaluation.queries=3")
    first, second = muskox(*command), muskox(*command)
    assert "Training alexnet" in first.err
    assert "Training alexnet" not in second.err
    assert "FGSM, transfer" in first.out == second.out
    seen = [folder / "seen.safetensors" for folder in (run, run / "surrogates" / "alexnet")]
    ours, theirs = (set(load_file(path)["hashes"].tolist()) for path in seen)
    assert ours == theirs


@pytest.mark.parametrize("words", [["trian"], ["faces", "enrol"], ["federation", "invit"]])
def test_a_misspelt_command_gets_one_hint(muskox, words):
    assert muskox(*words, status=2).err.count("Did you mean") == 1


def test_no_help_has_a_backslash(muskox):
    for name in commands():
        assert "\\" not in muskox(*name.split()[1:], "--help").out, name


def test_too_little_memory_is_a_plain_message(muskox, monkeypatch):
    monkeypatch.setattr(
        "muskox.models.networks.cnn.CNN.forward", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    assert "not enough memory" in muskox("train", *flags(TINY), status=2).err
