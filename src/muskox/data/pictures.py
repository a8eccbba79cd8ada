"""Decoding one picture file into what a viewer shows."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from muskox.errors import MuskoxError, first_line

MAX_PIXELS = 250_000_000  # phones take 200 million
_HEIC = {".heic", ".heif"}
_SUFFIXES = ".avif .bmp .gif .jfif .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tif .tiff .webp"
SUFFIXES = {*_SUFFIXES.split(), *_HEIC}
# Pillow goes by content, not by suffix, and some of its other formats start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "PPM", "BMP", "GIF", "TIFF", "AVIF", "HEIF")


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
def _opened(path: Path) -> Iterator[Image.Image]:
    if path.suffix.lower() in _HEIC and "HEIF" not in _formats():
        raise MuskoxError(
            f"{path} is a HEIC picture, which needs the 'heic' extra. In the muskox checkout, "
            "run: pip install '.[heic]'"
        )
    try:
        with Image.open(path, formats=_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise MuskoxError(
                    f"{path} has {image.width:,} x {image.height:,} pixels, past the limit of "
                    f"{MAX_PIXELS:,}. Shrink it or remove it."
                )
            yield image
    except MuskoxError:
        raise
    except UnidentifiedImageError as error:
        raise UnreadableError("it is empty or not a picture") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise UnreadableError(first_line(error)) from error


def measure(path: Path) -> tuple[int, int]:
    """The stored height and width, from the header alone."""
    with _opened(path) as image:
        return image.height, image.width


def decode(path: Path, channels: int, size: tuple[int, int]) -> NDArray[np.uint8]:
    """uint8 [C,H,W]: upright, in sRGB, on white, and stretched to `size`."""
    with _opened(path) as stored:
        stored.draft(None, (2 * max(size),) * 2)  # JPEG can skip the detail that we would drop
        profile = stored.info.get("icc_profile")
        image = _opaque(_eight_bit(ImageOps.exif_transpose(stored)))
        image = image.resize(size[::-1], Image.Resampling.BILINEAR, reducing_gap=3)
        if profile and (transform := _to_srgb(profile, image.mode)):
            image = transform.apply(image)
        pixels = np.asarray(image.convert("L" if channels == 1 else "RGB"))
    return pixels.reshape(*size, channels).transpose(2, 0, 1)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's `convert` clips deep grey to 255 where a viewer scales it."""
    if not image.mode.startswith(("I", "F")):
        return image
    values, white = np.asarray(image), 1.0 if image.mode == "F" else 65535.0
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values are outside 0 to {white:g}, so its white is unknown")
    grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _opaque(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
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
