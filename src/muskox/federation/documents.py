"""Reading the federation's own small files, each of which states its format."""

from pathlib import Path
from typing import Any

from muskox import files
from muskox.errors import MuskoxError

FORMAT = 1


def fields(content: object, path: Path, kind: str, **expected: type) -> dict[str, Any]:
    """The file's content, once it is known to have these fields. `kind` says what it should be."""
    if isinstance(content, dict) and isinstance(content.get("format"), int):
        files.refuse_newer(path, content["format"], FORMAT)
        if all(isinstance(content.get(name), wanted) for name, wanted in expected.items()):
            return content
    raise MuskoxError(f"{path} is not {kind}")
