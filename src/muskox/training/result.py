"""A finished run, as Python gets it."""

import math
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from muskox.errors import MuskoxError
from muskox.store.records import Summary
from muskox.store.run_folder import RunFolder


@dataclass(frozen=True)
class Run:
    """A finished run. `robust` is None where `evaluation.suite` was "none".

    `clean` is NaN for data without labels.
    """

    path: Path
    clean: float
    robust: float | None
    summary: dict[str, Any] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    def split(self) -> dict[str, Any]:
        """Who had which images: `clients`, by name, and `validation` and `test`.

        An image is its path in the data's folder, or else its position in the data, counted
        through the training, validation and test arrays, or through the clients in turn.
        """
        if (split := RunFolder(self.path).split()) is None:
            raise MuskoxError(
                f"{self.path} holds no split. A coordinator has none. For an older run, give its "
                "training command again, which adds the split and trains nothing."
            )
        return split.plain()


def from_summary(folder: RunFolder, summary: Summary) -> Run:
    clean = math.nan if summary.clean is None else summary.clean
    return Run(folder.path, clean, summary.robust, summary.versioned())


def open_run(path: str | PathLike[str]) -> Run:
    """The finished run in this folder, as `train` returned it."""
    folder = RunFolder.existing(path)
    if (summary := folder.summary()) is None:
        raise MuskoxError(f"The run in {path} has not finished. Run its training command again.")
    return from_summary(folder, summary)
