import os
import pickle
import shutil
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from facenet_pytorch import ONet, PNet, RNet
from facenet_pytorch.models.utils.detect_face import detect_face
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from muskox import MuskoxError
from muskox.data.decoders import image_files
from muskox.faces import photos
from muskox.faces.detection import alignment, detector, mtcnn, mtcnn_networks
from tests.support.common import snapshot
from tests.support.faces_support import (
    FACE_CENTRE,
    TINTS,
    command,
    no_face,
    portrait,
    saved,
    side_by_side,
)


@pytest.fixture
def call(capsys):
    return partial(command, capsys, "faces")


def difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


def crop_of(photo):
    (face,) = detector.find_faces(photo)
    return face.crop


@given(angle=st.floats(-3, 3), zoom=st.floats(0.7, 3), x=st.floats(150, 250))
def test_the_landmarks_land_in_their_places(angle, zoom, x):
    landmarks = (alignment.LANDMARKS - 56 - 72j) * zoom * np.exp(1j * angle) + x + 200j
    rows, columns = np.mgrid[:400, :400] + 0.5
    away = np.abs((columns + 1j * rows)[..., None] - landmarks).min(axis=2) / zoom
    dots = (255 * np.exp(-(away**2) / 8)).astype(np.uint8)
    crop = alignment.align(Image.fromarray(dots).convert("RGB"), landmarks)
    rows, columns = np.mgrid[: alignment.SIDE, : alignment.SIDE] + 0.5
    points, light = columns + 1j * rows, np.asarray(crop)[..., 0].astype(float)
    for place in alignment.LANDMARKS:
        near = np.abs(points - place) < 8
        assert abs(np.average(points[near], weights=light[near]) - place) < 0.2


def test_a_tilted_large_or_dark_photo_gives_nearly_the_same_crop():
    photo = portrait()
    plain = crop_of(photo)
    unaligned = difference(plain, plain.rotate(15))
    for changed in (photo.rotate(15), photo.resize((1280, 1500)), portrait((0.2, 0.2, 0.2))):
        assert difference(crop_of(changed), plain) < unaligned / 2


def test_a_box_is_in_the_pixels_of_the_upright_full_size_photo():
    exif = Image.Exif()
    exif[0x0112] = 6
    large = portrait().resize((2560, 3000)).rotate(90, expand=True)
    photo = photos.read_photo(saved(large, "phone.jpg", exif=exif))
    box = photo.box(*photo.faces)
    centre = (box["x_min"] + box["x_max"]) / 20, (box["y_min"] + box["y_max"]) / 20
    assert photo.size == (2560, 3000)
    assert centre == pytest.approx(FACE_CENTRE, abs=12)


def head(width, light=1.0):
    return ImageOps.scale(portrait((light,) * 3).crop((72, 30, 192, 180)), width / 120)


@pytest.mark.parametrize(
    ("light", "has_lamp", "mode"), [(1, False, "RGB"), (1, False, "L"), (0.08, True, "RGB")]
)
def test_a_face_is_found_at_night(light, has_lamp, mode):
    yard = Image.new("RGB", (960, 540), (6, 6, 6))
    yard.paste(head(70, light), (600, 200))
    if has_lamp:
        yard.paste("white", (0, 0, 200, 200))
    (face,) = photos.read_photo(saved(yard.convert(mode), "night.jpg")).faces
    assert face.box[0] < 635 / 960 < face.box[2]


def test_far_faces_in_a_wide_frame_are_found_once_each_and_do_not_block_enrolling():
    yard, lefts = Image.new("RGB", (4608, 400), "grey"), [300, 1110, 3400, 4500]
    for left in lefts:  # two of them lie where tiles meet
        yard.paste(head(80), (left, 250))
    yard.paste(head(280), (2000, 20))
    photo = photos.read_photo(saved(yard, "wide.jpg"))
    found = [photo.box(face)["x_min"] for face in photo.faces]
    assert found[0] == pytest.approx(2040, abs=30)
    assert sorted(found[1:]) == pytest.approx([left + 10 for left in lefts], abs=10)
    assert photo.problem == ""


def test_a_large_heic_is_shrunk_without_a_full_copy_and_looks_the_same(monkeypatch):
    heic = Path(__file__).parents[1] / "data" / "sideways.heic"
    plain, size = image_files.upright(heic, 48)
    monkeypatch.setattr(image_files, "_LARGE", 50)
    with heic.open("rb") as file:
        lean, lean_size = image_files.upright(file, 48)
    assert (lean.size, lean_size) == (plain.size, size)
    assert 0 < difference(lean, plain) < 3


def test_the_largest_face_comes_first():
    small = Image.new("RGB", portrait().size)
    small.paste(portrait().reduce(2))
    large, little = detector.find_faces(side_by_side(small, portrait()))
    assert little.box[2] < 0.5 < large.box[0]


@given(width=st.integers(1, 200), height=st.integers(1, 200), seed=st.integers(0, 9))
def test_noise_of_any_shape_has_no_face(width, height, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    assert detector.find_faces(Image.fromarray(pixels)) == []


@given(left=st.integers(0, 170), top=st.integers(0, 170), side=st.integers(30, 150))
def test_a_face_that_the_frame_cuts_has_a_box_inside_it(left, top, side):
    for face in detector.find_faces(portrait().crop((left, top, left + side, top + side))):
        assert 0 <= face.box[0] < face.box[2] <= 1
        assert 0 <= face.box[1] < face.box[3] <= 1
        assert face.crop.size == (112, 112)


def test_only_the_detectors_known_weights_are_read(tmp_path, monkeypatch):
    Path("data").mkdir()
    Path("data/pnet.pt").write_bytes(pickle.dumps({}))
    package = SimpleNamespace(origin=tmp_path / "__init__.py")
    monkeypatch.setattr(mtcnn_networks, "find_spec", lambda _: package)
    with pytest.raises(MuskoxError, match="was not read"):
        mtcnn_networks.load_weights.__wrapped__()


def test_the_detectors_weights_are_converted_once_and_again_if_damaged(monkeypatch):
    load, cached = mtcnn_networks.load_weights.__wrapped__, mtcnn_networks.cache_file()
    cached.parent.mkdir(parents=True)
    cached.write_bytes(b"damaged")
    Path("torch.py").write_text("raise SystemExit('a file in the working folder was run')")
    np.testing.assert_array_equal(load()["onet.pt/conv1.weight"], ONet().conv1.weight.detach())
    killed = subprocess.CompletedProcess([], -9, b"", b"")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: killed)
    assert "pnet.pt/conv1.weight" in load()
    cached.unlink()
    with pytest.raises(MuskoxError, match="it was killed"):
        load()


@pytest.mark.parametrize("angle", [0, 20])
def test_the_detector_agrees_with_the_one_that_made_released_galleries(angle):
    photo = side_by_side(portrait().rotate(angle), portrait(TINTS["Bob"])).crop((70, 40, 470, 250))
    with torch.no_grad():
        networks = [network().eval() for network in (PNet, RNet, ONet)]
        (boxes,), (marks,) = detect_face(photo, 24, *networks, (0.6, 0.7, 0.7), 0.709, "cpu")
    ours, scores, our_marks = mtcnn.detect(np.asarray(photo), 24, 1)
    assert len(ours) >= 2
    assert np.c_[ours, scores] == pytest.approx(boxes.astype(float), abs=1e-2)
    assert our_marks == pytest.approx(marks.astype(float), abs=1e-2)


def test_prepare_reports_what_it_leaves_out_and_changes_no_original(call, train):
    for name in ("Ann", "Bob"):
        for angle in range(4):
            saved(portrait(TINTS[name]).rotate(3 * angle), f"photos/{name}/{angle}.JPG")
    saved(portrait().convert("L"), "photos/Ann/0.png")
    saved(no_face(), "photos/Ann/wall.jpg")
    saved(side_by_side(portrait(), portrait()), "photos/Bob/party.jpg")
    Path("photos/Bob/cut.jpg").write_bytes(Path("photos/Bob/0.JPG").read_bytes()[:3000])
    Path("photos/.DS_Store").touch()
    before = snapshot("photos")
    said = call("prepare", "photos", "--out", "crops").out
    assert "wall.jpg: no face" in said
    assert "party.jpg: 2 faces" in said
    assert "cut.jpg: unreadable" in said
    assert "Prepared 9 of 12 photos" in said
    assert snapshot("photos") == before
    assert Image.open("crops/Ann/0.png.png").size == Image.open("crops/Ann/0.JPG.png").size
    small = {"clients": 1, "image_size": 32, "rounds": 1, "data.group_duplicates": False}
    assert train(small, data="crops").summary["classes"] == ["Ann", "Bob"]


def test_prepare_again_does_only_what_changed_and_names_stale_crops(call):
    for name in "abc":
        saved(portrait(), f"photos/Ann/{name}.png")
    call("prepare", "photos", "--out", "crops")
    kept, first = Path("crops/Ann/a.png.png").stat().st_ino, snapshot("crops")
    os.utime(saved(portrait(TINTS["Bob"]), "photos/Ann/b.png"), (1e9, 1e9))
    Path("photos/Ann/c.png").unlink()
    assert "c.png.png" in call("prepare", "photos", "--out", "crops").err
    assert Path("crops/Ann/a.png.png").stat().st_ino == kept
    assert [path.name for path, c in snapshot("crops").items() if c != first[path]] == ["b.png.png"]


def test_prepare_refuses_to_write_among_other_files(call):
    saved(portrait(), "photos/Ann/a.png")
    saved(no_face(), "walls/Ann/a.png")
    shutil.copytree("photos", "other")
    Path("link").symlink_to("photos")
    before = snapshot(".")
    for source, out, message in [
        ("photos", "photos", "overlap"),
        ("photos", "photos/crops", "overlap"),
        ("photos", "link/crops", "overlap"),
        ("photos", ".", "overlap"),
        ("photos", "other", "holds other files"),
        ("nowhere", "crops", "is not a folder"),
    ]:
        assert message in call("prepare", source, "--out", out, status=2).err
    assert snapshot(".") == before
    assert "a.png: no face" in call("prepare", "walls", "--out", "crops", status=2).err
