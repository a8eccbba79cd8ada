"""Optional dependencies, and the line that installs a missing one."""

import json
from functools import cache
from importlib import import_module
from importlib.metadata import distribution
from importlib.util import find_spec
from typing import Any

from muskox.errors import MuskoxError

_MODULES = {
    "dicom": ("pydicom",),
    "export": ("onnx", "onnxruntime", "onnxscript"),
    "faces": ("onnxruntime", "onnx", "facenet_pytorch", "starlette", "python_multipart", "uvicorn"),
    "federation": ("starlette", "uvicorn", "httpx", "cryptography"),
    "heic": ("pi_heif",),
    "hub": ("transformers",),
    "medmnist": ("medmnist",),
    "onnx": ("onnx", "onnxruntime", "onnx2torch"),
    "parquet": ("pyarrow",),
    "privacy": ("opacus",),
    "ray": ("ray",),
    "serve": ("onnxruntime", "prometheus_client", "python_multipart", "starlette", "uvicorn"),
    "slurm": ("submitit",),
    "tensorboard": ("tensorboard",),
}


def require(extra: str) -> None:
    if missing := [name for name in _MODULES[extra] if find_spec(name) is None]:
        raise MuskoxError(
            f"This needs the '{extra}' extra, and {missing[0]} is not installed. Install it "
            f"with: {install_line(extra)}"
        )


@cache
def import_kernels(module: str) -> Any:
    """A module that needs Numba, or None where that cannot run. It takes a while, so ask late."""
    try:
        return import_module(module)
    except (ImportError, RuntimeError):  # the second, where Numba has no folder for its cache
        return None


def install_line(extra: str) -> str:
    """Names the place that muskox came from, since a bare name would be looked up on PyPI."""
    origin = json.loads(distribution("muskox").read_text("direct_url.json") or "{}")
    if "url" not in origin:
        return f"pip install '.[{extra}]', in a clone of muskox"
    if origin.get("dir_info", {}).get("editable"):
        return f"pip install --editable '{origin['url']}[{extra}]'"
    if vcs := origin.get("vcs_info"):
        # The pip that comes with Python 3.11 refuses a repository's URL that has no host.
        url = origin["url"].replace("file:///", "file://localhost/", 1)
        return f"pip install 'muskox[{extra}] @ {vcs['vcs']}+{url}@{vcs['commit_id']}'"
    return f"pip install 'muskox[{extra}] @ {origin['url']}'"
