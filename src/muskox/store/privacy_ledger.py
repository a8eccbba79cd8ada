"""Every noisy step taken on a client's images. It is written before the update leaves."""

from pydantic import Field

from muskox.documents import Document, Record


class Charge(Record):
    run: str
    client: int
    rate: float  # at which each image was sampled
    noise: float  # as a multiple of the clipping norm
    steps: int


class Ledger(Document):
    FAULT = "is damaged, so what has been spent is unknown. Restore it from a copy."

    charges: list[Charge] = Field(default=[])
    unprotected: list[str] = Field(default=[])  # runs that had no differential privacy

    def add(self, new: list[Charge]) -> "Ledger":
        merged = {each.changed(steps=0): each.steps for each in self.charges}
        for each in new:
            merged[each.changed(steps=0)] = merged.get(each.changed(steps=0), 0) + each.steps
        return self.changed(charges=[each.changed(steps=steps) for each, steps in merged.items()])


class LedgerIndex(Document):
    """By each ledger's path, hashes that stand for the images that it has paid for."""

    marks: dict[str, list[str]] = Field(default={})
