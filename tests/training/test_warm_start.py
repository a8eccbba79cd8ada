"""`model.start`: beginning from an earlier run's weights."""

import pytest
import torch

import muskox
from muskox import MuskoxError
from tests.support.common import blobs, weights


def named_classes(names):
    x, y = blobs(classes=len(names))
    return {"x_train": x, "y_train": y, "class_names": names}


FROZEN = {"training.lr": 1e-30, "model.widths": "auto"}


def test_a_start_gives_its_shape_its_weights_and_the_classes_of_the_same_name(train):
    first = train(data=named_classes(["ant", "bee", "cat"]))
    before = weights(first)
    after = weights(train(FROZEN | {"model.start": first.path}, data=named_classes(["cat", "dog"])))
    assert torch.equal(after["network.conv2.weight"], before["network.conv2.weight"])
    assert torch.equal(after["network.fc3.weight"][:3], before["network.fc3.weight"])
    listed = FROZEN | {"model.start": first.path, "data.classes": "cat,dog"}
    after = weights(train(listed, data=named_classes(["cat", "dog"])))
    assert torch.equal(after["network.fc3.weight"][0], before["network.fc3.weight"][2])
    assert not torch.equal(after["network.fc3.weight"][1], before["network.fc3.weight"][1])


def test_a_start_may_have_another_kind_of_head_but_not_another_body(train):
    first = train()
    arcface = {"objective.name": "arcface", "model.head": "cosine", "model.start": first.path}
    second = train(FROZEN | arcface)
    assert torch.equal(*(weights(run)["network.fc2.weight"] for run in (first, second)))
    assert muskox.load_model(second)(torch.rand(2, 1, 16, 16)).abs().max() <= 30
    with pytest.raises(MuskoxError, match=r"model\.start do not fit.*conv1"):
        train({"model.start": first.path, "model.widths": [5, 6, 16, 8]})


def test_a_run_resumes_after_its_start_has_gone(train, tmp_path):
    first = train()
    changes = {"model.start": first.path, "model.widths": "auto"}
    second = train(changes)
    first.path.rename(tmp_path / "gone")
    assert train(changes | {"rounds": 3}, out=second.path).summary["rounds"] == 3
