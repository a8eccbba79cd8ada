import struct

import numpy as np
import pytest
import torch

from muskox import MuskoxError, MuskoxWarning
from muskox.data.pool import View
from muskox.data.readers import python_objects
from muskox.data.readers.arrays import Arrays
from muskox.data.request import PLAIN
from muskox.data.sources import open_source
from tests.support.common import blobs

GREY, Y = blobs(12)
COLOUR, _ = blobs(12, channels=3)


def load(source):
    survey = source.survey()
    return source.load(View(survey.channels, survey.size))


def pool(x=GREY, y=Y, **more):
    return load(Arrays({"x_train": x, "y_train": y} | more))


@pytest.mark.parametrize(
    ("plain", "x"),
    [
        (GREY, GREY[:, 0]),
        (GREY, GREY.transpose(0, 2, 3, 1)),
        (COLOUR, COLOUR.transpose(0, 2, 3, 1)),
        (COLOUR, COLOUR / 255),
        *(
            (GREY, GREY.reshape(12, *flat))
            for flat in [(256, 1), (1, 256), (256, 1, 1), (1, 256, 1)]
        ),
        (COLOUR, COLOUR.reshape(12, 3, 256)),
        (COLOUR, COLOUR.transpose(0, 2, 3, 1).reshape(12, 256, 3)),
        (COLOUR, np.insert(COLOUR, 3, 255, 1).transpose(0, 2, 3, 1)),
        (COLOUR, (COLOUR / 255).astype(np.float16)),
        (GREY, GREY / 255 - 3e-8),
        (GREY, GREY.astype(">i4")),
        (GREY, torch.from_numpy(GREY / 255).requires_grad_()),
    ],
)
def test_any_layout_or_type_gives_the_same_pixels(plain, x):
    assert np.array_equal(pool(x).pixels, plain)


@pytest.mark.parametrize(
    "y",
    [
        Y[:, None],
        Y + 1,
        Y * 10 - 5,
        Y.astype(np.uint8),
        Y.astype(float),
        np.eye(3)[Y],
        np.array(list("abc"))[Y],
    ],
)
def test_any_form_of_labels_gives_the_same_classes(y):
    assert pool(y=y).labels.tolist() == Y.tolist()


@pytest.mark.parametrize(
    ("y", "names", "expected"),
    [
        (Y + 1, ["a", "b", "c"], "abc"),
        (Y * 2, list("abcde"), "ace"),
        (Y + 2, list("abcd"), "bcd"),
        (np.array(list("cab"))[Y], list("bca"), "cab"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_class_names_follow_the_labels(y, names, expected):
    found = pool(y=y, class_names=names)
    assert "".join(found.classes[label] for label in found.labels[:3]) == expected


def test_labels_that_could_count_from_0_or_1_are_refused():
    with pytest.raises(MuskoxError, match="could count from 0 or from 1"):
        pool(y=Y + 1, class_names=list("abcd"))


def two_clients(first, second):
    """Each has a list of class names of its own."""
    names = {"abc": first, "bcd": second}
    clients = [{"x": GREY, "y": y, "class_names": [*own]} for own, y in names.items()]
    return Arrays([*python_objects.read(clients, PLAIN)])


@pytest.mark.parametrize("first", [Y, np.array([*"abc"])[Y]], ids=["numbers", "text"])
def test_each_client_s_labels_go_by_its_own_class_names(first):
    found = load(two_clients(first, Y if first is Y else np.array([*"bcd"])[Y]))
    assert "".join(found.classes[label] for label in found.labels[9:15]) == "abcbcd"


@pytest.mark.parametrize("y", [Y + 1, Y + 5, Y - 2])
def test_labels_outside_a_client_s_own_class_names_are_refused(y):
    with pytest.raises(MuskoxError, match=r"has 3 class names.*Count them from 0"):
        two_clients(Y, y)


def test_arrays_that_are_ignored_are_named(tmp_path):
    np.savez(tmp_path / "a.npz", trainX=GREY, trainY=Y, xtest=GREY, ytest=Y, notes=Y)
    with pytest.warns(MuskoxWarning, match="Ignored the arrays notes in"):
        parts = load(open_source(str(tmp_path / "a.npz"), PLAIN)).parts
    assert parts.tolist() == [0] * 12 + [2] * 12


def test_a_csv_in_which_either_end_could_be_the_label_is_refused(tmp_path):
    rows = np.column_stack([Y, GREY.reshape(12, -1)[:, 1:], Y[::-1]])
    np.savetxt(tmp_path / "a.csv", rows, "%d", ",")
    with pytest.raises(MuskoxError, match="Either end"):
        open_source(str(tmp_path / "a.csv"), PLAIN)


def test_a_test_set_that_lacks_a_class_keeps_its_labels():
    found = pool(y=Y + 5, x_test=GREY[:2], y_test=np.array([7, 7]))
    assert [found.classes[label] for label in found.labels[-2:]] == ["7", "7"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_train": np.array([{}] * 12, object)}, "'x_train'.*pickled"),
        ({"class_names": np.array(["a", None], object)}, "'class_names'.*pickled"),
        ({"x_test": GREY * np.nan, "y_test": Y}, "x_test holds NaN"),
        ({"y_train": Y * np.nan}, "y_train holds NaN"),
        ({"y_train": Y[:5]}, "x_train has 12 images but y_train has 5"),
        ({"y_test": Y}, "no array 'x_test'"),
        ({"x_test": COLOUR, "y_test": Y}, "x_test have shape"),
        ({"x_tset": GREY}, "Did you mean 'x_test'"),
        ({"x_train": (GREY - 128.0) / 60}, "normalise inside the model"),
        ({"x_train": GREY.astype(float)}, "Divide it by 255"),
        ({"y_train": np.ones((12, 3))}, "3 labels. An image has one label here"),
        ({"x_train": (GREY > 128).astype(np.uint8)}, "convert it to float"),
        ({"x_train": np.ones((12, 3, 8, 3))}, r"could be \[N,C,H,W\] or \[N,H,W,C\]"),
        ({"x_train": GREY.reshape(12, -1)[:, 1:]}, r"\[N,H,W\]"),
        ({"x_train": GREY.reshape(12, -1, 1)[:, 1:]}, "only as a square"),
        ({"x_train": COLOUR.reshape(12, 1, -1)}, "only as a square"),
        ({"x_train": np.concatenate([COLOUR, GREY], 1)}, "pick the bands"),
        ({"y_train": Y * 7, "class_names": ["a", "b"]}, "cannot be matched"),
    ],
)
def test_a_bad_npz_is_refused_with_the_arrays_name(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **{"x_train": GREY, "y_train": Y} | arrays)
    with pytest.raises(MuskoxError, match=message):
        open_source(str(tmp_path / "bad.npz"), PLAIN)


@pytest.mark.parametrize("kept", [0, 100])
def test_a_truncated_npz_is_refused(tmp_path, kept):
    np.savez(path := tmp_path / "cut.npz", x_train=GREY, y_train=Y)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(MuskoxError, match=r"Cannot read .*cut\.npz"):
        open_source(str(path), PLAIN)


def test_the_embedded_sample():
    sample = load(open_source("sample", PLAIN))
    assert np.bincount(sample.labels[sample.parts == 0]).tolist() == [600] * 10
    assert sample.pixels.shape == (8000, 1, 28, 28)
    assert sample.classes[sample.labels[6000]] == "Ankle boot"


def test_cifar10_in_its_official_binary_layout(tmp_path):
    (folder := tmp_path / "data-home" / "cifar-10-batches-bin").mkdir(parents=True)
    (folder / "batches.meta.txt").write_text("airplane\nautomobile\nbird\n\n")
    for number, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        (folder / f"{name}.bin").write_bytes(
            bytes([number % 3, *[10] * 1024, *[20] * 1024, *range(32)]) + bytes(992)
        )
    found = load(open_source("cifar10", PLAIN))
    assert found.pixels[5, :, 0, 7].tolist() == [10, 20, 7]
    assert (found.classes[found.labels[5]], found.parts.tolist()) == ("bird", [0] * 5 + [2])


@pytest.mark.parametrize(
    ("name", "folder"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")]
)
def test_mnist_files_under_the_data_home(tmp_path, name, folder):
    (raw := tmp_path / "data-home" / folder / "raw").mkdir(parents=True)
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 12, 16, 16) + GREY.tobytes()
        )
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, 12) + bytes(Y.tolist())
        )
    found = load(open_source(name, PLAIN))
    assert np.array_equal(found.pixels[12:], GREY)
    assert found.labels[:12].tolist() == Y.tolist()
