"""One CSV that gives pictures their labels, and perhaps their sites, parts and groups."""

import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

from muskox.data.class_names import ONE_LABEL, fold_case
from muskox.data.images import Part
from muskox.data.readers.folder.file_tree import Listing
from muskox.data.readers.folder.index import Index
from muskox.data.readers.tables import columns, csv_file, file_lookup
from muskox.data.readers.tables.file_lookup import AmbiguousError, Finder
from muskox.data.request import Request
from muskox.errors import MuskoxError, counted, some
from muskox.events import warn

_SAMPLED, _TITLE_ROWS, _MOST_COLUMNS = 2000, 20, 2000
_BLANK = {"", "na", "nan", "n/a", "#n/a", "null"}
_HINTS = ("group", "site", "part", "label")


@dataclass
class Missing:
    """Rows that gave no picture a label. The first few are named."""

    count: int = 0
    names: list[str] = field(default_factory=list)

    def add(self, name: str) -> None:
        self.count += 1
        self.names += [name] * (self.count <= 5)

    def __str__(self) -> str:
        return ", ".join(self.names) + ", and more" * (self.count > len(self.names))


class LabelTable:
    def __init__(self, path: Path, listing: Listing, request: Request) -> None:
        self.path, self._listing, self._request = path, listing, request
        is_inside = path.is_relative_to(listing.root)
        folder = "/".join(path.relative_to(listing.root).parts[:-1]) if is_inside else ""
        self._folder = folder if file_lookup.rows_below(listing, folder) else ""
        self._scope = file_lookup.rows_below(listing, self._folder)
        self._files = Finder(listing.pictures, self._scope, self._folder)
        head = list(islice(csv_file.rows(path), _SAMPLED))
        self._start, self.headers = self._find_header(head)
        self._sample = [self._pad(row) for row in head[self._start :]]
        self.key, self.names_folders = self._find_key()

    def _find_header(self, head: list[list[str]]) -> tuple[int, list[str]]:
        """How many rows come before the data, and the headers. A table may have none."""
        width = min(_MOST_COLUMNS, max(map(len, head), default=0))
        lengths = [max(n for n, cell in enumerate(row, 1) if cell) for row in head]
        usual = Counter(lengths).most_common(1)[0][0] if head else 0
        above = []  # the rows before the first that names a picture, less any short title
        for number, row in enumerate(head[:_TITLE_ROWS]):
            if any(self._finds(self._files, c) for c in row[:width] if not c.isdecimal()):
                break
            above += [number] * (lengths[number] >= usual and sum(map(bool, row)) >= min(2, usual))
        known = {n: sum(columns.is_known(c, self._request) for c in head[n][:width]) for n in above}
        if not above:
            start = next((n for n, length in enumerate(lengths) if length >= usual), 0)
            return start, [f"column {n + 1}" for n in range(width)]
        number = max(reversed(above), key=known.__getitem__) if any(known.values()) else above[0]
        return number + 1, (head[number] + [""] * width)[:width]

    def _pad(self, row: list[str]) -> list[str]:
        return row + [""] * (len(self.headers) - len(row))

    @staticmethod
    def _finds(among: Finder, cell: str) -> bool:
        try:
            return among.find(cell) is not None
        except AmbiguousError:
            return True

    @cached_property
    def _folders(self) -> tuple[list[str], Finder]:
        """For a table with a row for each patient's folder."""
        found, paths = set(), self._listing.pictures
        for row in self._scope:
            folder = paths[row].rpartition("/")[0]
            while len(folder) > len(self._folder) and folder not in found:
                found.add(folder)
                folder = folder.rpartition("/")[0]
        folders = sorted(found)
        return folders, Finder(folders, range(len(folders)), self._folder)

    def _find_key(self) -> tuple[int | None, bool]:
        """The column that names pictures, or else folders, going by what it holds."""
        asked = dict(each.split("=", 1) for each in self._request.columns).get("file", "")
        usable = [n for n, header in enumerate(self.headers) if header]
        usable = [
            n for n in usable if columns.normalise(self.headers[n]) == columns.normalise(asked)
        ] or [n for n in usable if n not in columns.candidates("label", self.headers)[:1]]
        likely = {n: -at for at, n in enumerate(columns.candidates("file", self.headers))}
        for of_folders in (False, True):
            among = self._folders[1] if of_folders else self._files
            cells = {n: {row[n] for row in self._sample} for n in usable}
            hits = {n: [c for c in cells[n] if self._finds(among, c)] for n in usable}
            # A column of ages also finds 54.png, but not as many, and a name goes before a number.
            ranks = {
                n: (
                    not all(map(str.isdecimal, found)) and not of_folders,
                    likely.get(n, -99),
                    len(found),
                )
                for n, found in hits.items()
                if found and not (of_folders and n in columns.candidates("site", self.headers))
            }
            if ranks:
                return max(ranks, key=lambda n: ranks[n]), of_folders
        return None, False

    @cached_property
    def roles(self) -> dict[str, int]:
        assert self.key is not None
        found = columns.assign_roles(self.headers, self._request, self.path) | {"file": self.key}
        plains = [*map(columns.normalise, self.headers)]
        is_place = "label" in found and plains[found["label"]] == "y" and "x" in plains
        if found.get("label") == self.key or (is_place and not self._is_named("label")):
            del found["label"]
        if "part" in found and not any(
            self._part(row[found["part"]]) is not None for row in self._sample
        ):
            refusal = self._unknown_part(self._sample[0][found["part"]])
            if self._is_named("part"):
                raise refusal
            if plains[found.pop("part")] not in {"part", "set"}:  # those may be of the body
                warn(f"{refusal} Until then, that column is passed over.")
        return found

    def _is_named(self, role: str) -> bool:
        return any(each.startswith(f"{role}=") for each in self._request.columns)

    @property
    def label_headers(self) -> list[str]:
        chosen = [self.roles["label"]] if "label" in self.roles else self.spare
        return [columns.normalise(self.headers[n]) for n in chosen]

    def other_folders(self) -> set[str]:
        """The outer folders of its pictures, unless the table's labels or sites name them."""
        roles = [role for role in ("label", "site") if role in self.roles]
        named = {fold_case(row[self.roles[role]]) for row in self._sample for role in roles}
        paths = (self._listing.pictures[row][len(self._folder) :] for row in self._scope)
        inner = (path.strip("/").split("/")[:-1] for path in paths)
        tops = {next((f for f in each if columns.parse_part(f) is None), "") for each in inner} - {
            ""
        }
        return set() if named & {*map(fold_case, tops)} else tops

    def likely_groups(self) -> str | None:
        """A spare column whose many values each come several times, and with one label."""
        for column in self.spare if "label" in self.roles else ():
            labels: dict[str, list[str]] = {}
            for row in self._sample:
                labels.setdefault(row[column], []).append(row[self.roles["label"]])
            shared = [each for value, each in labels.items() if value and len(each) > 1]
            is_many = len(shared) >= max(10, 2 * len({each[0] for each in shared}))
            if is_many and sum(len(set(each)) == 1 for each in shared) >= 0.9 * len(shared):
                return self.headers[column]
        return None

    def give_part(self, index: Index) -> None:
        """For a list such as test.csv, which has no labels."""
        part = columns.parse_part(self.path.stem)
        assert self.key is not None
        assert part is not None
        for row in map(self._pad, islice(csv_file.rows(self.path), self._start, None)):
            index.parts[list(self._pictures({"file": self._text(row[self.key])}, part))] = part

    @cached_property
    def spare(self) -> list[int]:
        """The columns that have no role."""
        return [n for n, name in enumerate(self.headers) if name and n not in self.roles.values()]

    @cached_property
    def one_hot(self) -> list[int]:
        """A column for each class, where there is no other."""
        marks = {row[n] for row in self._sample for n in self.spare}
        is_so = len(self.spare) > 1 and marks <= {"0", "1", "0.0", "1.0", ""}
        return self.spare if is_so and "label" not in self.roles else []

    @property
    def names_most(self) -> bool:
        """A few of any numbers are names of pictures by chance."""
        assert self.key is not None
        found = sum(self._finds(self._files, row[self.key]) for row in self._sample)
        return self.names_folders or 2 * found >= min(len(self._scope), _SAMPLED)

    @property
    def describes_classes(self) -> bool:
        """It has a row for each class folder, and so says nothing that the folders do not."""
        if not self.names_folders or "label" not in self.roles:
            return self.names_folders and not self.one_hot and "group" not in self.roles
        return len({row[self.roles["label"]] for row in self._sample}) == len(self._sample)

    def fill(self, index: Index, fileless: Missing) -> None:
        roles = self.roles
        if "label" not in roles and not self.one_hot:
            roles["label"] = self.spare[0]
        own_part = columns.parse_part(self.path.stem)
        for row in map(self._pad, islice(csv_file.rows(self.path), self._start, None)):
            cells = {role: self._text(row[column]) for role, column in roles.items()}
            label = self._label(row, cells)
            part = self._part(cells["part"]) if cells.get("part") else own_part
            if cells.get("part") and part is None:
                raise self._unknown_part(cells["part"])
            pictures = list(self._pictures(cells, part))
            if not pictures:
                fileless.add(cells["file"] or f"one with the label {label}")
            if label is None:
                continue
            for picture in pictures:
                if fold_case(index.labels[picture] or label) != fold_case(label):
                    raise MuskoxError(
                        f"{self.path} gives {cells['file']} the labels '{index.labels[picture]}' "
                        f"and '{label}'. {ONE_LABEL}: keep one of its rows."
                    )
                index.labels[picture] = label
                # A picture that two rows put in different parts is never trained on.
                if part is not None and not part < index.parts[picture] < Part.UNUSED:
                    index.parts[picture] = part
                by_folder = self.names_folders and self._request.group == "auto"
                if group := cells.get("group") or (cells["file"] if by_folder else None):
                    index.groups[picture] = group.casefold()
                if site := cells.get("site"):
                    index.sites[picture] = index.spellings.setdefault(site.casefold(), site)
        if "group" in roles or (self.names_folders and self._request.group == "auto"):
            index.grouped_by = f"the column {self.headers[roles.get('group', roles['file'])]}"

    def _text(self, cell: str) -> str:
        if cell.isascii():
            # pandas writes whole numbers so, in a column with gaps.
            return cell[:-2] if cell.endswith(".0") and cell[:-2].lstrip("-").isdecimal() else cell
        if "\ufffd" in cell:
            raise csv_file.not_utf8(self.path)
        return unicodedata.normalize("NFC", cell)

    def _label(self, row: list[str], cells: dict[str, str]) -> str | None:
        if self.one_hot:
            labels = [self._text(self.headers[n]) for n in self.one_hot if row[n].startswith("1")]
        else:
            labels = [] if cells["label"].casefold() in _BLANK else cells["label"].split("|")
        if len(labels) > 1:
            raise MuskoxError(
                f"{self.path} gives {cells['file']} {counted(len(labels), 'label')}, "
                f"{some(labels)}. {ONE_LABEL}: add a column that has one, and name it with "
                "data.columns=label=NAME."
            )
        return labels[0] if labels else None

    @staticmethod
    def _part(cell: str) -> Part | None:
        return Part.VALIDATION if cell.lower() == "dev" else columns.parse_part(cell)

    def _unknown_part(self, cell: str) -> MuskoxError:
        return MuskoxError(f"{self.path} has the part '{cell}'. Write train, val or test.")

    def _pictures(self, cells: dict[str, str], part: Part | None) -> Iterator[int]:
        hints = [cells[role] for role in _HINTS if role in cells]
        hints += [word for word, each in columns.PARTS.items() if each == part] + [self.path.stem]
        among = self._folders[1] if self.names_folders else self._files
        try:
            found = among.find(cells["file"], hints)
        except AmbiguousError:
            raise MuskoxError(
                f"'{cells['file']}' in {self.path} could be several files in {self._listing.root}. "
                "Write its folder and suffix too, or add a column that names its folder as the "
                "site or the patient."
            ) from None
        if found is not None and self.names_folders:
            yield from file_lookup.rows_below(self._listing, self._folders[0][found])
        elif found is not None:
            yield found
