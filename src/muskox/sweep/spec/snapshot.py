"""`sweep.json`: the defaults and presets that a sweep's folder began with.

Rows are planned from these, so that a release with better ones neither trains finished rows again
nor mixes two recipes in one table.
"""

from functools import cache
from pathlib import Path

from pydantic import Field

from muskox import migrations
from muskox.config import keys, recipes
from muskox.config.keys import Flat
from muskox.documents import Document, digest
from muskox.methods import registry

FILE = "sweep.json"


class SweepFile(Document):
    FAULT = "was not written by muskox. Choose another --out."


class Snapshot(SweepFile):
    FORMAT = 2

    defaults: Flat  # of every setting, and of every built-in method's options
    presets: dict[str, Flat]
    for_photos: Flat = Field(default={})  # the preset that rows on photos get unasked
    # In format 1: what fills their `auto`, once a run has seen its images.
    for_colour: Flat = Field(default={})

    migrated = staticmethod(migrations.sweep_folder)

    def expand(self, preset: str | None) -> Flat:
        """What a preset sets, or a settings file, which may name a preset."""
        if preset is None or preset in self.presets:
            return self.presets.get(preset or "", {})
        recipe = recipes.read(preset)
        return recipes.overlay(self.expand(recipe.preset), recipe.typed)

    def key(self, flat: Flat) -> str:
        """A hash that leaves the defaults out, so that a new setting does not change it."""
        usual = self.defaults
        return digest({k: v for k, v in flat.items() if k not in usual or v != usual[k]})[:16]


@cache
def current() -> Snapshot:
    presets = {name: keys.to_given(recipes.load(name)) for name in recipes.presets()}
    return Snapshot(
        defaults={key: value for key, value in registry.defaults().items() if value is not None},
        presets=presets,
        for_photos=presets[recipes.PHOTOS],
    )


def load(folder: Path | None) -> Snapshot:
    """The folder's own, with any setting or preset that has been added since."""
    today = current()
    stored = (Snapshot.read_if_there(folder.expanduser() / FILE) if folder else None) or today
    return stored.changed(
        defaults=today.defaults | stored.defaults, presets=today.presets | stored.presets
    )
