"""The folder that `--out` names. `docs/sweeps.md` describes its format."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import Field

from muskox import files, migrations
from muskox.config.keys import Flat
from muskox.documents import Document
from muskox.errors import MuskoxError, some
from muskox.methods import registry
from muskox.store.evaluations import Evaluation
from muskox.sweep.spec import needs
from muskox.sweep.spec.needs import Need

_MARK = "sweep.json"
# Hidden, since training begins only in a folder that holds nothing else.
_OWN = ".sweep"


class _Mark(Document):
    FAULT = "was not written by muskox. Choose another --out."


class _Training(_Mark):
    settings: Flat

    migrated = staticmethod(migrations.with_settings)


class Scores(_Mark):
    """One run under one scoring."""

    FORMAT = 2

    rounds: dict[int, Evaluation] = Field(default={})
    lost: list[int] = Field(default=[])  # rounds whose weights were not kept
    failure: str | None = None
    trained_on: int = 0
    fingerprint: str = ""
    seconds: float = 0.0
    scoring: Flat = Field(default={})
    stamp: str = ""

    migrated = staticmethod(migrations.sweep_scores)


@dataclass(frozen=True)
class SharedRun:
    """An ordinary run folder, with what the sweep knows about it."""

    path: Path

    @property
    def log(self) -> Path:
        return self.path.parent.parent / "logs" / f"{self.path.name}.log"

    @property
    def lock(self) -> Path:
        return self.path / _OWN / "lock"

    def training(self) -> Flat:
        found = _Training.read_if_there(self.path / _OWN / "training.json")
        return found.settings if found else {}

    def claim(self, training: Flat) -> None:
        if not self.training():
            _Training(settings=training).write(self.path / _OWN / "training.json")

    def scores(self, need: Need) -> Scores:
        stored = Scores.read_if_there(self._scores_path(need)) or Scores()
        same = all(stored.scoring.get(key, value) == value for key, value in need.scoring.items())
        return stored if same and stored.stamp in _stamps(need, stored.stamp) else Scores()

    def change_scores(self, need: Need, **fields: Any) -> None:
        asked = {"scoring": need.scoring, "stamp": _stamps(need, "")[0]}
        self.scores(need).changed(**fields, **asked).write(self._scores_path(need))

    def missing(self, need: Need) -> list[int]:
        scores = self.scores(need)
        return [r for r in need.rounds if r not in scores.rounds and r not in scores.lost]

    def failure(self, need: Need) -> str | None:
        return self.scores(need).failure if self.missing(need) else None

    def note_failure(self, need: Need, reason: str | None) -> None:
        self.change_scores(need, failure=reason)

    def _scores_path(self, need: Need) -> Path:
        """A run of format 1 may have an attack's sizes among its training's settings."""
        usual = registry.defaults() | {
            k: v for k, v in self.training().items() if k.startswith("attack.")
        }
        asked = {k: v for k, v in need.scoring.items() if k not in usual or v != usual[k]}
        return self.path / _OWN / f"score-{needs.key(asked)}.json"


class SweepFolder:
    def __init__(self, path: Path | None) -> None:
        """Without a path, it only names runs."""
        self.path = (path or Path()).expanduser().absolute()
        self._runs: dict[str, list[SharedRun]] = {}
        stamp.cache_clear()
        if path is not None:
            self._check()
            for record in sorted(self.path.glob(f"runs/*/{_OWN}/training.json")):
                run = SharedRun(record.parent.parent)
                self._runs.setdefault(needs.stored_key(run.training()), []).append(run)

    def _check(self) -> None:
        if _Mark.read_if_there(self.path / _MARK):
            return
        if self.path.is_file():
            raise MuskoxError(f"{self.path} is a file. Give --out a new or empty folder.")
        if found := files.occupants(self.path):
            raise MuskoxError(
                f"{self.path} is not a sweep's folder, and holds other files ({some(found, 3)}). "
                "Give --out a new or empty folder."
            )

    def create(self) -> None:
        if not (self.path / _MARK).exists():
            _Mark().write(self.path / _MARK)

    def run(self, need: Need) -> SharedRun:
        """The run that has this training, or the place for it. Its name is only a label."""
        if need.run_key not in self._runs:
            labels = (Path(need.training["data.source"]).stem, need.label)
            words = [re.sub(r"[^a-z0-9]+", "-", each.lower())[:24].strip("-") for each in labels]
            words += [f"seed{need.training['seed']}", need.run_key[:10]]
            self._runs[need.run_key] = [
                SharedRun(self.path / "runs" / "-".join(filter(None, words)))
            ]
        runs = self._runs[need.run_key]  # format 1 may have trained one model several times
        return min(runs, key=lambda run: len(run.missing(need))) if runs[1:] else runs[0]

    def results(self, study: str) -> Path:
        return self.path / "results" / (study.strip(".") or "sweep")


def _stamps(need: Need, stored: str) -> list[str]:
    """A score is void once its data, start or surrogate has changed, but not once it is gone."""
    surrogate = Path(need.scoring["evaluation.surrogate"]) / "model.safetensors"
    start = Path(need.training.get("model.start", "none"))
    start = start if start.is_file() else start / "model.safetensors"
    data = (Path(need.training.get(key, "none")) for key in ("data.source", "data.labels"))
    paths = [*filter(Path.is_absolute, (*data, surrogate, start))]
    now = " ".join(map(stamp, paths))
    return [now] if all(path.exists() for path in paths) else [now, stored]


@cache
def stamp(path: Path) -> str:
    """Names, sizes and times. Where they differ, training compares the images themselves."""
    inside = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    found = ((each.relative_to(path), each.stat()) for each in inside if each.is_file())
    return needs.key([(str(name), s.st_size, int(s.st_mtime)) for name, s in found])
