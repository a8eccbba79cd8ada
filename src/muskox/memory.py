"""What glibc does with freed memory: a service gives it back, and training keeps it."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -2, -3, -4, -8  # malloc.h
# A thread's heaps have 64 MiB, and stay only under a larger pad. The usual values are those that
# glibc comes to by itself, once it has freed a large block.
_KEEPING = {_TRIM_THRESHOLD: 2**31 - 1, _TOP_PAD: 2**27, _MMAP_MAX: 0}
_USUAL = {_TRIM_THRESHOLD: 2**26, _TOP_PAD: 2**17, _MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**25}
_LOADING = 2**16  # a model's passing copies would leave holes, which the heap later spreads into
SERVING = 2**23  # as a frame takes. Fresh blocks would cost it 30 ms


def _set(options: dict[int, int]) -> None:
    if _GLIBC:
        for option, value in options.items():
            _GLIBC.mallopt(option, value)


def reuse_blocks(largest: int = _LOADING) -> None:
    """Larger ones go back to the system. Call it first before any thread starts."""
    _set({_MMAP_THRESHOLD: largest, _TRIM_THRESHOLD: 16 * largest, _ARENA_MAX: 1})


@contextmanager
def keeping() -> Iterator[None]:
    """For work that needs the same blocks in each step. Fresh pages cost a ResNet a fifth more."""
    _set(_USUAL | _KEEPING)
    try:
        yield
    finally:
        _set(_USUAL)
        trim()


def trim() -> None:
    """Gives what is free back to the system, before work that needs all the memory."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
