"""Markdown tables."""

from collections.abc import Sequence

from tabulate import tabulate


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A short row is filled with empty cells."""
    filled = [[*row, *[""] * (len(header) - len(row))] for row in rows]
    return tabulate(filled, header, "github", stralign=None, disable_numparse=True)


def mebibytes(count: int | None) -> str:
    return "" if count is None else f"{count / 2**20:,.0f}"
