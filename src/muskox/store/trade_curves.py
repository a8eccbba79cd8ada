"""`trade.json`: clean against robust accuracy, as the adviser is asked about more images."""

from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import Field

from muskox.documents import Document, Record

# The same for every run, so that sites' counts add up. Format 1 is of these.
THRESHOLDS = (0.0, *(round(0.02 * 1.1**step, 4) for step in range(79)))

_Count = Annotated[int, Field(ge=0, le=10**12)]
_Counts = Annotated[list[_Count], Field(min_length=len(THRESHOLDS), max_length=len(THRESHOLDS))]


class TradeCounts(Record):
    images: Annotated[_Count, Field(ge=1)]
    adviser: _Count  # how many of them it gets right alone
    clean: _Counts  # and the mixture, at each threshold
    samples: Annotated[_Count, Field(ge=1)]  # those that were attacked
    robust: _Counts

    @classmethod
    def add_up(cls, parts: Iterable[Self | None]) -> Self | None:
        if not (found := [each for each in parts if each]):
            return None
        return cls(
            images=sum(each.images for each in found),
            adviser=sum(each.adviser for each in found),
            clean=[*map(sum, zip(*(each.clean for each in found), strict=True))],
            samples=sum(each.samples for each in found),
            robust=[*map(sum, zip(*(each.robust for each in found), strict=True))],
        )

    def point(self, step: int) -> tuple[float, float]:
        """The robust accuracy and the clean one, at that threshold."""
        return self.robust[step] / self.samples, self.clean[step] / self.images

    def fit(self, points: float) -> int:
        """The last threshold that can be expected to cost no more than so many robust points.

        A new image counts as one more that is lost, which allows for how few there are here.
        """
        allowed = points / 100 * (self.samples + 1) - 1
        step = max(0, sum(self.robust[0] - each <= allowed for each in self.robust) - 1)
        helps = self.adviser > self.clean[0] and self.clean[step] >= self.clean[0]
        return step if helps else 0


class TradeCurves(Document):
    rounds: int
    eps: float
    validation: TradeCounts | None  # it fits --trade
    test: TradeCounts | None  # it is only shown
    exported: float = 0.0  # the --trade of the last export

    @property
    def shown(self) -> TradeCounts | None:
        return self.test or self.validation

    def point(self, trade: float) -> tuple[float, float] | None:
        """On the images that are shown."""
        step = self.validation.fit(trade) if self.validation else 0
        return self.shown.point(step) if self.shown else None
