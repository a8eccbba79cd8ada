"""A folder whose labels are in tables: which CSVs count, and what the folders still tell."""

import re
from pathlib import Path

import numpy as np

from muskox.config.values import AUTO
from muskox.data import class_names
from muskox.data.images import Indices, Part
from muskox.data.readers.folder.file_tree import Listing, Names
from muskox.data.readers.folder.index import Index
from muskox.data.readers.tables import columns
from muskox.data.readers.tables.label_table import LabelTable, Missing
from muskox.data.request import Request
from muskox.errors import MuskoxError, counted, some
from muskox.events import note, warn

MOST_TABLES = 1000
MANY_FOLDERS = 10  # so many are likelier to be patients than sites or classes
_PREDICTIONS = ("submission", "predict")  # tables of a model's labels, and not of the true ones
_IGNORE = "To go by the folders alone, set data.labels=none."


def read(listing: Listing, request: Request) -> Index | None:
    """None where no table gives labels."""
    every = _open_tables(listing, request)
    if not (tables := _keep_labelled(every, is_named=request.labels != AUTO)):
        return None
    index, fileless = Index(listing, [table.path.name for table in tables]), Missing()
    index.parts[:] = Part.UNUSED  # until a table or a folder says
    for table in tables:
        table.fill(index, fileless)
        index.likely_groups = index.likely_groups or table.likely_groups()
    for table in every:
        if table not in tables and columns.parse_part(table.path.stem) is not None:
            table.give_part(index)
    named = some(sorted(set(index.tables)))
    if not len(index.used):
        raise MuskoxError(f"{named} gives no picture in {listing.root} a label. {_IGNORE}")
    if fileless.count:
        warn(f"Left out {counted(fileless.count, 'row')} of {named} without a file: {fileless}.")
    _refuse_joined_labels(index, named)
    _label_by_folder(index)
    _fill_from_folders(index, request)
    _warn_of_unlisted(index, named, is_found=request.labels == AUTO)
    roles = tables[0].roles
    read_as = [f"{role} from '{tables[0].headers[column]}'" for role, column in roles.items()]
    note(f"Labels are from {named}: {', '.join(read_as)}.")
    return index


def _keep_labelled(tables: list[LabelTable], *, is_named: bool) -> list[LabelTable]:
    """A test table may lack the labels, and then its other columns must not pass for them."""
    tables = [table for table in tables if table.label_headers]
    held = [t for t in tables if columns.parse_part(t.path.stem) in {Part.TEST, Part.VALIDATION}]
    main = [table for table in tables if table not in held]
    held = [t for t in held if "label" in t.roles or t.one_hot or len(t.spare) == 1]
    usual = [table.label_headers for table in main]
    return main + [
        t
        for t in held
        if t.label_headers in usual or (not main and (is_named or "label" in t.roles))
    ]


def _refuse_joined_labels(index: Index, named: str) -> None:
    lone = set(index.labels.names)
    for label in index.labels.names:
        if len(each := re.split(r"\s*[;,]\s*", label)) > 1 and lone.issuperset(each):
            raise MuskoxError(
                f"{named} has the labels '{label}' for one picture. {class_names.ONE_LABEL}: add a "
                "column that has one, and name it with data.columns=label=NAME."
            )


def _label_by_folder(index: Index) -> None:
    """A part may have class folders, and no table."""
    known = {class_names.fold_case(name): name for name in index.labels.names}
    for row in np.flatnonzero(index.labels.codes < 0).tolist():
        part, folders = split_off_part(index.listing.names(row)[:-1])
        if part in {Part.TEST, Part.VALIDATION} and folders:
            index.labels[row] = known.get(class_names.fold_case(folders[-1]))


def _open_tables(listing: Listing, request: Request) -> list[LabelTable]:
    if request.labels == "none":
        return []
    if request.labels != AUTO:
        return [_open_named(Path(request.labels), listing, request)]
    if len(listing.tables) > MOST_TABLES:
        raise MuskoxError(
            f"{listing.root} holds over {MOST_TABLES:,} CSV files. Name the one with the labels in "
            f"data.labels. {_IGNORE}"
        )
    paths = (listing.root / each for each in listing.tables)
    tables = [table for path in paths if (table := _open_found(path, listing, request))]
    if not tables and listing.others.keys() & {".xlsx", ".xls", ".ods"}:
        warn(f"{listing.root} holds a spreadsheet. If it has the labels, save it as 'CSV UTF-8'.")
    return tables


def _open_named(path: Path, listing: Listing, request: Request) -> LabelTable:
    if not path.is_file():
        raise MuskoxError(f"data.labels is {path}, which is not a file.")
    if path.suffix.lower() in {".xlsx", ".xls", ".ods"}:
        raise MuskoxError(f"data.labels is a spreadsheet. Save {path.name} as 'CSV UTF-8'.")
    table = LabelTable(path, listing, request)
    if table.key is None:
        raise MuskoxError(
            f"No column of {path} names the pictures in {listing.root}, such as "
            f"{listing.pictures[0]}. Give it a column of their file names. {_IGNORE}"
        )
    if not ("label" in table.roles or table.one_hot or len(table.spare) == 1):
        raise MuskoxError(_ask_for_label_column(table))
    return table


def _open_found(path: Path, listing: Listing, request: Request) -> LabelTable | None:
    """Other CSVs lie about in folders, so one must say that it holds labels."""
    if any(word in path.stem.lower() for word in _PREDICTIONS):
        return None
    try:
        table = LabelTable(path, listing, request)
    except MuskoxError as error:
        if "label" in path.stem.lower():
            raise
        warn(f"{error} It was passed over.")
        return None
    if table.key is not None and table.describes_classes:
        return None
    if "label" in path.stem.lower() and table.key is None and len(table.headers) > 1:
        warn(f"No column of {path} names these pictures, such as {listing.pictures[0]}.")
    if table.key is None:
        return None
    part, is_usable = columns.parse_part(path.stem), table.one_hot or len(table.spare) == 1
    if "label" in path.stem.lower() or part == Part.TRAIN:
        if "label" in table.roles or is_usable or (part is not None and not table.spare):
            return table
        if part in {None, Part.TRAIN}:
            raise MuskoxError(_ask_for_label_column(table))
    if part is not None:
        return table
    if "label" in table.roles:
        return table if _outranks_folders(table, request) else None
    if table.spare and table.names_most:
        warn(f"{_ask_for_label_column(table)} It was passed over.")
    return None


def _outranks_folders(table: LabelTable, request: Request) -> bool:
    """For a table whose name does not say that it holds labels, beside folders that might."""
    folders = set() if request.split == "folders" else table.other_folders()
    if len(folders) < 2:
        return True
    rivals = f"{table.path.name} has other labels than the folders {some(sorted(folders), 3)}."
    if are_patients := len(folders) >= MANY_FOLDERS:
        warn(f"{rivals} The table's are used. {_IGNORE}")
    else:
        warn(f"{rivals} The folders are used. For the table's, name it in data.labels.")
    return are_patients


def _ask_for_label_column(table: LabelTable) -> str:
    return (
        f"No header of {table.path} says which column is the label: it has "
        f"{some([*filter(None, table.headers)], 12)}. Name it with data.columns=label=NAME. "
        f"{_IGNORE}"
    )


def _fill_from_folders(index: Index, request: Request) -> None:
    """The parts and sites that the tables left open."""
    has_sites = bool(index.sites.names)
    if has_sites and not request.takes_sites:
        request.warn_of_mixing()
    tops = set()
    for row in index.used.tolist():
        part, folders = split_off_part(index.listing.names(row)[:-1])
        if index.parts[row] == Part.UNUSED:
            index.parts[row] = Part.TRAIN if part is None else part
        if not request.takes_sites:
            index.sites[row] = None
        elif not has_sites and request.split == "folders":
            index.sites[row] = folders[0] if folders else None
        elif folders and class_names.fold_case(folders[0]) != class_names.fold_case(
            index.labels[row] or ""
        ):
            tops.add(folders[0])
    siteless = index.used[(index.sites.codes[index.used] < 0) & (index.parts[index.used] == 0)]
    if len(siteless) and (request.split == "folders" or (has_sites and request.takes_sites)):
        raise MuskoxError(
            f"{_some(index, siteless)} belong to no site. Give each a site in the table, or put "
            "it in a site's folder."
        )
    if request.split == AUTO and not has_sites and 1 < len(tops) < MANY_FOLDERS:
        note(f"If the folders {some(sorted(tops))} are sites, set data.split=folders.")


def split_off_part(folders: Names) -> tuple[Part | None, Names]:
    for depth, name in enumerate(folders[:3]):
        if (part := columns.parse_part(name)) is not None:
            return part, folders[:depth] + folders[depth + 1 :]
    return None, folders


def _warn_of_unlisted(index: Index, named: str, *, is_found: bool) -> None:
    rowless = np.flatnonzero(index.labels.codes < 0)
    parts = (split_off_part(index.listing.names(row)[:-1])[0] for row in rowless.tolist())
    is_test = np.fromiter((part == Part.TEST for part in parts), bool)
    if is_test.any():
        class_names.warn_of_unlabelled(int(is_test.sum()))
    if not len(others := rowless[~is_test]):
        return
    text = f"{counted(len(others), 'picture')} without a label in {named}: {_some(index, others)}."
    if is_found and len(others) > len(index.used):
        raise MuskoxError(
            f"{index.listing.root} has {text} That is most of them. To use the rest, name the "
            f"table with data.labels. {_IGNORE}"
        )
    warn(f"Left out {text}")


def _some(index: Index, rows: Indices) -> str:
    first = ", ".join("/".join(index.listing.names(row)) for row in rows[:5].tolist())
    return first + f" and {len(rows) - 5:,} more" * (len(rows) > 5)
