"""Pictures of over 8 bits keep their contrast, in training and wherever the model goes."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from muskox import MuskoxError, MuskoxWarning
from muskox.config import recipes
from muskox.config.values import OWN
from muskox.data.decoders import windowing
from muskox.data.request import PLAIN
from muskox.data.sources import open_source
from tests.support import clinics
from tests.support.clinics import read
from tests.support.common import same, weights
from tests.support.faces_support import command
from tests.support.federation_sites import SETTINGS
from tests.support.picture_files import dicom

PLACE = "{label}/{patient}v{view}"
RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_deep_set_trains_to_the_weights_of_its_8_bit_copy(train, bits, suffix):
    clinics.write("plain", PLACE + suffix)
    clinics.write("deep", PLACE + suffix, bits=bits)
    assert np.array_equal(read("deep").pixels, read("plain").pixels)
    if (bits, suffix) == (12, ".png"):
        assert same(weights(train(data="deep")), weights(train(data="plain")))


def test_the_window_is_the_sets_so_a_dark_picture_stays_dark():
    clinics.save("d/a/bright.png", RAMP, 12)
    clinics.save("d/a/dark.png", RAMP // 5, 12)
    assert read("d").pixels.max((1, 2, 3)).tolist() == [255, 51]
    assert read("d", window="0,819").pixels.max((1, 2, 3)).tolist() == [255, 255]


def test_pictures_on_two_scales_stop_the_run_until_a_window_is_chosen(train):
    clinics.write("d", PLACE + ".png", {"east": 6}, bits=10)
    clinics.save("d/normal/odd.png", RAMP, 16)
    with pytest.raises(MuskoxError, match=r"18 of 19 deep.*odd\.png.*data.window=0,1019 suits"):
        train(data="d")
    assert read("d", window="0,1019").pixels.max((1, 2, 3)).min() > 100
    with pytest.warns(MuskoxWarning, match="18 of 19 deep pictures"):
        read("d", window="0,65535")


def test_sites_of_two_depths_stop_a_simulation_and_a_federation(network, train):
    shutil.rmtree("sites")
    for site, bits in (("east", 12), ("west", 14)):
        clinics.write(f"sites/{site}", PLACE + ".png", {site: 6}, bits=bits)
    with pytest.raises(MuskoxError, match="4095 at east, and up to 16383 at west"):
        train({"clients": "auto", "data.split": "folders"}, data="sites")
    network.join("east", "west")
    with pytest.raises(MuskoxError, match="4095 at east, and up to 16383 at west"):
        network.serve(SETTINGS | {"clients": "auto"})


def test_a_federation_reads_each_sites_dicom_by_its_own_window(network):
    shutil.rmtree("sites")
    for site, bits in (("east", 12), ("west", 14)):
        window = {"WindowCenter": 2 ** (bits - 1), "WindowWidth": 2**bits}
        for n in range(20):
            values = np.roll(RAMP, n).astype(np.uint16) << (bits - 8)
            dicom(f"sites/{site}/{n % 2}/{n}.dcm", values, bits=bits, **window)
    network.join("east", "west")
    network.serve(SETTINGS | {"clients": "auto"})
    assert json.loads(Path("at-east/run.json").read_text())["settings"]["data.window"][2] == "own"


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


def test_the_windows_that_are_offered_can_be_typed_however_large():
    for n in range(3):
        clinics.save(f"d/a/{n}.png", np.roll(RAMP, n), 10)
    Image.fromarray(RAMP.astype(np.int32) << 12).save("d/a/odd.tif")
    offered = re.findall(r"data\.window=(\S+)", open_source("d", PLAIN).survey().doubt)
    windows = [recipes.load(None, {"data.window": typed}).data.window for typed in offered]
    assert windows == [[0, 1023], [0, pytest.approx(2**20, abs=9)]]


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


@pytest.mark.parametrize(("bits", "others"), [(14, 1), (16, 80)])
def test_deeper_pictures_do_not_darken_the_rest_in_silence(train, bits, others):
    clinics.write("d", PLACE + ".png", {"east": 6}, bits=12)
    for n in range(others):
        clinics.save(f"d/normal/odd{n}.png", np.roll(RAMP, n), bits)
    with pytest.raises(MuskoxError, match=r"18 of \d+ deep pictures"):
        train(data="d")


def test_a_window_that_turns_other_files_white_is_doubted():
    own = windowing.Extremes((0, 4095), (0, 4095, OWN), True, True, 3000)
    bare = windowing.Extremes((0, 65535), (0, 65535), False, True, 49000)
    found = {str(n): own if n < 8 else bare for n in range(10)}
    assert "2 of 10" in windowing.describe_flat(found, windowing.choose([*found.values()]))
