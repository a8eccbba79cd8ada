"""Opening a model, from a run folder or from its ONNX file."""

from dataclasses import replace
from pathlib import Path

from muskox import extras
from muskox.errors import MuskoxError
from muskox.serving.predictor import Predictor, from_onnx


def open_model(
    path: Path, threads: int = 0, trade: str = "0", *, always_answer: bool = False
) -> Predictor:
    """`threads` is for ONNX Runtime, and 0 leaves the choice to it."""
    path = path.expanduser()
    if path.is_dir():
        from muskox.serving.whole_model import WholeModel
        from muskox.store.run_folder import RunFolder
        from muskox.store.saved_model import parse_trade

        folder = RunFolder.existing(path)
        return WholeModel(folder, parse_trade(trade), always_answer=always_answer).as_predictor()
    if not path.is_file():
        raise MuskoxError(
            f"{path} does not exist. Give a run folder, or an ONNX file from `muskox export`."
        )
    if trade != "0":
        raise MuskoxError("--trade is for a run folder. An exported file holds its own.")
    extras.require("export")
    model = from_onnx(path, path, threads)
    return replace(model, checks_unknown=False) if always_answer else model
