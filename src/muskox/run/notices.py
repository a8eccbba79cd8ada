"""What a run says before its first round."""

from pathlib import Path

from rich.filesize import decimal

from muskox import events
from muskox.config.resolved import Resolved
from muskox.config.values import UNLABELLED
from muskox.core import State, size
from muskox.errors import counted, some
from muskox.events import note, warn
from muskox.models import catalogue
from muskox.round.job import Job
from muskox.run import forecast
from muskox.run.supply import Supply
from muskox.store.records import RunRecord


def of_the_start(
    job: Job, record: RunRecord, supply: Supply, *, picked: str, done: int, out: Path
) -> None:
    settings = job.settings
    note(_data_line(record, settings.clients))
    if picked:
        note(f"Picked: {picked}. Change any with --set.")
    if settings.privacy.adds_noise:
        _mention_privacy(settings, supply)
    if not done:
        _mention_untrained_classes(settings, record)
        where = f" on {job.device}" * bool(supply.shards)
        note(f"Training {record.method}{where} into {out}.")
    elif done < settings.rounds:
        note(f"Resuming {out} after round {done} of {settings.rounds}.")
    else:
        note(f"{out} has finished its {done} rounds.")


def _mention_privacy(settings: Resolved, supply: Supply) -> None:
    privacy, most = settings.privacy, max(map(len, supply.shards), default=0)
    note(
        f"Differential privacy: up to epsilon {privacy.epsilon:g} at delta {privacy.delta:g}. "
        "The class prior and BatchNorm's updates are off, and no loss is reported."
    )
    if privacy.delta * most > 1:
        warn(f"privacy.delta is over 1 in {most:,}, a client's images, which is weak. Lower it.")
    if settings.training.batch_size < min(128, most // 8):
        note("Noise swamps small batches. `muskox presets private-fashion` shows what works.")


def _mention_untrained_classes(settings: Resolved, record: RunRecord) -> None:
    counts = [*map(sum, zip(*record.data.class_counts, strict=True))]
    lacking = [name for name, count in zip(record.classes, counts, strict=False) if not count]
    if lacking and settings.model.start != "none":
        note(
            f"Keeping the classes {some(lacking)} of model.start, which this data lacks. The "
            "model forgets them as it trains, so train briefly, or add some of their images."
        )


def of_the_cost(job: Job, state: State, supply: Supply) -> None:
    if not catalogue.is_published(job.settings.model.name):
        return
    sent = decimal(size(job.sent(state.weights), state.shared))
    note(f"Each round sends {sent} to each client that trains, and as much back.")
    if (
        events.are_shown()
        and supply.shards
        and job.capturable
        and not job.settings.privacy.adds_noise
        and job.device.type == "cpu"
    ):
        note(forecast.line(job, state, supply))


def _data_line(record: RunRecord, clients: int) -> str:
    data, classes = record.data, counted(len(record.classes), "class", "classes")
    if record.classes == [UNLABELLED]:
        return f"Data: {data.train:,} images, without labels."
    if record.site:
        held = sum(count > 0 for count in data.class_counts[0])
        where = f"of {held:,} of the federation's {classes}"
    elif record.holdings:
        where = (
            f"at {counted(len(record.holdings), 'site')}, of {classes}: {some(record.classes, 12)}"
        )
    else:
        where = f"of {classes}, across {counted(clients, 'site' if data.sites else 'client')}"
    return (
        f"Data: {data.train:,} training images {where}; {data.validation:,} for validation, "
        f"{data.test:,} for testing."
    )
