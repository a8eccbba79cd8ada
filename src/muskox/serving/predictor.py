"""A trained model that takes and gives arrays, from a run folder or from its ONNX file."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from muskox import files
from muskox.documents import Record
from muskox.errors import MuskoxError, first_line
from muskox.store.population import Population

FORMAT = 2  # a file without a window is still written as 1, which any release reads
METADATA_KEY = "muskox"
INPUT, OUTPUTS = "images", ["logits", "features"]
MAX_BYTES = 2**31 - 1  # protobuf's own limit
_REMEDY = "Give a run folder, or an ONNX file from `muskox export`, before any images."

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Predictor:
    classes: list[str]
    input_shape: tuple[int, int, int]
    fingerprint: str  # of the weights, so a run and its ONNX file share it
    run: Callable[[Floats], tuple[Floats, Floats]]
    """Float [N,C,H,W] in [0, 1] to logits and features."""
    window: tuple[float, float] | None = field(default=None, kw_only=True)
    population: Population | None = field(default=None, kw_only=True)

    def on_pixels(self, pixels: NDArray[np.uint8]) -> tuple[Floats, Floats]:
        return self.run(np.ascontiguousarray(pixels, np.float32) / np.float32(255))


class _Additions(Record):
    window: tuple[float, float] | None = None
    population: Population | None = None


def open_session(content: bytes, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Idle threads would otherwise spin, and take the cores from whatever runs next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = False  # it would keep what the largest picture needed
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    session._model_bytes = None  # a second copy of the weights, for a change of provider
    return session


def from_onnx(content: bytes, path: Path, threads: int = 0) -> Predictor:
    try:
        session = open_session(content, threads)
    except Exception as error:  # its errors share no other base
        raise MuskoxError(
            f"{path} cannot be loaded as an ONNX model ({first_line(error)}). {_REMEDY}"
        ) from error
    return of_session(session, path)


def of_session(session: Any, path: Path) -> Predictor:
    def run(x: Floats) -> tuple[Floats, Floats]:
        logits, features = session.run(OUTPUTS, {INPUT: x})
        return logits, features

    try:
        description = json.loads(session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, ""))
    except ValueError:
        description = None
    match description:
        case {"format": int(version)}:
            files.refuse_newer(path, version, FORMAT)
    match description:
        case {
            "format": int(),
            "classes": list(classes),
            "input_shape": [int(channels), int(height), int(width)],
            "fingerprint": str(fingerprint),
        }:
            with suppress(ValidationError):
                more = _Additions.model_validate(description)
                shape = (channels, height, width)
                return Predictor(classes, shape, fingerprint, run, **dict(more))
    raise MuskoxError(f"{path} has no class names or preprocessing from muskox in it. {_REMEDY}")
