"""What muskox raises and warns with."""

import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches


class MuskoxError(ValueError):
    """A mistake that the user can put right. The message names the cause and the remedy."""


class MuskoxWarning(UserWarning):
    """The job went on, but its result may not mean what the user expects."""


def suggestion(typed: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them where none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    if nearest := get_close_matches(typed.casefold(), by_folded, n=1):
        return f"Did you mean '{by_folded[nearest[0]]}'?"
    return f"The choices are {some(list(by_folded.values()), 20)}."


def some(names: list[str], most: int = 5) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]).replace("\n", "\\n") + rest  # a name starts no line of its own


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def printable(text: str) -> str:
    """Spells out control characters, so that a file or class name cannot drive the terminal."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in {"Cc", "Cs"} and c != "\n" else c for c in text
    )


def one_line(text: str) -> str:
    """For a cell of a table, which a name's line break would end."""
    return "".join(ascii(c)[1:-1] if c in "\n\u2028\u2029" else c for c in printable(text))
