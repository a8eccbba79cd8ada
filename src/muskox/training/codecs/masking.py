"""Hides a fixed-point change under the masks of secure aggregation."""

from collections.abc import Callable
from dataclasses import dataclass

from muskox.privacy.secure_aggregation import primitives
from muskox.training.codecs.change import Change


@dataclass(frozen=True)
class Masking:
    """It works in place. `masks` gives a site's own, or at the server those that cancel them."""

    masks: Callable[[], list[primitives.Mask]]

    def encode(self, change: Change) -> Change:
        primitives.apply_masks([change.sums["narrow"], change.sums["wide"]], self.masks())
        return change

    decode = encode
