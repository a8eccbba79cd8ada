"""A DICOM file's pixels, in the units of its modality. Of its patient, only the id is read."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muskox import extras
from muskox.data.decoders.windowing import Window
from muskox.errors import MuskoxError

_SUFFIXES = {".dcm", ".dicom", ".ima"}
_MAGIC_AT, _MAGIC = 128, b"DICM"


@dataclass(frozen=True)
class Scan:
    values: NDArray[Any]  # [H,W] or [H,W,3]
    window: Window | None  # the one that the file asks a viewer for
    is_inverted: bool  # MONOCHROME1: low values are white


def may_be(name: str) -> bool:
    """Scanners often write no suffix, or name a file by its UID."""
    _, dot, suffix = name.rpartition("/")[2].lower().rpartition(".")
    return not dot or suffix.isdigit() or f".{suffix}" in _SUFFIXES


def is_dicom(path: Path) -> bool:
    if path.suffix.lower() in _SUFFIXES:
        return True
    if may_be(path.name) and path.name.upper() != "DICOMDIR":
        with suppress(OSError), path.open("rb") as file:
            return file.read(_MAGIC_AT + len(_MAGIC))[_MAGIC_AT:] == _MAGIC
    return False


def size(path: Path) -> tuple[int, int]:
    data = _open(path, stop_before_pixels=True)
    return int(data.Rows), int(data.Columns)


def patient(path: Path) -> str | None:
    with suppress(Exception):  # what is wrong with it is said when its pixels are read
        return str(_open(path, stop_before_pixels=True).get("PatientID") or "") or None
    return None


def read(path: Path) -> Scan:
    data = _open(path)
    from pydicom.pixels.processing import apply_color_lut, apply_modality_lut

    values, kind = data.pixel_array, data.PhotometricInterpretation
    rescale = data.get("RescaleSlope") or 1, data.get("RescaleIntercept") or 0
    if kind == "PALETTE COLOR":
        colours = apply_color_lut(values, data)[..., :3]
        values = (colours >> 8 * (colours.itemsize - 1)).astype(np.uint8)
    elif rescale != (1, 0) or data.get("ModalityLUTSequence"):  # or 8 bits would become floats
        values = apply_modality_lut(values, data)
    return Scan(values, _window(data), kind == "MONOCHROME1")


def _open(path: Path, **options: Any) -> Any:
    try:
        import pydicom
    except ImportError:
        raise MuskoxError(
            f"{path} is a DICOM file, which needs the 'dicom' extra. Install it with: "
            + extras.install_line("dicom")
        ) from None
    data = pydicom.dcmread(path, **options)
    if "Rows" not in data:
        raise ValueError("it is a DICOM file without a picture")
    if (frames := int(data.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"it holds {frames:,} frames, and muskox reads single pictures")
    return data


def _window(data: Any) -> Window | None:
    if data.get("WindowCenter") is None or data.get("WindowWidth") is None:
        return None
    centre, width = (float(np.ravel(each)[0]) for each in (data.WindowCenter, data.WindowWidth))
    return (centre - width / 2, centre + width / 2 - 1) if width > 1 else None
