"""Reading a TOML file that a person wrote."""

import re
import tomllib
from pathlib import Path
from typing import Any

from muskox.errors import MuskoxError

MAX_FILE_BYTES = 1_000_000
MAX_KEY_PARTS = 200  # the parser's time and memory grow with the square of this

_LONG_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_KEY_PARTS}}}"""
)
_QUOTING = (
    'Names and fractions need straight quotes, as in eps = "8/255", and a Windows path needs '
    "single quotes."
)


def read_toml(path: Path) -> dict[str, Any]:
    text = _text(path)
    if _LONG_KEY.search(text):
        raise MuskoxError(f"{path} has a key past the limit of {MAX_KEY_PARTS} parts.")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise MuskoxError(f"{path} is not valid TOML: it is nested too deeply.") from None
    except ValueError as error:
        place = re.search(r"\(at line (\d+),", str(error))
        # Escaped, so that curly quotes and invisible characters show.
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        raise MuskoxError(
            f"{path} is not valid TOML: {error}, in {line.rstrip()[:120]!a}. {_QUOTING}"
        ) from None


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise MuskoxError(f"{path} is past the limit of 1 MB for a settings file.")
        if not content.strip():  # as a failed `muskox presets NAME > FILE` leaves it
            raise MuskoxError(f"{path} is empty. Start it with: muskox presets NAME > {path.name}")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise MuskoxError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise MuskoxError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
