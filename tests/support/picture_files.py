"""Writers of the picture files that Pillow cannot write."""

import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate

ENCODERS = {
    uid.JPEGLosslessSV1: lambda x, bits: imagecodecs.jpeg8_encode(
        x, lossless=True, bitspersample=bits
    ),
    uid.JPEGExtended12Bit: lambda x, bits: imagecodecs.jpeg8_encode(x, 100, bitspersample=bits),
    uid.JPEGLSLossless: lambda x, bits: imagecodecs.jpegls_encode(x),
    uid.JPEG2000Lossless: lambda x, bits: imagecodecs.jpeg2k_encode(
        x, codecformat="j2k", reversible=True, bitspersample=bits, mct=False
    ),
}


def png(path, values, bits=16, transparent=()):
    """`values` is [H,W,bands]."""

    def chunk(kind, data):
        check = struct.pack(">I", zlib.crc32(kind + data))
        return struct.pack(">I", len(data)) + kind + data + check

    def pack(row):
        every = np.unpackbits(row.astype(">u2").view(np.uint8)).reshape(-1, 16)
        return b"\0" + np.packbits(every[:, -bits:]).tobytes()

    height, width, bands = values.shape
    header = struct.pack(">IIBBBBB", width, height, bits, {1: 0, 2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    key = chunk(b"tRNS", np.array(transparent, ">u2").tobytes()) if len(transparent) else b""
    pixels = chunk(b"IDAT", zlib.compress(b"".join(pack(row.ravel()) for row in values)))
    parts = b"\x89PNG\r\n\x1a\n", chunk(b"IHDR", header), key, pixels, chunk(b"IEND", b"")
    Path(path).write_bytes(b"".join(parts))


def item(**tags):
    """A DICOM sequence of one item."""
    data = pydicom.Dataset()
    data.update(tags)
    return [data]


def dicom(path, values, kind="MONOCHROME2", bits=12, syntax=None, is_bare=False, **tags):
    """A bare file has no preamble, and does not name its transfer syntax."""
    (data,) = item(SOPClassUID=uid.SecondaryCaptureImageStorage, PatientName="Doe^Jane")
    data.set_pixel_data(np.ascontiguousarray(values), kind, bits)
    data.update(tags)
    if syntax == uid.RLELossless:
        data.compress(syntax)
    elif syntax == uid.ExplicitVRBigEndian:  # for bytes, which have no order
        data.file_meta.TransferSyntaxUID = syntax
    elif syntax:
        encode = ENCODERS.get(syntax, lambda x, bits: x.tobytes())
        data.PixelData = encapsulate([bytes(encode(np.ascontiguousarray(values), bits))])
        data["PixelData"].VR, data.file_meta.TransferSyntaxUID = "OB", syntax
    if is_bare:
        del data.file_meta
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    options = {"implicit_vr": True} if is_bare else {"enforce_file_format": True}
    data.save_as(path, **options)
