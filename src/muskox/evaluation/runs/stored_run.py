"""`muskox evaluate`: scoring a finished run again, with other attacks or on other images."""

import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from muskox import plugin_loader
from muskox.config import keys, recipes
from muskox.config.resolved import Resolved
from muskox.config.settings import Settings, replace
from muskox.config.values import AUTO
from muskox.data import class_names, splits
from muskox.data.decoders import windowing
from muskox.data.images import Pool
from muskox.data.request import TOGETHER, Request
from muskox.data.sources import open_source
from muskox.errors import MuskoxError
from muskox.evaluation.runs import rescoring
from muskox.evaluation.runs import scorer as scores
from muskox.evaluation.runs.held_out import held_out_parts, scored_part, unseen
from muskox.evaluation.runs.surrogates import TrainOther
from muskox.events import note, warn
from muskox.report import writer
from muskox.store.evaluations import Evaluation
from muskox.store.records import RunRecord
from muskox.store.run_folder import RunFolder
from muskox.store.saved_model import load_model

_OF_THE_DATA = ("data.labels", "data.columns", "data.group")


def evaluate_run(
    run: str | PathLike[str],
    data: str | None,
    overrides: Mapping[str, Any],
    train_other: TrainOther,
    sizes: Sequence[float] = (),
) -> list[Evaluation]:
    """One evaluation, or one for each eps in `sizes`. `train_other` makes a surrogate."""
    folder, given = RunFolder.existing(run), recipes.read(None, overrides)
    _refuse_read_only(folder)
    with folder.locked(), plugin_loader.permitting(plugin_loader.named_in(given.settings)):
        record = folder.existing_record()
        if not record.settings.data.labelled:
            raise MuskoxError(f"{run} holds a face model, which has no classes to score.")
        asked = given.typed
        settings = _settings(record, data, asked)
        every = scores.with_each_eps(settings, sizes)
        model, rounds = load_model(folder.path), folder.model()[1].rounds
        if rounds != settings.rounds:
            warn(
                f"The run is set to {settings.rounds:,} rounds, but its model is from round "
                f"{rounds:,}, and so are these figures. Run its training command again to finish."
            )
        pool = _pool(settings, record, asked)
        if same := pool.fingerprint() == record.data.fingerprint:
            division = splits.divide(pool, settings.data, settings.clients, settings.seed)
            parts = held_out_parts(pool.relabelled(model.class_names), division)
            held = scored_part(parts, settings.evaluation.on)
        else:
            held = unseen(folder, settings.data.source, pool, model.class_names)

        def train(out: Path, recipe: Settings) -> None:
            reading = keys.table(settings if same else record.settings)
            source = settings.data.source if same else _training_data(record)
            changes = {key: reading[key] for key in _OF_THE_DATA} | {"data.source": source}
            train_other(out, keys.changed(recipe, changes))

        scorers = [scores.Scorer(folder, each, model, held, train) for each in every]
        results, shows = [scorer.final(rounds) for scorer in scorers], settings.report.images
        if not shows or (same and not folder.examples()):
            scorers[0].save_examples(rounds)
        if shows != record.settings.report.images:  # or they would come back the next time
            report = replace(record.settings.report, images=shows)
            folder.save_record(record.changed(settings=replace(record.settings, report=report)))
        writer.write_report([folder], folder.report)
    return results


def _refuse_read_only(folder: RunFolder) -> None:
    for path in (folder.path, folder.attack_cache.parent, folder.attack_cache):
        if path.exists() and not os.access(path, os.W_OK):
            raise MuskoxError(
                f"{path} is read-only, and an evaluation is kept in its run folder. Copy the run "
                "to a place where you can write, and evaluate the copy."
            )


def _training_data(record: RunRecord) -> str:
    """Where the run's own images are, for a surrogate to train on."""
    source = record.settings.data.source
    if source == recipes.NO_DATA:
        cause = "they were given as arrays in Python, which a run folder does not hold"
    elif Path(source).is_absolute() and not Path(source).exists():
        cause = f"{source} no longer exists"
    else:
        return source
    raise MuskoxError(
        f"The surrogate is trained on the run's own images, but {cause}. Give those images with "
        "--data, or set evaluation.surrogate to another run's folder or to none."
    )


def _settings(record: RunRecord, data: str | None, overrides: keys.Flat) -> Resolved:
    for key in overrides:
        if key == "evaluation.alone":
            raise MuskoxError("evaluation.alone trains, so add it to the run's training command.")
        if key != "device" and not key.startswith(("evaluation.", "report.", *_OF_THE_DATA)):
            raise MuskoxError(
                f"{key} belongs to training. Here, set device, evaluation.* or report.*."
            )
    stored = record.settings
    suite = "quick" if stored.evaluation.suite == "none" else stored.evaluation.suite
    scoring = replace(stored.evaluation, suite=suite, alone=False)
    flat = rescoring.overlaid(replace(stored, device=AUTO, evaluation=scoring), overrides)
    source = {} if data is None else recipes.anchored({"data.source": data}, Path())
    if (
        source
        and "data.labels" not in overrides
        and (table := Path(flat["data.labels"])).is_absolute()
    ):
        before, now = Path(flat["data.source"]), Path(source["data.source"])
        if now != before:  # the old table may name other pictures by the same names
            moved = now / table.relative_to(before) if table.is_relative_to(before) else None
            flat["data.labels"] = str(moved) if moved and moved.is_file() else "auto"
    return keys.resolved(keys.build(flat | source))


def _pool(settings: Resolved, record: RunRecord, asked: keys.Flat) -> Pool:
    """Read as the run's own data was. Where that does not fit, it is read as other data."""
    channels, height, width = settings.input_shape
    path = Path(settings.data.source)
    if settings.data.source == recipes.NO_DATA:
        raise MuskoxError(
            "This run names no images: it was trained on arrays from Python, or is a "
            "coordinator's. Give the images with --data, as an .npz file or a folder."
        )
    if path.is_absolute() and not path.exists():
        raise MuskoxError(f"{path} does not exist. Say where the images are now with --data.")
    window, own = windowing.of_setting(settings.data.window), Request.of(settings)
    own = own if own.split == "folders" else dataclasses.replace(own, split=TOGETHER)
    with warnings.catch_warnings(record=True, action="always") as given:
        try:
            pool = open_source(settings.data.source, own).load(channels, (height, width), window)
        except MuskoxError:
            if settings.data.source == record.settings.data.source:
                raise
            pool = None
    if pool and pool.fingerprint() == record.data.fingerprint:
        return pool
    is_black = window is None and pool is not None and pool.is_deep
    if pool is None or is_black or -1 in class_names.positions(pool.classes, record.classes):
        plain = Request.of(keys.build({k: v for k, v in asked.items() if k in _OF_THE_DATA}))
        other = dataclasses.replace(plain, split=TOGETHER, has_window=own.has_window)
        source, given = open_source(settings.data.source, other), []
        if window is None and (window := source.survey().window):
            note(f"The model knows 8-bit pictures. These are read from {windowing.show(window)}.")
        pool = source.load(channels, (height, width), window)
    for each in given:
        warnings.warn(each.message, stacklevel=1)
    return pool
