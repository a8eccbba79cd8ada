"""The result of `muskox.evaluate`, read in each way that the manual shows."""

import json
import pickle

import pytest

import muskox
from tests.support.linear import problem, truth

MODEL, X, Y = problem(2)


@pytest.fixture(scope="module")
def score():
    with pytest.warns(muskox.MuskoxWarning):
        return muskox.evaluate(MODEL, X, Y, eps=0.012, attacks=["fgsm"])


def test_rows_are_read_by_key_and_by_attribute(score):
    assert isinstance(score, muskox.Score)
    (row,) = score.attacks
    exact = truth(MODEL, X, Y, 0.012)
    assert (
        row == dict(row) == {"name": "FGSM", "kind": "one-step", "accuracy": exact, "alone": True}
    )
    assert row["accuracy"] == row.accuracy == score.attacked_figures["accuracy"]
    assert [warning["code"] for warning in score.warnings] == ["weak-suite"]
    assert score.clean_figures["classes"][1]["name"] == "1"
    assert "robust" in score.worst_class
    assert score.worst_class.get("plain") is None
    with pytest.raises(KeyError):
        row["model_dump"]


def test_it_survives_json_and_pickle(score):
    assert muskox.Score(**json.loads(score.model_dump_json())) == score
    assert pickle.loads(pickle.dumps(score)) == score


def test_printing_it_shows_the_headline_and_no_tables(score):
    assert f"robust={score.robust}" in repr(score)
    assert "by_class" not in repr(score)
