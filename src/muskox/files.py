"""Writing files so that a crash or a full disk leaves the old content or the new, never a mix."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from platformdirs import user_cache_path, user_state_path

from muskox.errors import MuskoxError

OWNER_ONLY = 0o600


def data_home() -> Path:
    return Path(os.environ.get("MUSKOX_DATA") or user_cache_path("muskox")).expanduser()


def state_home() -> Path:
    """For what must not be lost, as a cache may be."""
    return Path(os.environ.get("MUSKOX_DATA") or user_state_path("muskox")).expanduser()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write into a message for the user."""
    try:
        yield
    except OSError as error:
        raise MuskoxError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another "
            "place, then run the same command again. What was saved before is intact."
        ) from error


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` once the block has ended."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if private:  # before it holds anything
                scratch.unlink(missing_ok=True)
                scratch.touch(OWNER_ONLY, exist_ok=False)
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Puts the renames in a folder on the disk. Windows has no such call."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write(path: Path, content: bytes | str, *, private: bool = False) -> None:
    """A `private` file, as one with pictures or keys is, can be read by its owner alone."""
    with replacing(path, private=private) as scratch:
        # A file name that is not UTF-8 reaches us with lone surrogates in it.
        data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        scratch.write_bytes(data)


def append_line(path: Path, line: str, *, private: bool = False) -> None:
    """What a full disk or a kill left of the last line is dropped, so every line is whole."""
    flags, mode = os.O_RDWR | os.O_APPEND | os.O_CREAT, OWNER_ONLY if private else 0o666
    with writing(path), os.fdopen(os.open(path, flags, mode), "ab+", buffering=0) as file:
        file.seek(max(0, (end := file.seek(0, os.SEEK_END)) - 1))
        if file.read(1) not in (b"", b"\n"):
            file.truncate(end := path.read_bytes().rfind(b"\n") + 1)
        try:
            content = line.encode() + b"\n"
            while content:
                content = content[file.write(content) :]
        except OSError:
            file.truncate(end)
            raise
        os.fsync(file.fileno())


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def last_part(path: str) -> str:
    # Windows paths take both separators, so this also serves a run made on the other system.
    return PureWindowsPath(path).name


def occupants(folder: Path) -> list[str]:
    """What keeps a folder from counting as empty. A freshly mounted volume does count."""
    return sorted({path.name for path in folder.glob("[!.]*")} - {"lost+found"})


def refuse_newer(path: Path, version: int, supported: int) -> None:
    if version > supported:
        raise MuskoxError(
            f"{path} has format {version}, and this muskox reads up to {supported}. Upgrade muskox."
        )


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise MuskoxError(f"Cannot read {path}: {error}. Restore it from a copy.") from error
