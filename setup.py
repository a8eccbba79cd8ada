"""Builds the optional CPU kernels. The rest of the packaging is in pyproject.toml."""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup

folder = Path("src/muskox/models/kernels")
builds = {"plain": []}
if platform.machine().lower() in {"x86_64", "amd64"}:
    builds |= {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mavx512dq", "-mfma"]}

# On Linux the kernels share PyTorch's OpenMP threads. Apple's compiler has no OpenMP.
openmp = ["-fopenmp"] if sys.platform == "linux" else []

setup(
    ext_modules=[
        Extension(
            f"muskox.models.kernels._kernels_{name}",
            sorted(path.as_posix() for path in folder.glob("*.c")),
            depends=[path.as_posix() for path in folder.glob("*.h")],
            extra_compile_args=["-O3", "-g0", "-ffp-contract=fast", *flags, *openmp],
            extra_link_args=openmp,
            optional=True,
        )
        for name, flags in builds.items()
    ],
)
