"""Opening a model, from a run folder or from its ONNX file."""

from pathlib import Path

from muskox import extras
from muskox.errors import MuskoxError
from muskox.serving.predictor import MAX_BYTES, Predictor, from_onnx


def open_model(path: Path, threads: int = 0) -> Predictor:
    """`threads` is for ONNX Runtime, and 0 leaves the choice to it."""
    path = path.expanduser()
    if path.is_dir():
        from muskox.serving.torch_predictor import as_model
        from muskox.store.saved_model import load_model

        return as_model(load_model(path), path)
    if not path.is_file():
        raise MuskoxError(
            f"{path} does not exist. Give a run folder, or an ONNX file from `muskox export`."
        )
    extras.require("export")
    return from_onnx(read_onnx(path), path, threads)


def read_onnx(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise MuskoxError(
            f"{path} is past ONNX's limit of 2 GiB. Give a file from `muskox export`."
        )
    try:
        return path.read_bytes()
    except OSError as error:
        raise MuskoxError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
