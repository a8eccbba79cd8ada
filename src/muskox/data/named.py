"""The data sets that have a name, and what is known about each."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from muskox.data.arrays import read_npz
from muskox.errors import MuskoxError, first_line
from muskox.files import data_home


@dataclass(frozen=True)
class Conventions:
    eps: float
    mean: list[float]
    std: list[float]


_FASHION = Conventions(32 / 255, [0.286], [0.353])
CONVENTIONS = {
    "sample": _FASHION,
    "fashion-mnist": _FASHION,
    "mnist": Conventions(0.3, [0.131], [0.308]),
    "cifar10": Conventions(8 / 255, [0.491, 0.482, 0.447], [0.247, 0.243, 0.262]),
}

# torchvision's own CIFAR10 class unpickles the Python edition, so we read the binary one.
_CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
_CIFAR_MD5 = "c32a1d4ab5d03f1284b67883e8d87530"
_CIFAR_FILES = {"train": [f"data_batch_{n}.bin" for n in range(1, 6)], "test": ["test_batch.bin"]}


def read(name: str) -> dict[str, Any]:
    if name == "sample":
        return read_npz(Path(__file__).parent / "sample" / "fashion-mnist.npz")
    try:
        with redirect_stdout(sys.stderr):
            return _cifar10() if name == "cifar10" else _mnist(name)
    except (OSError, RuntimeError, ValueError, AssertionError, EOFError) as error:
        raise MuskoxError(
            f"Cannot read or download {name} under {data_home()}: {first_line(error)}. Check the "
            "connection, or set MUSKOX_DATA to a folder that holds a whole copy."
        ) from error


def _mnist(name: str) -> dict[str, Any]:
    from torchvision.datasets import MNIST, FashionMNIST

    kind = MNIST if name == "mnist" else FashionMNIST
    train, test = (kind(data_home(), train=train, download=True) for train in (True, False))
    return {
        "x_train": train.data,
        "y_train": train.targets,
        "x_test": test.data,
        "y_test": test.targets,
        "class_names": list("0123456789") if name == "mnist" else kind.classes,
    }


def _cifar10() -> dict[str, Any]:
    folder = data_home() / "cifar-10-batches-bin"
    names = folder / "batches.meta.txt"
    wanted = [names.name, *_CIFAR_FILES["train"], *_CIFAR_FILES["test"]]
    if not all((folder / file).exists() for file in wanted):
        from torchvision.datasets.utils import download_and_extract_archive

        download_and_extract_archive(_CIFAR_URL, data_home(), md5=_CIFAR_MD5)
    arrays: dict[str, Any] = {"class_names": names.read_text("ascii").split()}
    for part, files in _CIFAR_FILES.items():
        # A record is one byte of label, then the red, green and blue planes.
        records = np.concatenate(
            [np.fromfile(folder / file, np.uint8).reshape(-1, 3073) for file in files]
        )
        arrays |= {f"x_{part}": records[:, 1:].reshape(-1, 3, 32, 32), f"y_{part}": records[:, 0]}
    return arrays
