"""Pixels that are too many for memory lie in a mapped file, which goes when they do."""

import math
import mmap
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from muskox import files
from muskox.data.pool import Pixels
from muskox.errors import MuskoxError

IN_MEMORY_BYTES = 2**29
_SPARE_BYTES = 2**28  # the run's own files often go to the same disk


def collect(
    images: Iterable[Pixels], most: int, shape: Sequence[int], held: int = 0
) -> tuple[Pixels, Callable[[], None]]:
    """The images, which must not be written to, and a function that hands their pages back.

    A file gains nothing for images that take `held` bytes of memory already, and do not grow.
    """
    if (needed := most * math.prod(shape)) <= max(IN_MEMORY_BYTES, held):
        pixels, count = np.empty((most, *shape), np.uint8), 0
        for count, image in enumerate(images, 1):
            pixels[count - 1] = image
        return pixels[:count], lambda: None
    remedy = "Lower image_size, or set MUSKOX_DATA to a folder on a larger local disk"
    with files.writing(home := files.data_home()):
        home.mkdir(parents=True, exist_ok=True)
        if needed + _SPARE_BYTES > (free := shutil.disk_usage(home).free):
            raise MuskoxError(
                f"{most:,} images of {shape[1]}x{shape[2]} take {needed / 1e9:,.1f} GB, which is "
                f"too much for the {free / 1e9:,.1f} GB free in {home}. {remedy}."
            )
        # It has no name, so nobody else can open it, and not even a crash leaves it behind.
        with tempfile.TemporaryFile(dir=home) as file:
            file.writelines(image.tobytes() for image in images)
            file.flush()
            if not file.tell():  # an empty file cannot be mapped
                return collect((), 0, shape)
            try:  # the system would set memory aside for the whole of a writable mapping
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError as error:
                reason = f"Cannot map the pixels into memory: {error.strerror}"
                raise MuskoxError(f"{reason}. {remedy}, and lift any ulimit -v.") from error

    def release() -> None:
        """The pages stay in the system's cache, but no longer count as this process's memory."""
        if hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)

    return np.frombuffer(mapping, np.uint8).reshape(-1, *shape), release
