import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import muskox
from muskox.serving import onnx_export
from muskox.serving.loader import open_model
from muskox.store.run_folder import RunFolder
from tests.support.common import blobs, write_folder
from tests.support.faces_support import CLASSES, command, saved, tiny_onnx, tiny_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tiny_run(tmp_path_factory)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return tiny_onnx(tmp_path_factory)


@pytest.fixture
def call(capsys):
    return partial(command, capsys)


@pytest.fixture
def pictures(tmp_path):
    return write_folder(tmp_path / "pictures", each=2, side=40, channels=3)


@given(batch=st.integers(1, 9), seed=st.integers(0, 99))
def test_the_file_alone_gives_pytorchs_outputs_at_any_batch_size(run, exported, batch, seed):
    session, model = onnxruntime.InferenceSession(exported.read_bytes()), muskox.load_model(run)
    x = torch.rand(batch, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    logits, features = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert [output.name for output in session.get_outputs()] == ["logits", "features"]
    np.testing.assert_allclose(logits, model(x).detach(), atol=1e-4)
    np.testing.assert_allclose(features, model.features(x).detach(), atol=1e-4)


def test_the_file_describes_itself_and_names_no_local_path(run, exported):
    (entry,) = onnx.load(exported).metadata_props
    description = json.loads(entry.value)
    assert (description["format"], description["classes"]) == (1, CLASSES)
    assert description["input_shape"] == [3, 32, 32]
    assert description["preprocessing"]["channels"] == "RGB"
    assert description["fingerprint"] == open_model(run).fingerprint
    for place in (Path(muskox.__file__).parent, Path(torch.__file__).parent, run):
        assert str(place).encode() not in exported.read_bytes()


def test_a_grey_resnet_with_a_cosine_head_is_one_file(call, train):
    changes = {"model.name": "test_resnet", "model.pretrained": False, "model.head": "cosine"}
    trained = train(changes | {"rounds": 1}, data=blobs(30, side=32))
    assert "match PyTorch's" in call("export", trained.path, "--out", "new/net.onnx").out
    assert [path.name for path in Path("new").iterdir()] == ["net.onnx"]
    x = np.random.default_rng(0).random((3, 1, 32, 32), np.float32)
    ours, theirs = (open_model(path).run(x) for path in (Path("new/net.onnx"), trained.path))
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-3)


def test_a_wrong_translation_is_caught_and_nothing_is_written(call, run, exported, monkeypatch):
    wrong = onnx.load(exported)
    weight = max(wrong.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.raw_data = (onnx.numpy_helper.to_array(weight) * np.float32(1.1)).tobytes()
    monkeypatch.setattr(onnx_export, "_to_onnx", lambda *_: wrong)
    Path("model.onnx").write_text("the last good one")
    assert "differ from PyTorch's" in call("export", run, status=2).err
    assert Path("model.onnx").read_text() == "the last good one"


def test_a_run_and_its_file_predict_what_the_model_does(call, run, exported, pictures):
    from_run, from_file = (
        json.loads(call("predict", model, pictures, "--json").out) for model in (run, exported)
    )
    assert len(from_run) == 6
    model, population = muskox.load_model(run), RunFolder.existing(run).model()[1].population
    for first, second in zip(from_run, from_file, strict=True):
        pixels = np.array(Image.open(first["path"]).resize((32, 32), Image.Resampling.BILINEAR))
        expected = model(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255).softmax(1)[0]
        assert first["class"] == second["class"] == CLASSES[expected.argmax()]
        odds = expected.log().detach() / population.temperature + torch.tensor(population.shift)
        for result in (first, second):
            wanted = odds.softmax(0)[expected.argmax()].item()
            assert result["probability"] == pytest.approx(wanted, abs=1e-4)
    lines = call("predict", exported, pictures).out.splitlines()
    assert [len(line.split("\t")) for line in lines] == [3] * 6


def test_predicting_with_the_file_does_not_import_torch(exported, pictures):
    script = "import sys; sys.modules['torch'] = None; from muskox.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "predict", exported, pictures], capture_output=True
    )
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 6), done.stderr


def test_a_turned_photo_is_read_upright_and_a_damaged_one_is_skipped(call, exported, pictures):
    upright = Image.open(next(pictures.rglob("*.png")))
    exif = Image.Exif()
    exif[0x0112] = 6
    saved(upright, "in/a.png")
    saved(upright.rotate(90), "in/b.PNG", exif=exif)
    Path("in/c.jpg").write_bytes(b"")
    Path("in/._a.png").write_bytes(b"clutter")
    said = call("predict", exported, "in", "--json")
    first, second, third = json.loads(said.out)
    assert first["top"] == second["top"]
    assert "error" in third
    assert "Skipped in/c.jpg" in said.err
    assert "No picture could be read" in call("predict", exported, "in/c.jpg", status=2).err


def test_mistakes_get_a_plain_message(call, run, exported, pictures):
    foreign, newer = onnx.load(exported), onnx.load(exported)
    foreign.ClearField("metadata_props")
    newer.metadata_props[0].value = json.dumps({"format": 99})
    onnx.save(foreign, "foreign.onnx")
    onnx.save(newer, "newer.onnx")
    Path("cut.onnx").write_bytes(exported.read_bytes()[:1000])
    torch.save({"weight": torch.zeros(1)}, "model.pt")
    for arguments, message in [
        (["export", run, "--out", "model.txt"], "ends in .onnx"),
        (["export", "nowhere"], "nowhere"),
        (["predict", "nowhere.onnx", pictures], "does not exist"),
        (["predict", exported, "nowhere"], "is not a file or a folder"),
        (["predict", "foreign.onnx", pictures], "has no class names"),
        (["predict", "newer.onnx", pictures], "Upgrade muskox"),
        (["predict", "cut.onnx", pictures], "cannot be loaded as an ONNX model"),
        (["predict", "model.pt", pictures], "cannot be loaded as an ONNX model"),
    ]:
        assert message in call(*arguments, status=2).err


@pytest.mark.parametrize(
    ("extra", "arguments"), [("export", ["export", "run"]), ("faces", ["faces", "serve", "run"])]
)
def test_a_missing_extra_gives_its_install_line(call, monkeypatch, extra, arguments):
    monkeypatch.setattr("muskox.extras.find_spec", lambda name: None)
    assert f"[{extra}]" in call(*arguments, status=2).err.partition("pip install")[2]
