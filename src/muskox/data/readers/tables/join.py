"""The tables of a folder, joined into one that has a row for each picture."""

import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import groupby
from pathlib import Path

import numpy as np

from muskox.config.values import ROLES
from muskox.data import class_names
from muskox.data.pool import Indices
from muskox.data.readers.folder.file_tree import ANY_TABLES, NAMED_FOR_LABELS, Listing
from muskox.data.readers.folder.index import Index
from muskox.data.readers.tables import columns, file_lookup, table_files
from muskox.data.readers.tables.table import Table
from muskox.data.request import OpenQuestion, Request
from muskox.data.texts import Texts, convert, list_names
from muskox.errors import MuskoxError, counted, some

_MOST_TABLES = 1000
_NOT_LABELS = re.compile("(?i)submission|predict|boxes|bbox")
_REMEDY = "If it holds no labels, set data.labels=none, or name the table that does."


def open_tables(listing: Listing, request: Request) -> tuple[list[Table], list[Path]]:
    """The one in `data.labels` first, and those of patients last. And what may hold labels too."""
    root, named, tables = listing.root, Path(request.labels), list[Table]()
    paths, notes = listing.find_texts()
    paths = [path for path in paths if not path.with_name("run.json").exists()]  # muskox's own
    aside = {path for path in paths if _NOT_LABELS.search(str(path.relative_to(root)))}
    paths = [path for path in paths if path not in aside]
    if request.labels not in {"auto", "none", str(root.resolve())}:
        paths = [named, *(path for path in paths[:_MOST_TABLES] if path.resolve() != named)]
    elif len(paths := paths * (request.labels != "none")) > _MOST_TABLES:
        raise MuskoxError(f"{root} holds over {_MOST_TABLES:,} tables. Name one in data.labels.")
    find_below = cache(partial(file_lookup.find_below, listing))
    every = partial(find_below, root)
    for path in paths:
        try:
            for sheet, rows in groupby(table_files.read_sheets(path), lambda pair: pair[0]):
                cells = (row for _, row in rows)
                tables.append(Table(path, sheet, cells, find_below(path.parent), request))
        except MuskoxError as error:
            is_table = path.name.lower().endswith(ANY_TABLES) or NAMED_FOR_LABELS.search(path.name)
            if path == named or (request.labels == "auto" and (is_table or _lists(path, every()))):
                raise MuskoxError(f"{error} {_REMEDY}") from None
    headers = dict.fromkeys(h for table in tables for h in (*table.headers, *table.cells))
    columns.check_named(headers, request, some([table.path.name for table in tables]) or root)
    unread = [p for p in sorted(aside) if "submission" not in p.name and _lists(p, every())]
    empty = {*paths} - {table.path for table in tables}
    unread += [path for path in sorted(empty) if NAMED_FOR_LABELS.search(path.name)]
    above = [p for p in root.parent.glob("*.?sv") if NAMED_FOR_LABELS.search(p.name) and not tables]
    unread += [path for path in sorted(above) if _lists(path, every())]
    unread += notes * (2 * len(notes) > len(listing.pictures))
    return sorted(tables, key=lambda table: not table.keys), unread


def _lists(path: Path, pictures: file_lookup.Finder) -> bool:
    """Whether many pictures' names are in a file that is no table, such as COCO's."""
    with suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        cells = {*re.split(r"""["'<>,;|:=\x00-\x1f\ufffd]""", file.read(2**20))}
        words = cells.union(*map(str.split, cells), (c.rpartition("/")[2] for c in cells))
        found = {word for word in words if not word.isdecimal() and pictures.find(word) is not None}
        return len(found) >= min(10, len(pictures.paths) / 2)
    return False


class Joined:
    def __init__(self, index: Index, tables: list[Table], request: Request) -> None:
        self._index, self._request, count = index, request, len(index.labels)
        self.columns: dict[str, Texts] = {}
        self.owners: dict[str, dict[Table, Indices]] = {}  # with the pictures that each names
        self.parts, self.order = np.full(count, -1), np.zeros(0, np.int64)
        self._clashes: dict[str, tuple[str, bool]] = {}  # and whether between two tables
        self._used, self._spellings = set[Path](), dict[str, str]()
        self.lists: list[Path] = []  # they pick some pictures out, and do not say why
        is_named = any(str(table.path) == request.labels for table in tables)
        for table in tables:
            key, rows, pictures = self._match(table)
            if not len(rows):
                continue
            self._used.add(table.path)
            self.order = np.concatenate([self.order, pictures])
            if table.part is not None:  # a picture that is in two parts is never trained on
                np.maximum.at(self.parts, pictures, table.part)
                index.sources += [f"a part from {table.path.name}"]
            kept = [h for r in ("site", "part", "group") for h in self.find(r, 3, table.cells)]
            is_some = table.part is None and 2 * len(pictures) <= len(table.files.paths)
            self.lists += [table.path] * (is_some and not kept)
            may_label = not is_named or str(table.path) == request.labels
            for header, cells in table.cells.items():
                if header in kept or (may_label and header != key):
                    self._add(header, table, pictures, columns.spell_parts(header, cells)[rows])
        for table in tables:
            table.files.indexes.clear()  # they are large, and the matches are kept
            if table.path not in self._used and self._is_left_over(table):
                cause = f"No column of {table.path} names pictures such as {table.files.paths[0]}."
                keys = [request.naming("file", header) for header in table.numbered]
                raise OpenQuestion(cause, keys + self.list_ways_on(), must_ask=True)

    def _is_left_over(self, table: Table) -> bool:
        """For one that gave nothing. A list of the classes is short, and is not missed."""
        if self._request.labels != "auto":
            return self._request.labels == str(table.path)
        has_labels = NAMED_FOR_LABELS.search(table.path.name) or table.find(table.cells, "label")
        is_long = 2 * table.length > max(2, len(table.files.paths))
        has_files = (table.keys or table.numbered) and table.path.name.lower().endswith(ANY_TABLES)
        return bool(has_files or (has_labels and is_long)) or _lists(table.path, table.files)

    def _match(self, table: Table) -> tuple[str, Indices, Indices]:
        """The column that names pictures, and pairs of a row and a picture."""
        request, named = self._request, self.find("file", 1, table.cells)
        if len(keys := (named[:1] if request.names("file") else []) or table.keys) > 1:
            cause = f"Several columns of {table.path} name pictures."
            raise OpenQuestion(cause, [request.naming("file", key) for key in keys])
        if not keys or not len(table.match(keys[0], table.files)[0]):
            return self._match_patients(table)
        rows, places = table.match(key := keys[0], table.files)
        if lost := [*np.delete(table.cells[key], rows)]:
            text = f"{counted(len(lost), 'row')} of {table.path.name} without a file: {some(lost)}."
            if key not in named and len(places) < len(table.files.paths) and lost[0].isdecimal():
                cause = f"The column {key} may only number the rows, since it leaves {text}"
                raise OpenQuestion(cause, [request.naming("file", key)], must_ask=True)
            self._index.warnings.append(f"Left out {text}")
        return key, rows, places + table.files.first

    def _match_patients(self, table: Table) -> tuple[str, Indices, Indices]:
        """A row may name a folder, or a patient whose pictures another table names."""
        named, taken = self.find("group", 1, table.cells), table.find(table.cells, *ROLES[1:])
        # A row for each class folder, with a name of its own, says nothing about the pictures.
        if named or any(len({*cells}) < len(cells) for cells in table.cells.values()):
            ids = [self.columns[header] for header in self.find("group")[:1] if named]
            finder, owned = file_lookup.find_owners(self._index.listing, ids)
            for key in named or [header for header in table.cells if header not in taken]:
                rows, places = table.match(key, finder)
                if len(rows) > (0 if named else table.length / 2):
                    pictures = [owned[place] for place in places]
                    return key, rows.repeat([*map(len, pictures)]), np.concatenate(pictures)
        return "", self.order[:0], self.order[:0]

    def _add(self, header: str, table: Table, pictures: Indices, values: Texts) -> None:
        header = self._spellings.setdefault(columns.normalise(header), header)
        column = self.columns.setdefault(header, np.full(len(self.parts), "", object))
        self.owners.setdefault(header, {})[table] = pictures
        pictures, values = pictures[values != ""], values[values != ""]
        before = column[pictures]
        column[pictures] = np.where(before == "", values, before)
        for at in np.flatnonzero(column[pictures] != values):
            first, name = column[pictures[at]], self._index.list_pictures(pictures[at : at + 1])
            if class_names.fold_case(first) != class_names.fold_case(values[at]):
                text = f"{name} has '{first}' and '{values[at]}' as its {header}."
                self._clashes[header] = text, bool(before[at])
                break

    def list_ways_on(self) -> list[Request]:
        """With what the tables give, though something is left over; or without the tables."""
        own = min(self._used) if len(self._used) == 1 else self._index.listing.root
        return [self._request.changed(labels=x) for x in [*[str(own)] * bool(self._used), "none"]]

    def find(self, role: str, tiers: int = 1, among: Collection[str] | None = None) -> list[str]:
        return columns.find(role, self.columns if among is None else among, self._request, tiers)

    def take(self, role: str, headers: list[str]) -> Texts:
        """Columns of different headers give one role only if they do so for different pictures."""
        found, request = np.full(len(self.parts), "", object), self._request
        for header in headers:
            given, tables = self.columns[header] != "", self.owners[header]
            if (found[given] != "").any():
                cause = f"The columns {some(headers)} could each be the {role}."
                raise OpenQuestion(cause, [request.naming(role, each) for each in headers])
            found[given] = self.columns[header][given]
            cause, is_between = self._clashes.get(header, ("", False))
            if cause and is_between and role == "label" and request.labels == "auto":
                raise OpenQuestion(cause, [request.changed(labels=str(t.path)) for t in tables])
            names = some([*dict.fromkeys(table.path.name for table in tables)])
            if cause and role != "group":
                raise MuskoxError(f"In {names}, {cause} An image has one {role} here: keep one.")
            self._index.sources.append(f"the {role} from '{header}' in {names}")
        return found

    def take_parts(self, by_folder: Indices) -> Indices:
        """From a column, or else a table's name or the folders, whichever holds a picture out."""
        names = {*(stated := self.take("part", headers := self._parts))} - {""}
        known = {name: columns.parse_part(name, names) for name in names}
        if odd := sorted(name for name in names if known[name] is None):
            raise MuskoxError(
                f"The column {headers[0]} has the part '{odd[0]}'. Write train, val or test, or "
                "pass over that column with data.columns=part=none."
            )
        parts = np.where(self.parts <= 0, by_folder, self.parts)
        return np.where(stated == "", parts, convert(stated, lambda n: known.get(n, 0), np.int64))

    @cached_property
    def _parts(self) -> list[str]:
        """Cells that all name parts need no header. A part or a set may also be of the body."""
        if self._request.names("part"):
            return self.find("part")
        found, headed = [], self.find("part")
        for header, cells in self.columns.items():
            names = list_names(cells)[:20]
            parts = {columns.parse_part(name, names) for name in names}
            is_clear = header.lower() not in {"part", "set"} or parts - {None}
            if (header in headed and is_clear) or (len(parts) > 1 and None not in parts):
                found.append(header)
        return found

    def list_spare(self) -> list[str]:
        """The columns that have no role."""
        taken = [*self.find("label"), *self.find("site"), *self.find("group", 3)]
        return [header for header in self.columns if header not in taken + self._parts]

    def keep_repeating(self, headers: list[str]) -> list[str]:
        """The columns with few enough values to be classes."""
        counts = {header: Counter(filter(None, self.columns[header])) for header in headers}
        return [h for h, count in counts.items() if 1 < len(count) <= max(3, count.total() / 2)]
