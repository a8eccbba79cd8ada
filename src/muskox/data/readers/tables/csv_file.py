"""The rows of a CSV, as spreadsheets save them."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from muskox.data.readers.folder.file_tree import MAX_FILES
from muskox.errors import MuskoxError

_DELIMITERS = ",;\t"
_SAMPLED = 50
_LONGEST_LINE = 2**22


def rows(path: Path) -> Iterator[list[str]]:
    """Those that are not empty. Bytes that are not UTF-8 come as U+FFFD, as few cells matter."""
    try:
        head = list(islice(_lines(path), _SAMPLED))
        if "\0" in "".join(head[:2]):
            raise not_utf8(path)
        reader = csv.reader(
            _lines(path), delimiter=max(_DELIMITERS, key=lambda each: _evenness(head, each))
        )
        for row in reader:
            if reader.line_num > 2 * MAX_FILES:
                raise MuskoxError(f"{path} has over {2 * MAX_FILES:,} lines, the limit.")
            if any(cells := [cell.strip() for cell in row]):
                yield cells
    except (OSError, csv.Error) as error:
        raise MuskoxError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None


def not_utf8(path: Path) -> MuskoxError:
    return MuskoxError(f"{path} is not UTF-8 text. Save it again as 'CSV UTF-8'.")


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        while line := file.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                raise MuskoxError(f"{path} has a line of over 4 MiB, the limit.")
            yield line


def _evenness(lines: list[str], delimiter: str) -> tuple[int, int]:
    """How many lines it cuts into the same number of cells, and into how many."""
    widths = Counter(len(row) for row in csv.reader(lines, delimiter=delimiter) if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))
