"""How the user asks for data to be read, before anything is known about it."""

from collections.abc import Sequence
from dataclasses import dataclass

from muskox.config.settings import Settings
from muskox.config.values import AUTO
from muskox.events import warn

TOGETHER = "together"  # as a split: the images are one site's, or are only to be scored


@dataclass(frozen=True)
class Request:
    split: str = AUTO
    labelled: bool = True
    labels: str = AUTO
    columns: Sequence[str] = ()
    group: str = AUTO
    classes: Sequence[str] = ()
    has_window: bool = False

    @classmethod
    def from_settings(cls, settings: Settings) -> "Request":
        data = settings.data
        return cls(
            data.split,
            data.labelled,
            data.labels,
            tuple(data.columns),
            data.group,
            tuple(data.classes),
            has_window=isinstance(data.window, list),
        )

    @property
    def takes_sites(self) -> bool:
        """Whether sites that the data names are to be the clients."""
        return self.split in {AUTO, "folders"}

    def warn_of_mixing(self) -> None:
        if self.split != TOGETHER:
            warn(f"data.split is {self.split}, so the data's own sites are mixed. Set it to auto.")


PLAIN = Request()
