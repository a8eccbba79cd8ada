"""A release's run folders open, and resume."""

from pathlib import Path

import pytest

import muskox
from tests.released import harness
from tests.released.checks import (
    QUIET,
    assert_ends_as,
    assert_holds,
    for_each_in,
    for_each_release,
    read_bytes,
)

pytestmark = QUIET


@for_each_in("finished")
def test_a_finished_run_is_found_by_its_command_and_not_trained_again(expected, name):
    summary, weights = harness.read_json(f"{name}/summary.json"), harness.sketch(name)
    rounds = []
    run = harness.train(expected["finished"][name], None, on_round=rounds.append)
    assert (run.path, rounds) == (Path(name), [])
    assert harness.sketch(run) == weights
    del summary["format"]
    assert_holds(run.summary, harness.drop_prose(summary))


@for_each_release("finished")
def test_every_finished_run_opens_and_its_model_loads(expected):
    for path in read_bytes("**/summary.json"):
        summary, run = harness.read_json(path), muskox.open_run(path.parent)
        assert run.robust == summary["robust"], path
        assert summary["clean"] in (run.clean, None), path
        if path.with_name("model.safetensors").exists():
            assert muskox.load_model(run).class_names == summary["classes"], path


@for_each_in("splits")
def test_a_run_tells_who_had_which_pictures(expected, name):
    assert muskox.open_run(name).split() == expected["splits"][name]


@for_each_release("finished")
def test_one_report_shows_every_run(expected):
    runs = [path.parent for path in read_bytes("*/run.json")]
    harness.run_command("report", *runs, "--out", "all.html")
    page = Path("all.html").read_text("utf-8")
    assert [run for run in runs if run.name not in page] == []


@for_each_in("unfinished")
def test_an_unfinished_run_ends_as_it_did_in_its_release(expected, name):
    case, rounds = expected["unfinished"][name], []
    word = {"same_code": True} if case["call"].get("objects") else {}
    before = read_bytes(f"{name}/**/[!.]*")
    try:
        run = harness.train(case["call"], name, on_round=rounds.append, **word)
    except muskox.MuskoxError as error:
        # The first release put class 10 before class 2, and so split these pictures otherwise.
        if not case.get("may_refuse"):
            raise
        refusal = str(error)
    else:
        assert [line["round"] for line in rounds] == [3, 4]
        assert_ends_as(run, case["ending"])
        own = {"model": harness.make_own_model()} if word else {}
        assert muskox.load_model(run, **own).class_names == case["ending"]["summary"]["classes"]
        return
    assert name in refusal
    assert read_bytes(f"{name}/**/[!.]*") == before


@for_each_release("unfinished")
def test_an_unfinished_run_refuses_another_setting_and_stays_as_it_was(expected):
    name, case = next(iter(expected["unfinished"].items()))
    before = read_bytes(f"{name}/**/[!.]*")
    with pytest.raises(muskox.MuskoxError, match=r"training\.lr"):
        harness.train({"settings": case["call"]["settings"] | {"training.lr": 0.5}}, name)
    assert read_bytes(f"{name}/**/[!.]*") == before
