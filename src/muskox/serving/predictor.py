"""A trained model that takes and gives arrays, from a run folder or from its ONNX file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muskox.config.values import Window
from muskox.errors import MuskoxError
from muskox.models.onnx.runtime import open_session
from muskox.store.export_metadata import REMEDY, ExportMetadata
from muskox.store.population import Population

INPUT, OUTPUTS = "images", ["logits", "features"]

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Predictor:
    classes: list[str]
    input_shape: tuple[int, int, int]
    fingerprint: str  # of the weights, so a run and its ONNX file share it
    run: Callable[[Floats], tuple[Floats, Floats]]
    """Float [N,C,H,W] in [0, 1] to logits and features."""
    window: Window | None = field(default=None, kw_only=True)
    pad: bool = field(default=False, kw_only=True)
    population: Population | None = field(default=None, kw_only=True)

    def run_uint8(self, pixels: NDArray[np.uint8]) -> tuple[Floats, Floats]:
        return self.run(np.ascontiguousarray(pixels, np.float32) / np.float32(255))


def from_onnx(content: bytes, path: Path, threads: int = 0) -> Predictor:
    if (model := from_session(open_session(content, threads, path, REMEDY), path)) is None:
        raise MuskoxError(f"{path} {ExportMetadata.FAULT}")
    return model


def from_session(session: Any, path: Path) -> Predictor | None:
    """None for a file that muskox did not export."""

    def run(x: Floats) -> tuple[Floats, Floats]:
        logits, features = session.run(OUTPUTS, {INPUT: x})
        return logits, features

    metadata = ExportMetadata.from_session(session, path)
    return Predictor(run=run, **dict(metadata)) if metadata else None
