import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from muskox import MuskoxError
from muskox.data import pictures

RAMP = np.tile(np.linspace(0, 255, 32).astype(np.uint8), (32, 1))
COLOURS = np.stack([RAMP, RAMP.T, np.full_like(RAMP, 90)], 2)
GREYS = np.stack([RAMP] * 3, 2)
DEEP = RAMP.astype(np.uint16) * 257


def shown(path):
    with pictures.own_pixel_limit():
        return pictures.decode(path, 3, (32, 32)).transpose(1, 2, 0).astype(int)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("rgba.png", Image.fromarray(COLOURS).convert("RGBA"), COLOURS),
        ("palette.png", Image.fromarray(GREYS).quantize(), GREYS),
        ("palette.gif", Image.fromarray(RAMP), GREYS),
        ("grey.png", Image.fromarray(RAMP), GREYS),
        ("grey-alpha.png", Image.fromarray(RAMP).convert("LA"), GREYS),
        ("cmyk.jpg", Image.fromarray(COLOURS).convert("CMYK"), COLOURS),
        ("deep.png", Image.fromarray(DEEP), GREYS),
        ("deep.pgm", Image.fromarray(DEEP), GREYS),
        ("deep.tif", Image.fromarray(DEEP), GREYS),
        ("float.tif", Image.fromarray(RAMP.astype(np.float32) / 255), GREYS),
        ("plain.pgm", Image.fromarray(RAMP), GREYS),
        ("photo.webp", Image.fromarray(COLOURS), COLOURS),
        ("PHOTO.JPG", Image.fromarray(COLOURS), COLOURS),
        ("large.jpg", Image.fromarray(COLOURS).resize((900, 500)), COLOURS),
    ],
)
def test_gives_the_picture_that_a_viewer_shows(tmp_path, name, image, expected):
    image.save(tmp_path / name, quality=98) if name[-3:].lower() in {"jpg", "ebp"} else image.save(
        tmp_path / name
    )
    assert np.abs(shown(tmp_path / name) - expected).mean() < 2.5


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_phone_photo_is_upright(tmp_path, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(COLOURS, turns)).resize((64, 96)).save(
        tmp_path / "a.jpg", exif=exif, quality=98
    )
    assert np.abs(shown(tmp_path / "a.jpg") - COLOURS).mean() < 2.5


def test_transparent_parts_are_white_whatever_colour_they_hide(tmp_path):
    Image.new("RGBA", (8, 8), (200, 0, 0, 0)).save(tmp_path / "a.png")
    Image.new("P", (8, 8), 0).save(tmp_path / "b.png", transparency=0)
    assert shown(tmp_path / "a.png").min() == shown(tmp_path / "b.png").min() == 255


def test_a_colour_profile_is_applied_and_a_broken_one_ignored(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    for profile, expected in ((swapped, [0, 0, 255]), (b"broken", [255, 0, 0])):
        Image.new("RGB", (8, 8), "red").save(tmp_path / "a.png", icc_profile=profile)
        assert shown(tmp_path / "a.png")[0, 0].tolist() == pytest.approx(expected, abs=3)


def test_heic_without_the_extra_names_it(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "_formats", lambda: ["JPEG"])
    (tmp_path / "a.HEIC").write_bytes(b"")
    with pytest.raises(MuskoxError, match=r"a\.HEIC.*pip install '\.\[heic\]'"):
        pictures.measure(tmp_path / "a.HEIC")


def test_a_picture_past_the_limit_is_refused_from_its_header(tmp_path):
    Image.new("L", (1, 1)).save(path := tmp_path / "huge.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">2I", 30_000, 30_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(MuskoxError, match=r"huge\.png.*250,000,000"), pictures.own_pixel_limit():
        pictures.measure(path)
    assert Image.MAX_IMAGE_PIXELS is not None


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "PPM", "BMP", "GIF", "TIFF"]), st.floats(0, 0.7))
def test_a_truncated_file_is_unreadable(tmp_path, kind, kept):
    Image.fromarray(COLOURS).save(whole := io.BytesIO(), kind)
    (path := tmp_path / "cut.png").write_bytes(whole.getvalue()[: int(kept * whole.tell())])
    with pytest.raises(pictures.UnreadableError):
        shown(path)
