"""A grey or RGB TIFF, by its tags. Pillow guesses at bands, and drops bits and inversions."""

import logging
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from muskox.data.decoders.windowing import Scan, Stored

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _RGB, _PREMULTIPLIED, _STRAIGHT = 0, 2, 1, 2
logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it logs what it then raises


def open_tiff(file: BinaryIO) -> Stored | None:
    """None for the kinds that are left to Pillow, such as palettes and CMYK."""
    import tifffile

    tiff = tifffile.TiffFile(file)
    page, *others = (each.aspage() for each in islice(tiff.pages, 16))
    if max(np.add(page.dataoffsets, page.databytecounts)) > tiff.filehandle.size:
        raise ValueError("it is cut short")
    # Thumbnails and the levels of a pyramid are at most half as wide.
    if page.imagedepth > 1 or any(
        p.imagewidth > 0.6 * page.imagewidth for p in others if not p.subfiletype & 5
    ):
        raise NotImplementedError("it holds several pages, which may be channels, slices or times")
    if page.photometric > _RGB or page.bitspersample < 8:
        return None
    return Stored((page.imagewidth, page.imagelength), page.dtype != np.uint8, lambda: _read(page))


def _read(page: Any) -> Scan:
    try:
        values = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # planes, H, W, samples
    except (ValueError, RuntimeError) as error:
        raise NotImplementedError(error) from error
    bands = np.moveaxis(values, 0, -1).reshape(*values.shape[1:3], -1)
    colours, extra = 3 if page.photometric == _RGB else 1, page.extrasamples[:1]
    has_alpha = bands.shape[2] > colours and extra in {(_PREMULTIPLIED,), (_STRAIGHT,)}
    if colours == 1 and bands.shape[2] > 1 + has_alpha:
        raise NotImplementedError(f"it has {bands.shape[2]} bands, and names none as a colour")
    return Scan(
        bands[..., :3] if colours == 3 else bands[..., 0],
        is_inverted=page.photometric == _WHITE_IS_ZERO,
        window=(0, 2**page.bitspersample - 1) if page.bitspersample % 8 else None,
        alpha=bands[..., colours] if has_alpha else None,
        is_premultiplied=has_alpha and extra == (_PREMULTIPLIED,),
        orientation=int(page.tags.valueof("Orientation", 1)),
        profile=page.iccprofile,
    )
