"""How the user asks for data to be read, before anything is known about it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from muskox.config.settings import Settings
from muskox.config.values import AUTO
from muskox.events import warn

TOGETHER = "together"  # as a split: the images are one site's, or are only to be scored
READING = ("data.labels", "data.columns", "data.group", "data.classes")  # they answer questions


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
        given = settings.data.model_dump(include={each.name for each in fields(cls)})
        frozen: dict[str, Any] = {k: (*v,) if isinstance(v, list) else v for k, v in given.items()}
        return cls(**frozen, has_window=isinstance(settings.data.window, list))

    def take_sites(self, are_named: bool) -> bool:
        """Whether sites that the data names are to be the clients."""
        if are_named and self.split not in {AUTO, "folders", TOGETHER}:
            warn(f"data.split is {self.split}, so the data's own sites are mixed. Set it to auto.")
        return self.split in {AUTO, "folders"}

    def names(self, role: str) -> list[str]:
        """The headers that the user gave for a role. `data.group` may be one."""
        if role == "group" and self.group != AUTO:
            return [self.group]
        return [each.partition("=")[2] for each in self.columns if each.startswith(f"{role}=")]

    def changed(self, **changes: Any) -> "Request":
        return replace(self, **changes)

    def naming(self, role: str, header: str) -> "Request":
        """Each table has a column of files, so those add up."""
        kept = (c for c in self.columns if role == "file" or not c.startswith(f"{role}="))
        return replace(self, columns=(*kept, f"{role}={header.replace(',', '')}"))

    def spell_changes(self, before: "Request") -> str:
        """The flags that turn one request into this one."""
        new = {key: value for key, value in vars(self).items() if value != getattr(before, key)}
        texts = (f"data.{k}={v if isinstance(v, str) else ', '.join(v)}" for k, v in new.items())
        return " ".join(f"--set {shlex.quote(text)}" for text in texts)


PLAIN = Request()


@dataclass
class OpenQuestion(Exception):
    """The data does not say how to go on. Each option is a request that does."""

    cause: str
    options: list[Request]
    must_ask: bool = False  # no option is taken unasked, even if it is the only one


def list_choices(cause: str, choices: dict[str, str]) -> str:
    lines = (f"\n  {flags}\n      {meaning}" for flags, meaning in choices.items())
    return f"{cause} Say how to read the data:{''.join(lines)}"
