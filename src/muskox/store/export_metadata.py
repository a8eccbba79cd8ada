"""What `muskox export` records in its ONNX file beside the graph. It needs no PyTorch."""

import json
from pathlib import Path
from typing import Any, Self

from muskox.config.values import Window
from muskox.documents import Document
from muskox.store.population import Population

KEY = "muskox"  # among the file's metadata
REMEDY = "Give a run folder, or an ONNX file from `muskox export`, before any images."


class ExportMetadata(Document):
    FORMAT = 3  # a file is written in the lowest format that holds its window and padding
    FAULT = f"has no class names or preprocessing from muskox in it. {REMEDY}"

    classes: list[str]
    input_shape: tuple[int, int, int]
    fingerprint: str
    window: Window | None = None
    pad: bool = False
    population: Population | None = None
    checks_unknown: bool = False

    @classmethod
    def from_session(cls, session: Any, path: Path) -> Self | None:
        """None for a file that muskox did not write."""
        if (text := session.get_modelmeta().custom_metadata_map.get(KEY)) is None:
            return None
        try:
            content = json.loads(text)
        except ValueError:
            content = None
        return cls.parse(content, path)
