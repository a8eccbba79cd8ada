"""From what the user gave as data to the reader for it."""

from dataclasses import replace
from pathlib import Path

from muskox.config.recipes import DATA_SETS, NO_DATA, data_set_name
from muskox.data.images import Source
from muskox.data.readers import array_files, builtin_datasets
from muskox.data.readers.arrays import Arrays
from muskox.data.readers.folder.reader import Folder
from muskox.data.readers.image_sets import ImageSet
from muskox.data.request import Request
from muskox.errors import MuskoxError, suggestion
from muskox.events import warn
from muskox.files import data_home


def open_source(source: str | list[ImageSet], request: Request) -> Source:
    if source == NO_DATA:
        raise MuskoxError("These settings name no data. Give it with --data, or data= in Python.")
    path = Path(source) if isinstance(source, str) and source not in DATA_SETS else None
    if path and path.is_dir():
        return Folder(path, request)
    if not request.labelled:
        raise MuskoxError("data.labelled is false, so the data must be a folder. Check its path.")
    if request.labels not in {"auto", "none"}:
        raise MuskoxError("data.labels is set, so the data must be the folder of its pictures.")
    if not isinstance(source, str):
        return Arrays(source, request)
    if path is None:
        _warn_of_same_name(source)
        return Arrays(builtin_datasets.read(source), request)
    check_exists(path)
    if path.suffix.lower() == ".npz":
        return Arrays(array_files.read_npz(path), request)
    if path.suffix.lower() not in {".csv", ".tsv"}:
        raise MuskoxError(
            f"{source} is not a folder, an .npz file or a CSV. If it is an archive, unpack it."
        )
    if array_files.holds_pixels(path):
        return Arrays(array_files.read_pixel_csv(path), request)
    return Folder(path.parent, replace(request, labels=source))


def check_exists(path: Path) -> None:
    if not path.exists():
        raise MuskoxError(
            f"{path} does not exist, and is not the name of a data set. "
            f"{suggestion(path.name, DATA_SETS)} For any other data, give --data a folder laid out "
            "as CLASS/picture, or with a CSV of labels, or an .npz file with x_train and y_train."
        )


def _warn_of_same_name(name: str) -> None:
    for folder in sorted(Path().glob("*/")):
        if data_set_name(folder.name) == name and folder.resolve().parent != data_home().resolve():
            warn(
                f"Using the built-in data set '{name}', not the folder {folder.name} here. For "
                f"the folder, give --data ./{folder.name}"
            )
