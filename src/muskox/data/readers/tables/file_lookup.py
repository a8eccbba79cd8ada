"""Finding the pictures that a cell of a table means, with or without folders and a suffix."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

from muskox.data.decoders.image_files import SUFFIXES
from muskox.data.readers.folder import file_tree
from muskox.data.readers.folder.file_tree import Listing

_SUFFIXES = {*SUFFIXES, ".dcm", ".dicom", ".ima"}
_DEEPEST = 4  # so many parts of a path are indexed
_SEVERAL = -1


class AmbiguousError(Exception):
    pass


def rows_below(listing: Listing, folder: str) -> range:
    """The rows of the pictures in a folder, at any depth."""
    if not folder:
        return range(len(listing.pictures))
    ends = (file_tree.sort_key(folder) + end for end in "\0\1")
    return range(*(bisect_left(listing.pictures, end, key=file_tree.sort_key) for end in ends))


def _split_path(path: str) -> list[str]:
    """A spreadsheet drops the zeros before a number, and Windows ignores case."""
    words = [
        w
        for w in file_tree.normalise(path).casefold().replace("\\", "/").split("/")
        if w.strip(".")
    ]
    if words and (suffix := words[-1][words[-1].rfind(".") :]) in _SUFFIXES:
        words[-1] = words[-1].removesuffix(suffix)
    return [word.lstrip("0") or "0" if word.isdecimal() else word for word in words]


class Finder:
    """One path must end in the other, so `P2/1.png` is never taken for `P1/1.png`."""

    def __init__(self, paths: Sequence[str], rows: range, folder: str = "") -> None:
        """The table lies in `folder`, which each of these paths starts with."""
        self._paths, self._rows, self._skipped = paths, rows, len(folder) + bool(folder)
        self._by_depth: dict[int, dict[str, int]] = {}
        self._deepest = max((paths[row].count("/", self._skipped) + 1 for row in rows), default=0)

    def find(self, cell: str, hints: Iterable[str] = ()) -> int | None:
        """`hints` may name the folders that the cell leaves out, as its site or patient does."""
        words = _split_path(cell)
        for depth in range(min(len(words), self._deepest), 0, -1):
            row = self._ends(depth).get("/".join(words[-depth:]))
            if row == _SEVERAL:
                return self._narrow(
                    cell, words[-depth:], [h for t in hints for h in _split_path(t)]
                )
            if row is not None and depth in (len(words), len(self._own(row))):
                return row
        return None

    def _narrow(self, cell: str, words: list[str], hints: list[str]) -> int:
        ends = [words]
        while ends and len(ends[0]) < min(self._deepest, _DEEPEST):
            index = self._ends(len(ends[0]) + 1)
            longer = ([hint, *end] for end in ends for hint in dict.fromkeys(hints))
            ends = [end for end in longer if "/".join(end) in index]
            if len(ends) == 1 and (row := index["/".join(ends[0])]) != _SEVERAL:
                return row
        # The cell may be a whole path, to one of a.png and a.jpg, or to a.png beside b/a.png.
        if (exact := self._ends(0).get(cell.casefold().replace("\\", "/"), _SEVERAL)) != _SEVERAL:
            return exact
        raise AmbiguousError

    def _own(self, row: int) -> list[str]:
        return _split_path(self._paths[row][self._skipped :])

    def _ends(self, depth: int) -> dict[str, int]:
        """The paths by their last parts, or whole for 0. Each index is built when first needed."""
        if depth not in self._by_depth:
            index = self._by_depth[depth] = {}
            for row in self._rows:
                if not depth:
                    key = file_tree.normalise(self._paths[row][self._skipped :]).casefold()
                elif len(words := self._own(row)) >= depth:
                    key = "/".join(words[-depth:])
                else:
                    continue
                index[key] = _SEVERAL if key in index else row
        return self._by_depth[depth]
