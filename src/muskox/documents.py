"""Typed records, and the versioned files that hold them."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from muskox import files
from muskox.errors import MuskoxError


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    def changed(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)

    def plain(self) -> dict[str, Any]:
        """As it reads back from JSON."""
        return dict(json.loads(json.dumps(self.model_dump())))


class Document(Record):
    """A record that can be a file. The file states its format, and older ones are migrated."""

    FORMAT: ClassVar[int] = 1
    FAULT: ClassVar[str] = "is not as muskox wrote it. Restore it from a copy."

    @staticmethod
    def migrated(content: dict[str, Any], version: int) -> dict[str, Any]:
        """A format that has changed names its function in `muskox.migrations` here."""
        return content

    @classmethod
    def parse(cls, content: object, path: Path) -> Self:
        if isinstance(content, dict) and isinstance(version := content.get("format"), int):
            files.refuse_newer(path, version, cls.FORMAT)
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                return cls.model_validate(cls.migrated(content, version))
        raise MuskoxError(f"{path} {cls.FAULT}")

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(files.read_json(path), path)

    @classmethod
    def read_if_there(cls, path: Path) -> Self | None:
        return cls.read(path) if path.exists() else None

    def versioned(self) -> dict[str, Any]:
        return {"format": self.FORMAT} | self.plain()

    def write(self, path: Path) -> None:
        files.write_json(path, self.versioned())


def digest(value: Any) -> str:
    """Folders and files are named by it, so it must never change for the same value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
