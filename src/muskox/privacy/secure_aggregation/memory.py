"""What a site must not forget in a restart: the keys of its attempts, and what it has signed.

- A founder signs one transcript for a round of training, however often that is tried.
- Counts come out the same each time, so two sums of them must not differ by a site. A founder signs
  for one *panel* on each topic, and sites outside it add zeros.
"""

import json
from pathlib import Path

from pydantic import Field

from muskox import files, migrations
from muskox.documents import Document, Record, digest
from muskox.privacy.secure_aggregation.rules import Advert, Label


class StaleError(Exception):
    """The request is for an attempt that this site is not in, or can no longer be in."""


class SignedError(Exception):
    """This site has signed another sum, which could be subtracted from this one."""


class Attempt(Record):
    round: int
    channel: str
    mask: str
    seed: str
    adverts: list[Advert] = Field(default=[])
    boxes: dict[str, str] = Field(default={})  # those that it sealed
    shares: dict[str, str] = Field(default={})  # of each site's mask key, then of its seed
    terms: str | None = None  # once it has masked its words
    panel: list[str] = Field(default=[])
    survivors: list[str] | None = None


class _Secrets(Document):
    FORMAT = 2
    FAULT = "is damaged, so this site cannot know what it has signed. It needs a new run."

    attempts: dict[str, Attempt] = Field(default={})  # the last at each step, and two of training
    trained: int = 0  # the last round that it signed for
    panels: dict[str, str] = Field(default={})  # by topic, as a hash

    migrated = staticmethod(migrations.site_masks)


class Memory:
    def __init__(self, path: Path) -> None:
        self._path, self._state = path, _Secrets.read_if_there(path) or _Secrets()

    def recall(self, label: Label) -> Attempt:
        attempt = self._state.attempts.get(self._choose_slot(label))
        if attempt is None or attempt.round != label.round:
            raise StaleError
        return attempt

    def save(self, label: Label, attempt: Attempt, **changes: object) -> None:
        self._write(attempts=self._state.attempts | {self._choose_slot(label): attempt}, **changes)

    def refuse_signed(self, label: Label) -> None:
        if label.step == "train" and label.round <= self._state.trained:
            raise SignedError

    def save_signed(self, label: Label, attempt: Attempt, topic: str) -> None:
        """Before the first signature on that attempt leaves."""
        self.refuse_signed(label)
        panels, panel = dict(self._state.panels), digest(attempt.panel)
        if attempt.panel and panels.setdefault(topic, panel) != panel:
            raise SignedError
        trained = label.round if label.step == "train" else self._state.trained
        self.save(label, attempt, trained=trained, panels=panels)

    def forget_keys(self) -> None:
        self._write(attempts={})

    def _choose_slot(self, label: Label) -> str:
        """A round's keys are made while the last round is still to be unmasked."""
        slots = ("train", "train too") if label.step == "train" else (label.step,)
        rounds = {slot: attempt.round for slot, attempt in self._state.attempts.items()}
        return min(slots, key=lambda slot: (rounds.get(slot) != label.round, rounds.get(slot, 0)))

    def _write(self, **changes: object) -> None:
        self._state = self._state.changed(**changes)
        files.write(self._path, json.dumps(self._state.versioned()), private=True)
        files.sync_folder(self._path.parent)
