"""Opening a model, from a run folder or from its ONNX file."""

from pathlib import Path

from muskox import extras
from muskox.errors import MuskoxError
from muskox.models.onnx.runtime import read_onnx
from muskox.serving.predictor import Predictor, from_onnx


def open_model(path: Path, threads: int = 0, trade: str = "0") -> Predictor:
    """`threads` is for ONNX Runtime, and 0 leaves the choice to it."""
    path = path.expanduser()
    if path.is_dir():
        from muskox.serving.torch_predictor import from_classifier
        from muskox.store.saved_model import load_model, parse_trade

        return from_classifier(load_model(path, trade=parse_trade(trade)), path)
    if not path.is_file():
        raise MuskoxError(
            f"{path} does not exist. Give a run folder, or an ONNX file from `muskox export`."
        )
    if trade != "0":
        raise MuskoxError("--trade is for a run folder. An exported file holds its own.")
    extras.require("export")
    return from_onnx(read_onnx(path), path, threads)
