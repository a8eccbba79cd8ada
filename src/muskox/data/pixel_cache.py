"""Pixels that are too many for memory, in a file that is mapped and read a batch at a time."""

import math
import mmap
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from muskox import files
from muskox.errors import MuskoxError
from muskox.events import note

IN_MEMORY_BYTES = 2**29
_SPARE_BYTES = 2**28  # the run's own files often go to the same disk


def path_for(key: str) -> Path:
    return files.data_home() / "decoded" / key


def is_complete(path: Path, count: int, shape: Sequence[int]) -> bool:
    return path.exists() and path.stat().st_size == count * math.prod(shape)


@contextmanager
def open_for_writing(path: Path, count: int, shape: Sequence[int]) -> Iterator[BinaryIO]:
    """Yields the file to write up to `count` images to, once it is known that they fit."""
    needed = count * math.prod(shape)
    with files.replacing(path, private=True) as scratch:
        free = shutil.disk_usage(path.parent).free
        if needed + _SPARE_BYTES > free:
            raise MuskoxError(
                f"{count:,} images of {shape[1]}x{shape[2]} take {_gigabytes(needed)}, which is "
                f"too much for the {_gigabytes(free)} free in {path.parent}. Lower image_size, "
                "free some space, or set MUSKOX_DATA to a folder on a larger disk."
            )
        note(
            f"Keeping {_gigabytes(needed)} of pixels in {path}. "
            "It is safe to delete after training."
        )
        with scratch.open("wb") as file:
            yield file


def map_pixels(path: Path, shape: Sequence[int]) -> tuple[Tensor, Callable[[], None]]:
    """The images, which must not be written to, and a function that hands their pages back."""
    try:
        with path.open("rb") as file:
            # The system would set memory aside for the whole of a writable mapping.
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise MuskoxError(
            f"Cannot map {path} into memory: {error.strerror}. Lower image_size, lift any limit "
            "on virtual memory (ulimit -v), or set MUSKOX_DATA to a folder on a local disk."
        ) from error

    def release() -> None:
        """The pages stay in the system's cache, but no longer count as this process's memory."""
        if hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(np.frombuffer(mapping, np.uint8).reshape(-1, *shape)), release


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
