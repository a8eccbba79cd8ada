"""An evaluation, in its one shape: a run's, a site's, the sites' together, or a sweep's."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import Field, computed_field, model_validator

from muskox import migrations
from muskox.documents import Document, Record
from muskox.store.trade_curves import TradeCurves

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=10**12)]
Name = Annotated[str, Field(max_length=200)]
Place = Annotated[int, Field(ge=0, le=10**6)]
Interval = tuple[Share, Share]
PLUGIN = "plug-in"  # the kind of an attack that is not built in


class Row(Mapping[str, Any], Record):
    """A part of an evaluation. Users read its fields by key too, as in `row["name"]`."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


class Finding(Row):
    code: Annotated[str, Field(pattern=r"^[\w-]{1,48}$")]
    message: str = ""


class AttackRow(Row):
    name: Name
    kind: Name
    accuracy: Share
    alone: bool


class ClassRow(Row):
    name: str
    images: int
    clean: Share
    samples: int
    robust: Share | None
    sample_clean: Share | None = None  # on the images that were attacked


class EpsRow(Row):
    eps: Annotated[float, Field(ge=0, le=1e9)]
    accuracy: Share


class ClassFigures(Row):
    """One class against all the others."""

    name: str
    images: int
    right: int
    sensitivity: Share
    sensitivity_interval: Interval
    specificity: Share | None
    specificity_interval: Interval | None
    precision: Share | None
    auc: Share | None


class Confused(Row):
    true: str
    given: str
    images: int


class Figures(Row):
    images: int
    accuracy: Share
    interval: Interval
    balanced: Share  # the mean sensitivity
    auc: Share | None  # the mean over the classes
    classes: list[ClassFigures]
    confusion: list[Confused]  # the cells that are not empty
    unscored: list[str] = Field(default=[])  # the classes that have no image here

    @property
    def missed(self) -> list[ClassFigures]:
        """The classes that are mostly missed, where the accuracy gives no hint of it."""
        found = [
            row
            for row in self.classes
            if row.images > 2 and row.sensitivity < 0.5 and row.sensitivity <= self.accuracy - 0.2
        ]
        return sorted(found, key=lambda row: row.sensitivity) if self.accuracy >= 0.5 else []

    def tabulate(self, classes: list[str], most: int) -> dict[str, dict[str, int]]:
        """The confusion matrix, by the true class and then by the answer. Empty past `most`."""
        counts = {(cell.true, cell.given): cell.images for cell in self.confusion}
        named = {name for pair in counts for name in pair}
        rows = [row.name for row in self.classes] if len(named) <= most else []
        return {r: {c: counts.get((r, c), 0) for c in classes if c in named} for r in rows}

    @property
    def mistakes(self) -> list[Confused]:
        return sorted((c for c in self.confusion if c.true != c.given), key=lambda c: -c.images)


class Tally(Record):
    """Counts that add up across sites, and that give `Figures`. Classes go by their position."""

    answers: list[tuple[Place, Place, Count]]  # the true class, the given one, and the images
    scores: list[tuple[Place, Place, bool, Count]]  # a class, a bin, whether they are of it, images
    pairs: dict[int, Count] = Field(default={})  # of one patient's images, by class; -1 is all


class Tallies(Record):
    clean: Tally
    attacked: Tally | None


class OnItsOwn(Record):
    clean: Share
    balanced: Share
    robust: Share | None


class SiteRow(Record):
    site: str
    has_model: bool
    is_private: bool = False  # it keeps its own figures to itself
    images: int = 0
    clean: float | None = None
    robust: float | None = None
    samples: int | None = None
    sample_clean: Share | None = None  # on the images that were attacked
    interval: tuple[float, float] | None = None  # of `robust`
    clean_interval: Interval | None = None
    balanced: Share | None = None
    classes: list[ClassFigures] = Field(default=[])
    alone: OnItsOwn | None = None  # a model that this site trained alone, on the same test images


class Evaluation(Document):
    """Public as `muskox.Score`. Accuracies are fractions. Without an attack, `robust` is None."""

    rounds: int = 0
    on: str = "test"
    augment: list[str] = Field(default=[])
    surrogate: str | None = None
    trade: float = 0.0  # above 0, the figures are of the model with its adviser
    sites: int | None = None
    left_out: int = 0
    suite: Name = "none"
    images: Count
    clean: Share
    robust: Share | None = None
    samples: Count | None = None
    interval: Interval | None = None
    withstood: str = ""  # 1 or 0 for each attacked image in turn, so that models can be paired
    eps: float | None = None
    norm: Name | None = None
    warnings: Annotated[list[Finding], Field(max_length=64)] = Field(default=[])
    attacks: Annotated[list[AttackRow], Field(max_length=256)] = Field(default=[])
    by_class: list[ClassRow] = Field(default=[])
    by_eps: Annotated[list[EpsRow], Field(max_length=64)] = Field(default=[])
    by_corruption: Annotated[dict[Name, Share], Field(max_length=64)] = Field(default={})
    backdoor: Share | None = None
    clean_figures: Figures | None = None
    attacked_figures: Figures | None = None
    sample_figures: Figures | None = None  # clean, on the attacked images, if those are not all
    by_site: list[SiteRow] = Field(default=[])
    tallies: Tallies | None = None  # at a site, for its coordinator

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if (self.robust is None) != (self.samples is None):
            raise ValueError("robust and samples go together")
        return self

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        """The headline alone, since the tables fill pages."""
        shown = "clean robust interval images samples suite eps norm warnings"
        return ((name, getattr(self, name)) for name in shown.split())

    @computed_field  # type: ignore[prop-decorator]
    @property
    def sample_clean(self) -> float:
        """The clean accuracy of the images that were attacked, which `robust` is to be held to."""
        if self.sample_figures:
            return self.sample_figures.accuracy
        is_known = self.by_eps and self.samples != self.images and not self.trade
        return self.by_eps[0].accuracy if is_known else self.clean

    @property
    def worst_first(self) -> list[ClassRow]:
        """The classes that were attacked, then the others."""
        return sorted(self.by_class, key=lambda row: (not row.samples, row.robust or 0, row.clean))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def worst_class(self) -> ClassRow | None:
        return next(iter(self.worst_first), None)

    @property
    def codes(self) -> list[str]:
        return sorted({warning.code for warning in self.warnings})

    @property
    def is_collapsed(self) -> bool:
        return "collapsed" in self.codes


class EarlierRound(Evaluation):
    @computed_field  # type: ignore[prop-decorator]
    @property
    def round(self) -> int:
        return self.rounds


SUMMED = ""  # no site has this name


class SiteScores(Document):
    """The sites that have the final model, with the scores that they have shared."""

    FORMAT = 2
    FAULT = "is not as muskox wrote it. Delete it, and the sites will score the model again."

    asked: str  # tells this model and this evaluation from any earlier ones
    sizes: tuple[float, float] | None = None  # eps, and the step of PGD as a share of it
    sites: dict[str, Evaluation | None]
    trades: dict[str, TradeCurves] = Field(default={})
    losses: dict[str, list[float]] = Field(default={})  # on validation images, by temperature
    is_sum_due: bool = False  # the masked sum of the others, which goes under `SUMMED`

    migrated = staticmethod(migrations.site_scores)


_FOREIGN = {"clothes": "Foreign: Fashion-MNIST's clothes", "patterns": "Foreign: random blobs"}


class Refusals(Record):
    pictures: str  # "test", "validation", or a kind of foreign ones
    images: int
    refused: int
    attacked: int  # the first of them. The attacker wants the model's own refused, and no others
    refused_under_attack: int

    @property
    def label(self) -> str:
        return _FOREIGN.get(self.pictures, f"Its own {self.pictures} images")


class UnknownRecord(Document):
    """What `unknown.safetensors` says about the check for pictures of no known class."""

    rounds: int
    uses_adviser: bool  # its features, and not the model's own
    validated: int  # the images that set its threshold
    rates: list[Refusals] = Field(default=[])
