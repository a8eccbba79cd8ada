"""Building a model by name, outside a run."""

from muskox import rng
from muskox.config import keys
from muskox.models import factory
from tests.support.common import resolved


def build(name, shape, classes=10, **options):
    fields = {"mean": 0.5, "std": 0.25, "widths": [10, 20, 120, 80]} | options
    with rng.fork(0):
        return factory.build(
            resolved(keys.flatten({"model": {"name": name} | fields})).model,
            shape,
            [*map(str, range(classes))],
        )
