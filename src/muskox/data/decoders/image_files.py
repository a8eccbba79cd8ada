"""Decoding one picture file into what a viewer shows. It needs no PyTorch."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from muskox import extras
from muskox.data.decoders import deep_colour, dicom, windowing
from muskox.data.decoders.windowing import Window
from muskox.errors import MuskoxError, first_line

MAX_PIXELS = 250_000_000  # phones take 200 million
_BAND = 256  # rows
_HEIC = {".heic", ".heif"}
_SUFFIXES = ".avif .bmp .gif .jfif .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tif .tiff .webp"
SUFFIXES = {*_SUFFIXES.split(), *_HEIC}
# Pillow goes by content, not by suffix, and some of its other formats start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "PPM", "BMP", "GIF", "TIFF", "AVIF", "HEIF")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = {turn for tag, turn in _TURNS.items() if tag > 4}


@dataclass(frozen=True)
class Limits:
    """In pixels. A plain JPEG is shrunk as it is decoded. Any other picture is decoded whole."""

    shrunk: int
    whole: int


@dataclass(frozen=True)
class Tones:
    window: Window | None = None  # without one, a deep picture spans all that its type can hold
    on_fourth_band: Callable[[], object] | None = None  # without it, that band is transparency


ROOMY = Limits(MAX_PIXELS, MAX_PIXELS)
AS_VIEWED = Tones()


class UnreadableError(Exception):
    """A damaged file, which is skipped."""


@contextmanager
def own_pixel_limit() -> Iterator[None]:
    """Lifts Pillow's limit, which is global and lower than ours."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


@cache
def _formats() -> list[str]:
    with suppress(ImportError):
        import pi_heif

        pi_heif.register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextmanager
def _open(source: Path | BinaryIO, limits: Limits = ROOMY) -> Iterator[Image.Image]:
    name = source if isinstance(source, Path) else "The picture"
    if isinstance(source, Path) and source.suffix.lower() in _HEIC and "HEIF" not in _formats():
        raise MuskoxError(
            f"{source} is a HEIC picture, which needs the 'heic' extra. Install it with: "
            + extras.install_line("heic")
        )
    with _catch_damage(), Image.open(source, formats=_formats()) as image:
        is_plain = image.format in {"JPEG", "MPO"} and not image.info.get("progressive")
        _refuse_large(name, image.size, limits.shrunk if is_plain else limits.whole)
        yield image


def _refuse_large(name: object, extent: tuple[int, int], most: int) -> None:
    if extent[0] * extent[1] > most:
        raise MuskoxError(
            f"{name} has {extent[0]:,} x {extent[1]:,} pixels, past the limit of {most:,}. Shrink "
            "it or remove it."
        )


@contextmanager
def _catch_damage() -> Iterator[None]:
    try:
        yield
    except (MuskoxError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise UnreadableError("it is empty or not a picture") from error
    except Exception as error:  # the parsers raise all kinds on damaged files
        raise UnreadableError(first_line(error)) from error


def header(path: Path) -> tuple[int, int, bool]:
    """The stored height and width, and whether it may have over 8 bits."""
    if dicom.is_dicom(path):
        with _catch_damage():
            height, width = dicom.size(path)
        _refuse_large(path, (width, height), MAX_PIXELS)
        return height, width, True
    with _open(path) as image:
        return image.height, image.width, is_deep(image) or deep_colour.is_deep_colour(image)


def measure(path: Path) -> tuple[int, int]:
    return header(path)[:2]


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def extremes(path: Path) -> tuple[Window, Window] | None:
    """A deep picture's lowest and highest value, and the window that suits it."""
    with _catch_damage():
        scan = _read_raw(path)
        if scan.values.dtype == np.uint8:
            return None
        return windowing.span(scan.values), _own_window(scan)


def decode(
    path: Path, channels: int, size: tuple[int, int], tones: Tones = AS_VIEWED
) -> NDArray[np.uint8]:
    """uint8 [C,H,W]: upright, in sRGB, on white, and stretched to `size`."""
    turn = None
    if not dicom.is_dicom(path):
        with _open(path) as stored:
            if not (tones.window and deep_colour.is_deep_colour(stored)):
                stored.draft(None, (2 * max(size),) * 2)  # JPEG can skip what we would drop
                return decode_image(stored, channels, size, tones)
            turn = _read_orientation(stored)
            if tones.on_fourth_band and _has_fourth_band(stored):
                tones.on_fourth_band()
    with _catch_damage():
        scan = _read_raw(path)
        levels = scan.values
        if levels.dtype != np.uint8:
            levels = _levels(levels, tones.window or _own_window(scan))
        image = Image.fromarray(255 - levels if scan.is_inverted else levels)
        return fit(image if turn is None else image.transpose(turn), channels, size)


def decode_image(
    image: Image.Image, channels: int, size: tuple[int, int], tones: Tones
) -> NDArray[np.uint8]:
    if tones.on_fourth_band and _has_fourth_band(image):
        tones.on_fourth_band()
        image = image.convert("RGB")
    return fit(_render(image, _turn(image), size[::-1], tones.window), channels, size)


def _read_raw(path: Path) -> dicom.Scan:
    if dicom.is_dicom(path):
        header(path)  # it holds the file to the limit
        return dicom.read(path)
    with _open(path) as image:
        is_colour = deep_colour.is_deep_colour(image)
        values = deep_colour.read(path, image.format) if is_colour else np.asarray(image)
    return dicom.Scan(values, None, is_inverted=False)


def _own_window(scan: dicom.Scan) -> Window:
    is_float = scan.values.dtype == np.float32  # a DICOM's rescaled values are float64
    return scan.window or windowing.nominal(windowing.span(scan.values), is_float=is_float)


def _levels(values: NDArray[Any], window: Window) -> NDArray[np.uint8]:
    windowing.span(values)  # it refuses NaN
    return np.rint(255 * windowing.to_unit(values, window)).astype(np.uint8)


def _has_fourth_band(image: Image.Image) -> bool:
    """Transparency is mostly all or nothing, or else even. A band of data is neither."""
    if (
        getattr(image, "tag_v2", {}).get(ExifTags.Base.SamplesPerPixel, 0) > 3
        and image.mode == "RGB"
    ):
        return True
    if image.mode != "RGBA":
        return False
    partial = image.getchannel("A").histogram()[1:-1]
    return 2 * sum(partial) > image.width * image.height and sum(map(bool, partial)) > 2


def upright(
    source: Path | BinaryIO, longest: int, limits: Limits = ROOMY
) -> tuple[Image.Image, tuple[int, int]]:
    """The picture in RGB, shrunk to at most `longest` a side; and its full width and height."""
    with _open(source, limits) as stored:
        full, shrink = stored.size, min(1, longest / max(stored.size))
        if stored.draft(None, _scale(full, shrink)) is None:
            stored.load()  # a TIFF is turned as it loads
            full = stored.size
        turn = _turn(stored)
        full = full[::-1] if turn in _SIDEWAYS else full
        return _render(stored, turn, _scale(full, shrink)).convert("RGB"), full


def fit(image: Image.Image, channels: int, size: tuple[int, int]) -> NDArray[np.uint8]:
    """uint8 [C,H,W], stretched to `size`."""
    pixels = np.asarray(_resize(image, size[::-1]).convert("L" if channels == 1 else "RGB"))
    return pixels.reshape(*size, channels).transpose(2, 0, 1)


def _scale(extent: tuple[int, int], factor: float) -> tuple[int, int]:
    return max(1, round(extent[0] * factor)), max(1, round(extent[1] * factor))


def _resize(image: Image.Image, extent: tuple[int, int]) -> Image.Image:
    return image.resize(extent, Image.Resampling.BILINEAR, reducing_gap=3)


def _render(
    stored: Image.Image,
    turn: Image.Transpose | None,
    extent: tuple[int, int],
    window: Window | None = None,
) -> Image.Image:
    """`extent` is the width and height to give."""
    profile = stored.info.get("icc_profile")
    image = _flatten_on_white(
        _to_eight_bit(stored if turn is None else stored.transpose(turn), window)
    )
    image = _resize(image, extent)
    if profile and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image


def _turn(image: Image.Image) -> Image.Transpose | None:
    """The turn that is left to make. Pillow turns a TIFF as it loads."""
    image.load()
    return _read_orientation(image)


def _read_orientation(image: Image.Image) -> Image.Transpose | None:
    """Pillow's `exif_transpose` also writes the tags back, and fails on any malformed one."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture whose tags are damaged as it is stored
        return None


def _to_eight_bit(image: Image.Image, window: Window | None) -> Image.Image:
    """Pillow's `convert` clips deep grey to 255 where a viewer scales it."""
    if not is_deep(image):
        return image
    values, white = np.asarray(image), 1.0 if image.mode == "F" else 65535.0
    if window:
        grey = _levels(values, window)
    elif 0 <= values.min() <= values.max() <= white:
        grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    else:
        raise ValueError(f"its values are outside 0 to {white:g}, so its white is unknown")
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _flatten_on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        opaque = Image.new("RGB", image.size)
        for top in range(0, image.height, _BAND):  # whole, it would take three more copies
            band = image.crop((0, top, image.width, min(image.height, top + _BAND))).convert("RGBA")
            white = Image.new("RGBA", band.size, "white")
            opaque.paste(Image.alpha_composite(white, band).convert("RGB"), (0, top))
        return opaque
    return image if image.mode in {"L", "RGB", "CMYK"} else image.convert("RGB")


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(
            io.BytesIO(profile),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
            flags=ImageCms.Flags.NOCACHE,
        )
    except ImageCms.PyCMSError:  # viewers ignore a profile that does not fit
        return None
