"""Loading the C kernels that `setup.py` builds."""

import ctypes
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

_BUILDS = {"AVX512": ("avx512", "avx2", "plain"), "AVX2": ("avx2", "plain")}


@cache
def libraries() -> tuple[ctypes.CDLL, ...]:
    """The builds that this CPU can run, fastest first. An install without a compiler has none."""
    names = _BUILDS.get(torch.backends.cpu.get_cpu_capability(), ("plain",))
    specs = [find_spec(f"muskox.models.kernels._kernels_{name}") for name in names]
    found = tuple(ctypes.CDLL(spec.origin) for spec in specs if spec and spec.origin)
    for library in found:
        for kernel in ("", "winograd_", "winograd_weights_"):
            getattr(library, f"{kernel}scratch_size").restype = ctypes.c_ssize_t
    return found


def can_run(x: Tensor) -> bool:
    plain_float = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.is_cpu and plain_float and len(x) > 0 and bool(libraries())


def addresses(*tensors: Tensor | None) -> list[ctypes.c_void_p]:
    return [ctypes.c_void_p(None if t is None else t.data_ptr()) for t in tensors]
