"""`muskox data`: how the data will be read. It trains nothing, and downloads no model."""

from dataclasses import replace

import numpy as np
import torch

from muskox.config.recipes import Recipe
from muskox.config.settings import Settings
from muskox.data import splits
from muskox.data.decoders import windowing
from muskox.data.images import Indices, Part, Pool, Source
from muskox.data.readers.folder.reader import Folder, sample_evenly
from muskox.data.request import Request
from muskox.data.sources import open_source
from muskox.errors import MuskoxError
from muskox.events import warn
from muskox.methods import registry
from muskox.report.data_sheet import DataSheet, Shown
from muskox.training.setup import auto, checks
from muskox.training.setup.run_data import DataLayout, client_names

# Past these, a folder's pictures are sampled.
_MOST_PICTURES, _MOST_PIXELS, _SAMPLED = 20_000, 10**9, 240
_SHOWN_CLASSES, _IN_A_ROW, _SHOWN_ROWS = 40, 8, 60
_CPU = torch.device("cpu")


def preview(given: Settings) -> DataSheet:
    source = open_source(given.data.source, Request.from_settings(given))
    layout = DataLayout.from_settings(
        auto.from_survey(
            Recipe.from_settings(given), registry.build_methods(given), source.survey(), None
        )
    )
    checks.check(layout.settings, layout.clients)
    pool, read = _read(source, layout)
    data, shape = layout.settings.data, (layout.channels, *layout.size)
    try:
        division = splits.divide(pool, layout.settings, layout.clients)
    except MuskoxError as error:
        warn(f"Training would refuse this. {error}")
        division = None
    used, folder = (
        np.flatnonzero(pool.parts != Part.UNUSED),
        source if isinstance(source, Folder) else None,
    )

    def counts(rows: Indices) -> dict[str, int]:
        found = np.bincount(pool.labels[rows], minlength=len(pool.classes))
        return dict(zip(pool.classes, found.tolist(), strict=True))

    sites, parts, clients = {}, {}, {}
    if pool.sites is not None:
        sites = {
            name: counts(used[pool.sites[used] == n]) for n, name in enumerate(pool.site_names)
        }
    if division:
        rows = np.concatenate(division.shards), division.validation, division.test
        parts = dict(zip(("train", "validation", "test"), map(counts, rows), strict=True))
        names = pool.site_names or client_names(layout.clients)
        clients = dict(zip(names, map(len, division.shards), strict=True))
    spans = [each.span for each in folder.extremes.values()] if folder else []
    sample = read.select(sample_evenly(np.arange(len(read.labels)), 2000))
    ends = [x.aminmax() for x, _ in sample.batches(16, _CPU)]
    return DataSheet(
        source=data.source,
        images=len(used),
        decoded=len(read.labels),
        classes=pool.classes,
        counts=counts(used),
        sites=sites,
        parts=parts,
        clients=clients,
        tables=folder.index.tables if folder else [],
        groups=pool.group_count,
        grouped_by=folder.index.grouped_by if folder else None,
        input_shape=shape,
        stored_range=windowing.widest(spans),
        window=windowing.from_setting(data.window),
        pixel_range=(
            round(255 * min(float(e.min) for e in ends)),
            round(255 * max(float(e.max) for e in ends)),
        ),
        skipped=pool.skipped,
        shown=_pick_examples(read),
    )


def _read(source: Source, layout: DataLayout) -> tuple[Pool, Pool]:
    """All of it, and the part of it that has pixels."""
    if not isinstance(source, Folder) or (
        len(source.index.used) <= _MOST_PICTURES and source.pixel_count <= _MOST_PIXELS
    ):
        return (pool := layout.load(source)), pool
    rows, pixels = source.sample(_SAMPLED, layout.view)
    pool = source.outline(layout.view.window)
    assert pool.files is not None
    return pool, replace(
        pool,
        pixels=pixels,
        labels=pool.labels[rows],
        parts=pool.parts[rows],
        sites=None if pool.sites is None else pool.sites[rows],
        files=[pool.files[row] for row in rows],
    )


def _pick_examples(pool: Pool) -> list[Shown]:
    """A row for each class, at each site while they are few, where a site's quirks stand out."""
    by_site = pool.sites is not None and len(pool.site_names) * len(pool.classes) <= _SHOWN_ROWS
    sites, found = pool.sites if by_site else np.full(len(pool.labels), -1), []
    assert sites is not None
    for label, name in enumerate(pool.classes[:_SHOWN_CLASSES]):
        of_class = (pool.labels == label) & (pool.parts != Part.UNUSED)
        for site in np.unique(sites[of_class]).tolist():
            rows = sample_evenly(np.flatnonzero(of_class & (sites == site)), _IN_A_ROW)
            files = [pool.files[row] if pool.files else f"Image {row}" for row in rows.tolist()]
            title = name if site < 0 else f"{name}, at {pool.site_names[site]}"
            found.append(Shown(title, pool.select(rows).batch(slice(None), _CPU)[0].numpy(), files))
    return found
