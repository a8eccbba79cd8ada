"""`muskox evaluate` for an outside model. Its scores and report go into a folder like a run's."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from muskox import machine
from muskox.attacks.gradient.loop import Network
from muskox.config import keys, names
from muskox.config.resolved import Resolved
from muskox.config.settings import (
    AttackSettings,
    CorruptionSettings,
    ModelSettings,
    Settings,
    TrainingSettings,
    replace,
)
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
from muskox.evaluation.runs import scorer
from muskox.evaluation.runs.held_out import select_unseen
from muskox.evaluation.target import Target
from muskox.events import note
from muskox.report import writer
from muskox.store.evaluations import Evaluation
from muskox.store.records import DataRecord, RunRecord, Summary
from muskox.store.run_folder import RunFolder

T = TypeVar("T")

_FINGERPRINTED = {  # a later setting must not rename a stored folder
    *("name", "pretrained", "start", "enlarge", "patch", "stages", "freeze", "head", "widths"),
    *("small_stem", "mean", "std", "config", "options"),
}
# A run's record has settings for training too, and these fill their place. The fingerprint of
# a folder hashes the model's, so a change to those would refuse the folders that exist.
_UNTRAINED = Settings(
    rounds=1,
    clients=1,
    workers=1,
    threads=1,
    model=ModelSettings(
        name=names.OWN,
        pretrained=False,
        patch=1,
        stages=4,
        widths=[1] * 4,
        small_stem=False,
        config="none",
    ),
    training=TrainingSettings(lr=1, epochs=1, shift=0),
    attack=AttackSettings(steps=1, step=0),
    corruption=CorruptionSettings(strength=1),
)


class _Preprocessed(nn.Module):
    """Resizes and normalises inside, so that eps is measured on pixels in [0, 1]."""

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
    request = dataclasses.replace(Request.from_settings(given), group="none")
    source = open_source(given.data.source, request)
    settings = _resolve(model, given, source.survey())
    every, (channels, height, width) = scorer.with_each_eps(settings, sizes), settings.input_shape
    pool = source.load(channels, (height, width), windowing.from_setting(settings.data.window))
    inner = round(height * settings.model.enlarge), round(width * settings.model.enlarge)
    wrapped = _Preprocessed(model.build((channels, *inner), len(pool.classes)), settings, inner)
    probe = torch.rand(2, channels, height, width, generator=torch.Generator().manual_seed(0))
    outputs = Target(wrapped, probe.to(machine.device(settings.device))).classes
    stated = class_names.strip_aliases(given.data.classes) or list(model.classes)
    wrapped.class_names = classes = _name_outputs(stated, pool.classes, outputs)

    reading = [settings.model.model_dump(include=_FINGERPRINTED), classes, pool.fingerprint()]
    fingerprint = digest([model.name, model.version, *reading])
    label = re.sub(r"[^\w.-]+", "-", model.name)[:60]
    folder = RunFolder(out.expanduser() if out else Path("runs", f"{label}-{fingerprint[:6]}"))
    with folder.locked():
        if (stored := folder.record()) and stored.data.fingerprint != fingerprint:
            raise MuskoxError(
                f"{folder.path} holds a run, or the scores of another model or other images. "
                "Nothing was changed. Choose another --out."
            )
        held = select_unseen(folder, given.data.source, pool, classes)
        data = DataRecord(
            fingerprint=fingerprint,
            images=len(pool.labels),
            train=0,
            validation=0,
            test=len(held.images),
            skipped=pool.skipped,
        )
        record = RunRecord(settings=every[0], classes=classes, data=data)
        folder.save_record(record.changed(method=model.name, outside=model.name))
        scorers = [scorer.Scorer(folder, each, wrapped, held, None) for each in every]
        results = [each.score_final(settings.rounds) for each in scorers]
        scorers[0].save_examples(settings.rounds)
        summary = Summary(
            classes=classes,
            clean=results[0].clean,
            robust=results[0].robust,
            rounds=settings.rounds,
            schedule_changes=[],
            skipped=len(pool.skipped),
            evaluation=results[0],
            by_site=results[0].by_site,
        )
        folder.save_summary(summary)
        writer.write_report([folder], folder.report)
    return folder, results


def _resolve(model: ExternalModel, given: Settings, survey: Survey) -> Resolved:
    """Fills each `auto` from the model, or else from the data."""
    size = model.size or survey.size
    if model.largest and max(size) > max(model.largest):
        size = model.largest
    if given.image_size == AUTO and max(size) > MAX_SIDE:
        raise MuskoxError(f"These pictures are {size[0]}x{size[1]}. Set image_size to the model's.")
    image_size, data, asked = _fill(given.image_size, list(size)), given.data, given.model
    if data.window == AUTO:
        window = model.window or survey.window
        data = replace(data, window=list(window) if window else "none")
    channels = _fill(data.channels, model.channels or survey.channels)
    mean, std = _fill(asked.mean, [*model.mean]), _fill(asked.std, [*model.std])
    if {len(mean), len(std)} - {1, channels}:
        raise MuskoxError(f"model.mean and model.std take 1 value or {channels}.")
    eps = builtin_datasets.usual_eps(builtin_datasets.CONVENTIONS.get(data.source), max(image_size))
    enlarge = _fill(asked.enlarge, 1.0)
    settings = replace(
        _UNTRAINED,
        image_size=image_size,
        device=given.device,
        data=replace(data, channels=channels),
        model=replace(_UNTRAINED.model, mean=mean, std=std, enlarge=enlarge, options=asked.options),
        attack=replace(_UNTRAINED.attack, eps=eps),
        evaluation=given.evaluation,
        report=given.report,
    )
    is_plain = not any(mean) and set(std) == {1}
    scaling = "from 0 to 1" if is_plain else f"less {mean} and over {std}"
    note(
        f"The model gets {'grey' if channels == 1 else 'RGB'} images of {image_size[0]}x"
        f"{image_size[1]}, with pixels {scaling}. image_size, data.channels, model.mean and "
        "model.std change that."
    )
    return keys.to_resolved(settings)


def _fill(given: T | Literal["auto"], otherwise: T) -> T:
    return otherwise if given == AUTO else given


def _name_outputs(stated: list[str], found: list[str], outputs: int) -> list[str]:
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
