"""Pictures of over 8 bits keep their contrast, in training and wherever the model goes."""

import json
import struct
import sys
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pydicom
import pytest
import tifffile
import torch
from PIL import Image

from muskox import MuskoxError, MuskoxWarning
from muskox.config import recipes
from tests.support import clinics
from tests.support.clinics import read
from tests.support.common import same, weights
from tests.support.faces_support import command

PLACE = "{label}/{patient}v{view}"
RAMP = np.arange(256).reshape(16, 16)


def only(path, **data):
    return read(Path(path).parent.parent, **data).pixels[0].numpy().astype(int)


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_deep_set_trains_to_the_weights_of_its_8_bit_copy(train, bits, suffix):
    clinics.write("plain", PLACE + suffix)
    clinics.write("deep", PLACE + suffix, bits=bits)
    assert torch.equal(read("deep").pixels, read("plain").pixels)
    if (bits, suffix) == (12, ".png"):
        assert same(weights(train(data="deep")), weights(train(data="plain")))


def test_the_window_is_the_sets_so_a_dark_picture_stays_dark():
    clinics.save("d/a/bright.png", RAMP, 12)
    clinics.save("d/a/dark.png", RAMP // 5, 12)
    assert read("d").pixels.amax((1, 2, 3)).tolist() == [255, 51]
    assert read("d", window="0,819").pixels.amax((1, 2, 3)).tolist() == [255, 255]


def test_a_site_on_another_scale_is_pointed_out():
    clinics.write("d", PLACE + ".png", {"east": 6}, bits=10)
    clinics.save("d/normal/odd.png", RAMP, 16)
    with pytest.warns(
        MuskoxWarning, match=r"18 of 19 deep pictures.*normal/odd\.png.*data\.window"
    ):
        read("d")


def wide_png(path, values):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width, bands = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    parts = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


@pytest.mark.parametrize(
    "kind", ["png", "png with alpha", "grey with alpha", "<", ">", "zlib", "lzw", "turned"]
)
def test_deep_colour_keeps_its_low_bits(kind):
    colours = np.dstack([RAMP, RAMP.T, 255 - RAMP])
    deep, alpha = np.rint(colours * 4095 / 255).astype(np.uint16), np.full((16, 16), 65535)
    Path("d/a").mkdir(parents=True)
    if kind == "grey with alpha":
        colours, deep = colours[..., :1], deep[..., :1]
    if "png" in kind or "alpha" in kind:
        wide_png("d/a/x.png", np.dstack([deep, alpha]) if "alpha" in kind else deep)
    elif kind == "turned":
        tifffile.imwrite("d/a/x.tif", np.rot90(deep), extratags=[(274, "H", 1, 6)])
    else:
        options = {"byteorder": kind} if kind in "<>" else {"compression": kind}
        tifffile.imwrite("d/a/x.tif", deep, photometric="rgb", **options)
    assert np.array_equal(only("d/a/x"), colours.transpose(2, 0, 1))


@pytest.mark.parametrize("kind", ["png", "unspecified", "unassalpha", "deep"])
def test_a_fourth_band_of_data_is_left_out_with_a_warning(kind):
    bands = np.dstack([RAMP, RAMP.T, 255 - RAMP, RAMP[::-1] // 2 + 9]).astype(np.uint8)
    Path("d/a").mkdir(parents=True)
    if kind == "png":
        Image.fromarray(bands).save("d/a/x.png")
    else:
        values = bands.astype(np.uint16) * 257 if kind == "deep" else bands
        extra = "unassalpha" if kind == "deep" else kind
        tifffile.imwrite("d/a/x.tif", values, photometric="rgb", extrasamples=[extra])
    with pytest.warns(MuskoxWarning, match="fourth band.*colours are kept"):
        assert np.array_equal(only("d/a/x"), bands[..., :3].transpose(2, 0, 1))


def dicom(path, values, kind="MONOCHROME2", bits=12, **tags):
    data = pydicom.Dataset()
    data.SOPClassUID, data.PatientName = pydicom.uid.SecondaryCaptureImageStorage, "Doe^Jane"
    data.set_pixel_data(values, kind, bits)
    data.update(tags)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path, enforce_file_format=True)


@pytest.mark.parametrize("name", ["x.dcm", "IM0001", "1.2.840.113619"])
def test_dicom_is_read_as_a_viewer_shows_it(name):
    path, deep = f"d/a/{name}", np.rint(RAMP * 4095 / 255).astype(np.uint16)
    dicom(path, deep)
    assert np.array_equal(only(path)[0], RAMP)
    dicom(path, deep, "MONOCHROME1")
    assert np.array_equal(only(path)[0], 255 - RAMP)
    dicom(path, RAMP.astype(np.uint8), bits=8)
    assert np.array_equal(only(path)[0], RAMP)
    in_units = {"RescaleSlope": 2, "RescaleIntercept": -1024}
    dicom(path, (RAMP + 432).astype(np.int16), **in_units)
    assert np.array_equal(only(path, window="-160 to 350")[0], RAMP)
    dicom(
        path,
        (RAMP + 432).astype(np.int16),
        WindowCenter=[95.5, 0],
        WindowWidth=[511, 9],
        **in_units,
    )
    assert np.array_equal(only(path)[0], RAMP)


def test_a_dicom_file_that_is_no_single_picture_is_skipped_with_its_reason():
    dicom("d/a/good.dcm", RAMP.astype(np.uint16) * 16)
    dicom("d/a/film.dcm", np.zeros((3, 16, 16), np.uint16))
    Path("d/a/cut.dcm").write_bytes(Path("d/a/good.dcm").read_bytes()[:-99])
    with pytest.warns(MuskoxWarning, match="Skipped 2 .*cut.dcm.*film.dcm .it holds 3 frames"):
        assert len(read("d").labels) == 1


def test_dicom_without_its_extra_names_the_extra(monkeypatch):
    dicom("d/a/x.dcm", RAMP.astype(np.uint16))
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(MuskoxError, match="'dicom' extra"):
        read("d")


def test_deep_arrays_are_windowed_too():
    x, y = np.stack([RAMP, RAMP.T]), np.arange(2)
    np.savez(
        "d.npz",
        x_train=np.rint(x * 4095 / 255).astype(np.uint16),
        y_train=y,
        x_test=x[:1] // 16 * 16,
        y_test=y[:1],
    )
    pixels = read("d.npz").pixels[:, 0]
    assert np.array_equal(pixels[:2], x)
    assert pixels[2].max() == 15
    np.savez("d.npz", x_train=x * 2.0 - 160, y_train=y)
    assert np.array_equal(read("d.npz", window=[-160, 350]).pixels[:, 0], x)


@pytest.mark.parametrize("typed", ["0,4095", "[0, 4095]", "0-4095", "0:4095", "0 to 4095"])
def test_a_window_as_people_type_it(typed):
    assert recipes.load(None, {"data.window": typed}).data.window == [0, 4095]
    with pytest.raises(MuskoxError, match="not a centre and a width"):
        recipes.load(None, {"data.window": "400,40"})


def test_the_window_goes_with_the_model(train, capsys):
    call = partial(command, capsys)
    clinics.write("plain", PLACE + ".png")
    clinics.write("deep", PLACE + ".png", bits=12)
    run = train(data="deep").path
    call("export", run, "--out", "m.onnx")
    about = json.loads(onnx.load("m.onnx").metadata_props[0].value)
    assert (about["format"], about["window"]) == (2, [0, 4095])
    for folder, bits in (("plain", 8), ("deep", 12)):  # on its own, it would pass for 10 bits
        clinics.save(f"dark-{folder}/x.png", RAMP // 5, bits)
    for model in (run, "m.onnx"):
        plain, deep = json.loads(call("predict", model, "dark-plain", "dark-deep", "--json").out)
        assert plain["top"] == deep["top"]
    clinics.write("later", PLACE + ".png", {"south": 12}, bits=10)
    tuned = train({"model.start": run}, data="later")
    assert json.loads((tuned.path / "run.json").read_text())["settings"]["data.window"] == [0, 4095]


def test_dicoms_own_patient_ids_are_the_groups_unless_they_were_blanked():
    for ids, groups in ((lambda n: f"P{n // 2}", 6), (lambda n: "anonymous", None)):
        for n in range(12):
            dicom(f"d/{n // 6}/IM{n}", (RAMP * 15 + n).astype(np.uint16), PatientID=ids(n))
        assert read("d").group_count == groups
