"""The run folder. `docs/formats.md` describes its format."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import filelock

from muskox import files
from muskox.config import recipes
from muskox.documents import Document
from muskox.errors import MuskoxError, first_line, some
from muskox.events import warn
from muskox.state import State, Tensors, join_groups, split_groups, strip_prefix
from muskox.store import tensor_files
from muskox.store.evaluations import Evaluation, SiteScores, UnknownRecord
from muskox.store.records import (
    ExamplesMark,
    ModelCard,
    PrivateData,
    RoundMark,
    RoundRecord,
    RowMark,
    RunRecord,
    Split,
    Summary,
)
from muskox.store.trade_curves import TradeCurves

_RECORD, _METRICS, _SUMMARY, _LOCK = "run.json", "metrics.jsonl", "summary.json", ".lock"
_CHECKPOINT, _PREVIOUS = "checkpoint.safetensors", "checkpoint-before.safetensors"
_PASSED = "checkpoint-passed.safetensors"
_MODEL, _KEPT, _DATA = "model.safetensors", "kept.safetensors", "data.json"
_SEEN, _EXAMPLES, _SCORES = "seen.safetensors", "examples.safetensors", "site-scores.json"
_FROZEN, _SPLIT, _ROW = "frozen.safetensors", "split.json", ".sweep/row.json"
_ADVISER, _TRADE, _UNKNOWN = "adviser.safetensors", "trade.json", "unknown.safetensors"
_GROUPS = ("weights", "shared", "server", "pooled")  # of a `State`, beside each client's own


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "RunFolder":
        folder = cls(Path(path).expanduser())
        if not (folder.path / _RECORD).is_file():
            inside = sorted(str(record.parent) for record in folder.path.glob(f"*/{_RECORD}"))
            hint = f"Did you mean {some(inside, 3)}?" if inside else "Give a training's --out."
            raise MuskoxError(f"{path} is not a run folder: it has no {_RECORD}. {hint}")
        return folder

    def row_name(self) -> str | None:
        mark = RowMark.read_if_there(self.path / _ROW)
        return mark.name if mark else None

    def save_row_name(self, name: str) -> None:
        RowMark(name=name).write(self.path / _ROW)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process dies, so there is never a stale one."""
        if self.path.exists() and not (self.path / _RECORD).exists():
            if not self.path.is_dir():
                raise MuskoxError(f"{self.path} is a file. Give --out a new or empty folder.")
            if found := files.occupants(self.path):
                raise MuskoxError(
                    f"{self.path} is not a run folder, and holds other files ({some(found, 3)}). "
                    "Give --out a new or empty folder."
                )
        created = not self.path.exists()
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        with files.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise MuskoxError(
                    f"{self.path} is in use by another muskox process. Wait for it to end, or "
                    "use another run folder."
                ) from None
        try:
            for pattern in (".*.partial", "evaluations/.*.partial", "rounds/.*.partial"):
                for leftover in self.path.glob(pattern):
                    leftover.unlink()
            yield
        finally:
            lock.release()
            if created and not (self.path / _RECORD).exists():  # refused before it began
                with suppress(OSError):
                    (self.path / _LOCK).unlink(missing_ok=True)
                    self.path.rmdir()

    def record(self) -> RunRecord | None:
        record = RunRecord.read_if_there(self.path / _RECORD)
        if record and record.private and (kept := PrivateData.read_if_there(self._private / _DATA)):
            return record.changed(data=kept.data)
        return record

    @property
    def _private(self) -> Path:
        """For the files that tell of single images. A private run keeps them elsewhere."""
        name = (record := RunRecord.read_if_there(self.path / _RECORD)) and record.private
        return files.state_home() / "runs" / name if name else self.path

    def existing_record(self) -> RunRecord:
        return RunFolder.existing(self.path).record() or RunRecord.read(self.path / _RECORD)

    def save_record(self, record: RunRecord) -> None:
        if record.private and record.data.fingerprint != record.private:
            with files.writing(place := files.state_home() / "runs" / record.private):
                place.mkdir(0o700, parents=True, exist_ok=True)
            PrivateData(data=record.data).write(place / _DATA)
        record.public.write(self.path / _RECORD)
        files.write(self.path / "config.toml", recipes.to_toml(record.settings))

    def checkpoint(self) -> State | None:
        """The last one, or the one before it where that is damaged or gone."""
        last, before = self.path / _CHECKPOINT, self.path / _PREVIOUS
        try:
            if last.exists():
                return _state(last)
        except tensor_files.DamagedError as error:
            if not before.exists():
                raise
            warn(f"{error.fault} Going on from the checkpoint before it, which loses one round.")
        return _state(before) if before.exists() else None

    def drop_damaged_checkpoint(self) -> None:
        """Or the next commit would put it in the place of the sound one before it."""
        if (self.path / _CHECKPOINT).exists() and (self.path / _PREVIOUS).exists():
            try:
                _state(self.path / _CHECKPOINT)
            except tensor_files.DamagedError:
                with files.writing(self.path):
                    (self.path / _CHECKPOINT).unlink()

    def commit(self, state: State, line: RoundRecord, *, is_last: bool) -> None:
        """Saves a round. It counts once the checkpoint is in place; `rewind` drops the rest."""
        self.log(line)
        last, before = self.path / _CHECKPOINT, self.path / _PREVIOUS
        with files.replacing(last) as scratch:
            scratch.write_bytes(_encode(state))
            if last.exists():
                last.replace(before)
        if is_last:  # the model is a second copy from now on
            before.unlink(missing_ok=True)
            (self.path / _PASSED).unlink(missing_ok=True)

    def passed(self) -> State | None:
        """The last state that the check for a setback found no fault in."""
        return _state(path) if (path := self.path / _PASSED).exists() else None

    def save_passed(self, state: State) -> None:
        files.write(self.path / _PASSED, _encode(state))

    def log(self, line: RoundRecord) -> None:
        files.append_line(self.path / _METRICS, json.dumps(line.plain()))

    def rewind(self, lines: int) -> None:
        """Drops the metrics of rounds that never reached the checkpoint."""
        with files.writing(self.path / _METRICS), (self.path / _METRICS).open("ab+") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in islice(file, lines) if line.endswith(b"\n")))

    def metrics(self) -> list[RoundRecord]:
        path = self.path / _METRICS
        try:
            # What follows the last newline is a line that is still being written.
            return [*map(RoundRecord.model_validate_json, path.read_bytes().split(b"\n")[:-1])]
        except FileNotFoundError:
            return []
        except (OSError, ValueError) as error:
            raise tensor_files.DamagedError(path, first_line(error)) from error

    @property
    def has_model(self) -> bool:
        return (self.path / _MODEL).exists()

    def save_model(self, weights: Tensors, card: ModelCard) -> None:
        tensor_files.write(self.path / _MODEL, weights, card)

    def model(self) -> tuple[Tensors, ModelCard]:
        return tensor_files.read(self._find_model(), ModelCard)

    def card(self) -> ModelCard:
        return tensor_files.read_header(self._find_model(), ModelCard)

    def _find_model(self) -> Path:
        if self.has_model:
            return self.path / _MODEL
        if name := (record := self.record()) and record.outside:
            raise MuskoxError(f"{self.path} holds the scores of {name}, and no model. Name that.")
        raise MuskoxError(
            f"The run in {self.path} has not finished, so it has no model yet. Run its training "
            "command again to resume it."
        )

    def keep_round(self, round_: int, weights: Tensors) -> None:
        path = self.path / "rounds" / f"{round_}.safetensors"
        tensor_files.write(path, weights, RoundMark(round=round_))

    def kept_round(self, round_: int) -> Tensors | None:
        """The model's weights after an earlier round, where they were kept."""
        return self._tensors(f"rounds/{round_}.safetensors")

    def save_frozen(self, weights: Tensors) -> None:
        tensor_files.write(self.path / _FROZEN, weights, Document())

    def frozen(self) -> Tensors:
        return self._tensors(_FROZEN) or self._tensors(_MODEL) or {}

    def save_adviser(self, backbone: Tensors, head: Tensors) -> None:
        """The head is empty until training has ended."""
        tensors = join_groups({"backbone": backbone, "head": head})
        tensor_files.write(self.path / _ADVISER, tensors, Document())

    def adviser(self) -> tuple[Tensors, Tensors]:
        """Its backbone and its head. Both are empty where the run has none."""
        groups = split_groups(self._tensors(_ADVISER) or {})
        return groups.get("backbone", {}), groups.get("head", {})

    def trade(self) -> TradeCurves | None:
        """None unless it is of the saved model."""
        curves = TradeCurves.read_if_there(self.path / _TRADE)
        return curves if curves and curves.rounds == self.card().rounds else None

    def save_trade(self, curves: TradeCurves) -> None:
        curves.write(self.path / _TRADE)

    def unknown(self) -> tuple[Tensors, UnknownRecord] | None:
        is_there = self.unknown_record()
        return tensor_files.read(self.path / _UNKNOWN, UnknownRecord) if is_there else None

    def unknown_record(self) -> UnknownRecord | None:
        """None unless the unknown check is of the saved model."""
        path = self.path / _UNKNOWN
        found = tensor_files.read_header(path, UnknownRecord) if path.exists() else None
        return found if found and found.rounds == self.card().rounds else None

    def save_unknown(self, fitted: Tensors, record: UnknownRecord) -> None:
        tensor_files.write(self.path / _UNKNOWN, fitted, record)

    def save_kept(self, by_round: dict[int, Tensors]) -> None:
        tensors = join_groups({str(round_): kept for round_, kept in by_round.items()})
        tensor_files.write(self.path / _KEPT, tensors, Document())

    def kept(self) -> dict[int, Tensors]:
        """What a site keeps to itself, after each round that its coordinator may go on from."""
        return _numbered(self._tensors(_KEPT) or {})

    def seen(self) -> Tensors:
        return RunFolder(self._private)._tensors(_SEEN) or {}

    def save_seen(self, seen: Tensors) -> None:
        tensor_files.write(self._private / _SEEN, seen, Document())

    def split(self) -> Split | None:
        return Split.read_if_there(self._private / _SPLIT)

    def save_split(self, split: Split) -> None:
        content = json.dumps(split.versioned(), ensure_ascii=False)  # it may name patients
        files.write(self._private / _SPLIT, content, private=True)

    def summary(self) -> Summary | None:
        return Summary.read_if_there(self.path / _SUMMARY)

    def save_summary(self, summary: Summary) -> None:
        summary.write(self.path / _SUMMARY)

    def evaluations(self) -> list[Evaluation]:
        return [*map(Evaluation.read, sorted((self.path / "evaluations").glob("[!.]*.json")))]

    def save_evaluation(self, name: str, evaluation: Evaluation) -> None:
        evaluation.write(self.path / "evaluations" / f"{name}.json")

    def site_scores(self) -> SiteScores | None:
        return SiteScores.read_if_there(self.path / _SCORES)

    def save_site_scores(self, scores: SiteScores) -> None:
        scores.write(self.path / _SCORES)

    def examples(self) -> tuple[dict[str, Any], ExamplesMark] | None:
        """As arrays."""
        path = self.path / _EXAMPLES
        return tensor_files.read(path, ExamplesMark, "np") if path.exists() else None

    def save_examples(self, tensors: Tensors, mark: ExamplesMark) -> None:
        tensor_files.write(self.path / _EXAMPLES, tensors, mark, private=True)

    def drop_examples(self) -> None:
        (self.path / _EXAMPLES).unlink(missing_ok=True)

    def surrogate(self, name: str) -> "RunFolder":
        return RunFolder(self.path / "surrogates" / name)

    def alone(self, client: int) -> "RunFolder":
        return RunFolder(self.path / "alone" / str(client))

    @property
    def attack_cache(self) -> Path:
        return self.path / "evaluations" / "attacks"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def _tensors(self, name: str) -> Tensors | None:
        path = self.path / name
        return tensor_files.read(path, Document)[0] if path.exists() else None


def _encode(state: State) -> bytes:
    groups = {name: getattr(state, name) for name in _GROUPS}
    tensors = join_groups(groups | {f"clients/{n}": kept for n, kept in state.clients.items()})
    return tensor_files.encode(tensors, RoundMark(round=state.round))


def _state(path: Path) -> State:
    tensors, mark = tensor_files.read(path, RoundMark)
    groups = {name: strip_prefix(name, tensors) for name in _GROUPS}
    return State(mark.round, clients=_numbered(strip_prefix("clients", tensors)), **groups)


def _numbered(tensors: Tensors) -> dict[int, Tensors]:
    return {int(number): group for number, group in split_groups(tensors).items()}
