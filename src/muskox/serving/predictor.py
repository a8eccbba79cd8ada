"""A trained model that takes and gives arrays, from a run folder or from its ONNX file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muskox.config.values import Window
from muskox.errors import MuskoxError
from muskox.models.onnx.runtime import INPUT, OPEN_SET, OUTPUTS, open_session
from muskox.store.export_metadata import REMEDY, ExportMetadata
from muskox.store.population import Population

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Predictor:
    classes: list[str]
    input_shape: tuple[int, int, int]
    fingerprint: str  # of the weights, so a run and its ONNX file share it
    run: Callable[..., tuple[Floats, Floats]]
    """Float [N,C,H,W] in [0, 1] to logits and features.

    With `open_set=True` the logits are calibrated, and have a last one for "none of these".
    """
    window: Window | None = field(default=None, kw_only=True)
    pad: bool = field(default=False, kw_only=True)
    population: Population | None = field(default=None, kw_only=True)
    checks_unknown: bool = field(default=False, kw_only=True)

    def run_uint8(self, pixels: NDArray[np.uint8], **options: bool) -> tuple[Floats, Floats]:
        return self.run(np.ascontiguousarray(pixels, np.float32) / np.float32(255), **options)


def from_onnx(content: bytes | Path, path: Path, threads: int = 0) -> Predictor:
    if (model := from_session(open_session(content, threads, path, REMEDY), path)) is None:
        raise MuskoxError(f"{path} {ExportMetadata.FAULT}")
    return model


def from_session(session: Any, path: Path) -> Predictor | None:
    """None for a file that muskox did not export."""
    if (metadata := ExportMetadata.from_session(session, path)) is None:
        return None
    is_whole = OPEN_SET in (each.name for each in session.get_overridable_initializers())
    temperature = metadata.population.temperature if metadata.population else 1

    def run(x: Floats, open_set: bool = False) -> tuple[Floats, Floats]:
        asked = {OPEN_SET: np.array(open_set)} if is_whole else {}
        logits, features = session.run(OUTPUTS, {INPUT: x} | asked)
        if open_set and not is_whole:  # an earlier release's file
            logits = np.pad(logits / temperature, [(0, 0), (0, 1)], constant_values=-np.inf)
        return logits, features

    return Predictor(run=run, **dict(metadata))
