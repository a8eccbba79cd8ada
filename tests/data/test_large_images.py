"""Data that is too large for memory once resized, and data that is not found."""

import errno
import gc
import mmap
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from muskox import MuskoxError, files
from muskox.data import pixel_cache
from muskox.data.decoders import image_files
from muskox.data.pool import View
from muskox.data.readers.arrays import Arrays
from muskox.data.request import PLAIN
from muskox.data.sources import open_source
from tests.support.common import blobs, write_folder


def source(count=12, **shape):
    x, y = blobs(count, **shape)
    return Arrays({"x_train": x[4:], "y_train": y[4:], "x_test": x[:4], "y_test": y[:4]})


def mapped():
    """The files under the data home that this process has mapped."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line for line in lines if str(files.data_home()) in line]


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(pixel_cache, "IN_MEMORY_BYTES", 0)


@pytest.fixture(params=["arrays", "folder"])
def load(request, tmp_path, little_memory):
    if request.param == "arrays":
        return lambda: source().load(View(1, (32, 32)))
    root = write_folder(tmp_path / "pictures")
    return lambda: open_source(str(root), PLAIN).load(View(1, (32, 32)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("channels", [1, 3])
def test_mapped_pixels_are_those_held_in_memory(request, channels):
    x = torch.from_numpy(blobs(12, channels=channels)[0]).roll(-4, 0) / 255
    resized = functional.interpolate(x, (40, 23), mode="bilinear", antialias=True)
    held = source(channels=channels).load(View(3, (40, 23)))
    assert np.array_equal(held.pixels, (resized * 255).round().byte().expand(-1, 3, -1, -1))
    assert not files.data_home().exists()
    request.getfixturevalue("little_memory")
    assert source(channels=channels).load(View(3, (40, 23))).fingerprint() == held.fingerprint()
    assert files.data_home().exists()


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of mapped files")
def test_the_decoded_copy_has_no_name_and_goes_with_the_pixels(load):
    pool = load()
    assert [line.endswith("(deleted)") for line in mapped()] == [True]
    assert not list(files.data_home().rglob("*"))
    del pool
    gc.collect()
    assert not mapped()


def test_a_run_and_its_resume_each_read_a_picture_once(little_memory, train, monkeypatch):
    sizes, decode = [], image_files.decode
    monkeypatch.setattr(
        image_files, "decode", lambda f, **k: sizes.append(k["size"]) or decode(f, **k)
    )
    for rounds in (1, 2):
        train({"rounds": rounds, "image_size": 20}, data=write_folder("d"), out="run")
        assert sizes.count((20, 20)) == 24 * rounds
    assert not [path for path in files.data_home().rglob("*") if path.is_file()]


def test_a_small_disk_is_found_before_anything_is_written(monkeypatch, load):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(MuskoxError, match=r"images of 32x32 take .* Lower image_size"):
        load()
    assert not list(files.data_home().glob("*"))


def test_a_limit_on_virtual_memory_gets_a_plain_message(monkeypatch, load):
    def refuse(*_, **__):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(mmap, "mmap", refuse)
    with pytest.raises(MuskoxError, match=r"Cannot allocate memory\. Lower image_size"):
        load()


def test_a_large_folder_whose_pictures_are_all_cut_short_gets_a_plain_message(little_memory):
    for path in write_folder("d").rglob("*.png"):
        path.write_bytes(path.read_bytes()[:120])
    with pytest.raises(MuskoxError, match="No picture of 'ant' in d can be read"):
        open_source("d", PLAIN).load(View(1, (16, 16)))


LARGEST_SIZE = """
import numpy as np, torch
from muskox.data import pixel_cache, pool
from muskox.data.pool import View
from muskox.data.readers.arrays import Arrays

# Everything at a quarter of its scale, which takes a quarter of the time.
pixel_cache.IN_MEMORY_BYTES //= 4
pool._CHUNK_VALUES //= 4

def peak():
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) // 1024

x, before = np.random.default_rng(0).integers(0, 256, (130, 8, 8), dtype=np.uint8), peak()
loaded = Arrays({"x_train": x, "y_train": np.arange(130) % 2}).load(View(1, (1024, 1024)))
loaded.fingerprint()
loaded.select(np.arange(64)).hashes()
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of resident memory")
def test_many_of_the_largest_images_are_never_in_memory_at_once():
    assert int(subprocess.check_output([sys.executable, "-c", LARGEST_SIZE])) < 100


@pytest.mark.parametrize("name", ["femnist", "cinic10", "zzz"])
def test_an_unknown_data_set_says_how_to_bring_ones_own(name):
    with pytest.raises(MuskoxError, match=r"(Did you mean|choices).*CLASS/picture.*\.npz"):
        open_source(name, PLAIN)
