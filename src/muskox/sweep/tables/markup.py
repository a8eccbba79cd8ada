"""A table as Markdown and as LaTeX. Whatever comes from the user stays text in each."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

from muskox import files
from muskox.errors import printable

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
} | {character: "\\" + character for character in "&%$#_{}"}


@dataclass(frozen=True)
class Cell:
    text: str
    published: str = ""
    is_best: bool = False

    def __str__(self) -> str:
        return f"{self.text} ({self.published})" if self.published else self.text


@dataclass(frozen=True)
class TextTable:
    title: str
    heads: list[str]
    labels: int  # how many of the columns name the row
    rows: list[list[Cell]]
    notes: list[str]
    groups: tuple[str, ...] = ()  # headings that share out the columns of figures equally


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def to_markdown(table: TextTable) -> str:
    groups = [f"{group}: " for group in table.groups for _ in range(_group_width(table))]
    prefixes = [""] * (len(table.heads) - len(groups)) + groups
    heads = [prefix + head for prefix, head in zip(prefixes, table.heads, strict=True)]
    grid = _tabulate(table, heads, "pipe", _escape_markdown, "**%s**")
    notes = [f"- {_escape_markdown(note)}" for note in table.notes]
    return "\n".join([f"## {_escape_markdown(table.title)}", "", grid, "", *notes, ""])


def to_latex(table: TextTable, label: str) -> str:
    """`label` must be safe in LaTeX, as a table's name is."""
    grid = _tabulate(table, table.heads, "latex_raw", _escape_latex, r"\textbf{%s}")
    begin, head, body, end = (part.strip("\n") for part in grid.split(r"\hline"))
    notes = _escape_latex(" ".join(table.notes))
    lines = [
        r"% Needs \usepackage{booktabs, adjustbox}",
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{_escape_latex(table.title)}}}",
        rf"\label{{tab:{label}}}",
        r"\begin{adjustbox}{max width=\linewidth, max totalheight=0.75\textheight}",
        *(begin, r"\toprule", *_latex_groups(table), head, r"\midrule", body, r"\bottomrule", end),
        r"\end{adjustbox}",
        rf"\par\smallskip{{\footnotesize\raggedright {notes}\par}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _tabulate(
    table: TextTable, heads: list[str], style: str, escape: Callable[[str], str], bold: str
) -> str:
    """tabulate escapes no Markdown, and its LaTeX misses | [ * and allows no bold."""

    def show(cell: Cell) -> str:
        if not cell.is_best:
            return escape(str(cell))
        return bold % escape(cell.text) + str(cell).removeprefix(cell.text)

    return tabulate(
        [[*map(show, row)] for row in table.rows],
        [*map(escape, heads)],
        style,
        colalign=["left"] * table.labels + ["right"] * (len(heads) - table.labels),
        disable_numparse=True,
    )


def _escape_markdown(text: str) -> str:
    # An underscore inside a word, as in n_a, starts no emphasis.
    special = r"[\\`*\[\]<>|~$&]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?=\s)"
    return re.sub(special, lambda found: "\\" + found[0], one_line(text))


def _escape_latex(text: str) -> str:
    return "".join(_LATEX.get(c, c) for c in one_line(text)).replace("--", "-{}-")


def _group_width(table: TextTable) -> int:
    return (len(table.heads) - table.labels) // len(table.groups)


def _latex_groups(table: TextTable) -> Iterator[str]:
    if table.groups:
        width = _group_width(table)
        cells = [rf"\multicolumn{{{width}}}{{c}}{{{_escape_latex(g)}}}" for g in table.groups]
        yield " & ".join([""] * table.labels + cells) + r" \\"
        starts = range(table.labels + 1, len(table.heads) + 1, width)
        yield " ".join(rf"\cmidrule(lr){{{n}-{n + width - 1}}}" for n in starts)


def save(tables: Mapping[str, TextTable], folder: Path, name: str) -> None:
    """Writes NAME.md and NAME.tex. The tables come by their LaTeX labels."""
    files.write(folder / f"{name}.md", "\n".join(map(to_markdown, tables.values())))
    files.write(folder / f"{name}.tex", "\n".join(map(to_latex, tables.values(), tables)))
