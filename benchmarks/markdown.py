"""Markdown tables."""

from collections.abc import Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A short row is filled with empty cells."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join([*line, *[""] * (len(header) - len(line))]) + " |" for line in lines
    )


def mebibytes(count: int | None) -> str:
    return "" if count is None else f"{count / 2**20:,.0f}"
