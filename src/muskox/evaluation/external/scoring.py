"""`muskox evaluate` for anyone's model. Its scores and report go into a folder like a run's."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from muskox import machine
from muskox.attacks.gradient.loop import Network
from muskox.config import keys, names
from muskox.config.resolved import Resolved
from muskox.config.settings import Settings
from muskox.config.values import AUTO, MAX_SIDE
from muskox.data import class_names, transforms
from muskox.data.decoders import windowing
from muskox.data.images import Survey
from muskox.data.readers import builtin_datasets
from muskox.data.request import Request
from muskox.data.sources import open_source
from muskox.documents import digest
from muskox.errors import MuskoxError, counted, some
from muskox.evaluation.external.loaders import ExternalModel
from muskox.evaluation.runs import scorer as scores
from muskox.evaluation.runs.held_out import unseen
from muskox.evaluation.target import Target
from muskox.events import note
from muskox.report import writer
from muskox.store.evaluations import Evaluation
from muskox.store.records import DataRecord, RunRecord, Summary
from muskox.store.run_folder import RunFolder

SETTINGS = (
    "data.",
    "evaluation.",
    "report.images",
    "image_size",
    "device",
    "model.options.",
    "model.mean",
    "model.std",
    "model.enlarge",
)


class _Wrapped(nn.Module):
    """It takes pixels in [0, 1], so that eps is measured on them."""

    class_names: list[str]

    def __init__(self, model: Network, settings: Resolved, size: tuple[int, int]) -> None:
        super().__init__()
        self.model, self._size = model, size
        self.register_buffer("mean", torch.tensor(settings.model.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(settings.model.std).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        seen = transforms.resize(x, self._size)
        return self.model(((seen - self.get_buffer("mean")) / self.get_buffer("std")).to(x.dtype))


def evaluate(
    model: ExternalModel, given: Settings, sizes: Sequence[float], out: Path | None
) -> tuple[RunFolder, list[Evaluation]]:
    request = replace(Request.of(given), group="none")
    source = open_source(given.data.source, request)
    settings = _resolved(model, given, source.survey())
    every, (channels, height, width) = scores.with_each_eps(settings, sizes), settings.input_shape
    pool = source.load(channels, (height, width), windowing.of_setting(settings.data.window))
    inner = round(height * settings.model.enlarge), round(width * settings.model.enlarge)
    wrapped = _Wrapped(model.build((channels, *inner), len(pool.classes)), settings, inner)
    probe = torch.rand(2, channels, height, width, generator=torch.Generator().manual_seed(0))
    outputs = Target(wrapped, probe.to(machine.device(settings.device))).classes
    wrapped.class_names = _classes(
        class_names.of_list(given.data.classes) or list(model.classes), pool.classes, outputs
    )

    reading = [settings.model.model_dump(), wrapped.class_names, pool.fingerprint()]
    fingerprint = digest([model.name, model.version, *reading])
    label = re.sub(r"[^\w.-]+", "-", model.name)[:60]
    folder = RunFolder(out.expanduser() if out else Path("runs", f"{label}-{fingerprint[:6]}"))
    with folder.locked():
        if (stored := folder.record()) and stored.data.fingerprint != fingerprint:
            raise MuskoxError(
                f"{folder.path} holds a run, or the scores of another model or other images. "
                "Nothing was changed. Choose another --out."
            )
        held = unseen(folder, given.data.source, pool, wrapped.class_names)
        data = DataRecord(
            fingerprint=fingerprint,
            images=len(pool.labels),
            train=0,
            validation=0,
            test=len(held.images),
            skipped=pool.skipped,
        )
        classes = wrapped.class_names
        folder.save_record(
            RunRecord(
                settings=every[0], method=model.name, outside=model.name, classes=classes, data=data
            )
        )
        scorers = [scores.Scorer(folder, each, wrapped, held, None) for each in every]
        results = [scorer.final(settings.rounds) for scorer in scorers]
        scorers[0].save_examples(settings.rounds)
        folder.save_summary(_summary(results[0], classes, len(pool.skipped)))
        writer.write_report([folder], folder.report)
    return folder, results


def _summary(first: Evaluation, classes: list[str], skipped: int) -> Summary:
    return Summary(
        classes=classes,
        clean=first.clean,
        robust=first.robust,
        rounds=first.rounds,
        schedule_changes=[],
        skipped=skipped,
        evaluation=first,
        by_site=first.by_site,
    )


def _resolved(model: ExternalModel, given: Settings, survey: Survey) -> Resolved:
    size = model.size or survey.size
    if model.largest and max(size) > max(model.largest):
        size = model.largest
    if given.image_size == AUTO and max(size) > MAX_SIDE:
        raise MuskoxError(f"These pictures are {size[0]}x{size[1]}. Set image_size to the model's.")
    window, known = (
        model.window or survey.window,
        builtin_datasets.CONVENTIONS.get(given.data.source),
    )
    side = max(size if given.image_size == AUTO else given.image_size)
    usual = {
        "image_size": list(size),
        "data.channels": model.channels or survey.channels,
        "data.window": list(window) if window else "none",
        "model.mean": model.normalisation[0],
        "model.std": model.normalisation[1],
        "model.enlarge": 1,
    }
    # A record has settings for training too, which stay unused.
    unused = dict.fromkeys(("rounds", "clients", "workers", "threads", "attack.steps"), 1)
    unused |= dict.fromkeys(
        ("training.lr", "training.epochs", "corruption.strength", "model.patch", "model.stages"), 1
    )
    unused |= dict.fromkeys(
        ("training.shift", "attack.step", "model.pretrained", "model.small_stem"), 0
    )
    flat = keys.table(given)
    flat |= {key: value for key, value in usual.items() if flat[key] == AUTO}
    flat = {k: v for k, v in flat.items() if v != AUTO or k.startswith(("data.", "evaluation."))}
    fixed = {"model.name": names.OWN, "model.widths": [1] * 4, "model.config": "none"}
    settings = keys.resolved(
        keys.build(flat | unused | fixed | {"attack.eps": builtin_datasets.usual_eps(known, side)})
    )
    if {len(settings.model.mean), len(settings.model.std)} - {1, settings.data.channels}:
        raise MuskoxError(f"model.mean and model.std take 1 value or {settings.data.channels}.")
    (channels, height, width), options = settings.input_shape, settings.model
    is_plain = not any(options.mean) and set(options.std) == {1}
    scaling = "from 0 to 1" if is_plain else f"less {options.mean} and over {options.std}"
    note(
        f"The model gets {'grey' if channels == 1 else 'RGB'} images of {height}x{width}, with "
        f"pixels {scaling}. image_size, data.channels, model.mean and model.std change that."
    )
    return settings


def _classes(stated: list[str], found: list[str], outputs: int) -> list[str]:
    """The name of each of the model's outputs."""
    if len(stated) == outputs:
        return stated
    numbers = [*map(str, range(outputs))]
    if not stated and -1 not in class_names.positions(found, numbers):
        note(
            "The label 0 is taken for its first output, and so on. data.classes sets another order."
        )
        return numbers
    if not stated and len(found) == outputs:
        note(
            f"Its outputs are taken to be {some(found, 12)}, in that order. data.classes sets "
            "another."
        )
        return found
    held = (
        f"data.classes names {len(stated):,}" if stated else f"the data has {len(found):,} classes"
    )
    raise MuskoxError(
        f"The model has {counted(outputs, 'output')}, and {held}. Name each output's class, in "
        "order, in data.classes."
    )
