"""Keeping a service's memory small. glibc keeps what was freed, and apart for each thread."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from its malloc.h
_MIB = 2**20
_REUSED = 8 * _MIB  # blocks up to this size, as a frame takes. Fresh ones would cost it 30 ms


def configure() -> None:
    """Call it before any thread starts."""
    if _GLIBC:
        _GLIBC.mallopt(_MMAP_THRESHOLD, _REUSED)
        _GLIBC.mallopt(_TRIM_THRESHOLD, 128 * _MIB)
        _GLIBC.mallopt(_ARENA_MAX, 1)


def trim() -> None:
    """Gives what is free back to the system, before work that needs all the memory."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
