"""A table as Markdown and as LaTeX. Whatever comes from the user stays text in each."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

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
} | {character: "\\" + character for character in "&%$#_{}"}


@dataclass(frozen=True)
class Cell:
    text: str
    published: str = ""
    is_best: bool = False

    def __str__(self) -> str:
        return f"{self.text} ({self.published})" if self.published else self.text


@dataclass(frozen=True)
class Sheet:
    title: str
    heads: list[str]
    labels: int  # how many of the columns name the row
    rows: list[list[Cell]]
    notes: list[str]
    groups: tuple[str, ...] = ()  # headings that share out the columns of figures equally


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _markdown(text: str) -> str:
    # An underscore inside a word, as in n_a, starts no emphasis.
    special = r"[\\`*\[\]<>|~$&]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?=\s)"
    return re.sub(special, lambda found: "\\" + found[0], one_line(text))


def _shown(cell: Cell, escaped: Callable[[str], str], bold: str) -> str:
    if not cell.is_best:
        return escaped(str(cell))
    return bold % escaped(cell.text) + str(cell).removeprefix(cell.text)


def _group_width(sheet: Sheet) -> int:
    return (len(sheet.heads) - sheet.labels) // len(sheet.groups)


def markdown(sheet: Sheet) -> str:
    over = [group for group in sheet.groups for _ in range(_group_width(sheet))]
    grouped = map(": ".join, zip(over, sheet.heads[sheet.labels :], strict=False))
    heads = [*sheet.heads[: sheet.labels], *grouped] if over else sheet.heads
    rows = [list(map(_markdown, heads))]
    rows += [[_shown(cell, _markdown, "**%s**") for cell in row] for row in sheet.rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * (w - 1) + ("-" if n < sheet.labels else ":") for n, w in enumerate(widths)]
    padded = [
        [
            cell.ljust(widths[n]) if n < sheet.labels else cell.rjust(widths[n])
            for n, cell in enumerate(row)
        ]
        for row in (rows[0], rule, *rows[1:])
    ]
    table = [f"| {' | '.join(row)} |" for row in padded]
    notes = [f"- {_markdown(note)}" for note in sheet.notes]
    return "\n".join([f"## {_markdown(sheet.title)}", "", *table, "", *notes, ""])


def _latex(text: str) -> str:
    return "".join(_LATEX.get(c, c) for c in one_line(text)).replace("--", "-{}-")


def _latex_groups(sheet: Sheet) -> Iterator[str]:
    if sheet.groups:
        width = _group_width(sheet)
        cells = [rf"\multicolumn{{{width}}}{{c}}{{{_latex(group)}}}" for group in sheet.groups]
        yield " & ".join([""] * sheet.labels + cells) + r" \\"
        starts = range(sheet.labels + 1, len(sheet.heads) + 1, width)
        yield " ".join(rf"\cmidrule(lr){{{n}-{n + width - 1}}}" for n in starts)


def latex(sheet: Sheet, label: str) -> str:
    """`label` must be safe in LaTeX, as a table's name is."""

    def row(cells: Iterable[Cell]) -> str:
        return " & ".join(_shown(cell, _latex, r"\textbf{%s}") for cell in cells) + r" \\"

    columns = "l" * sheet.labels + "r" * (len(sheet.heads) - sheet.labels)
    lines = [
        r"% Needs \usepackage{booktabs, adjustbox}",
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{_latex(sheet.title)}}}",
        rf"\label{{tab:{label}}}",
        r"\begin{adjustbox}{max width=\linewidth, max totalheight=0.75\textheight}",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        *_latex_groups(sheet),
        row(map(Cell, sheet.heads)),
        r"\midrule",
        *map(row, sheet.rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{adjustbox}",
        rf"\par\smallskip{{\footnotesize\raggedright {_latex(' '.join(sheet.notes))}\par}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"
