"""The requests that a coordinator sends, and the replies that a site may make.

Nothing else leaves a site. Any change here needs a new `PROTOCOL` in `transport/interface.py`.
A request's `do` is its name in the audit log.
"""

import re
from typing import Annotated, Any, Literal

import safetensors.torch
from pydantic import Field, TypeAdapter

from muskox.config.settings import MOST_MASKED
from muskox.data.readers.folder.file_tree import MAX_FILES
from muskox.privacy.secure_aggregation.rules import Advert, ByPeer, Cohort, Hex, Label, Peers, Sent
from muskox.state import Task, Tensors, Update, join_groups, split_groups
from muskox.store.evaluations import Evaluation, Finding, Share
from muskox.store.tensor_files import storable
from muskox.store.trade_curves import TradeCurves
from muskox.training.codecs.change import Scales

MOST_CLASSES = 10_000
LONGEST_CLASS = 255
UNNAMED = "class-"  # begins the code of a class that only one site holds
MOST_COMPARED = 2**16  # sites times classes
TEMPERATURES = [2 ** (step / 8) for step in range(-48, 49)]
PARTS = ("weights", "stats", "sums", "measured")  # of an update
SMALL_REPLY = 2**22  # bytes, for any reply that holds no weights

Header = Sent
Count = Annotated[int, Field(ge=0, le=MAX_FILES)]
Positive = Annotated[int, Field(ge=1, le=MAX_FILES)]
Level = Annotated[float, Field(ge=-1e12, le=1e12)]
Classes = Annotated[
    list[Annotated[str, Field(max_length=LONGEST_CLASS)]], Field(max_length=MOST_CLASSES)
]
Adverts = Annotated[list[Advert], Field(max_length=MOST_MASKED)]
_SHARED_FIGURES = {"images", "clean", "robust", "samples", "attacks", "by_eps", "by_corruption"}
_SHARED_FIGURES |= {"left_out"}


class RunConfig(Header):
    """The settings that a coordinator shares with its sites."""

    settings: dict[str, Any]
    code: dict[str, str]  # each plug-in that they name, with a hash of its source


class Offer(Header):
    """What an invited site may read without joining."""

    config: RunConfig
    classes: list[str] | None = None  # once they are agreed
    peers: Peers | None = None


class SurveyImages(Header):
    """Asks what the site's images are like."""

    do: Literal["look"] = "look"
    config: RunConfig


class SurveyReply(Header):
    channels: Literal[1, 3]
    size: tuple[Positive, Positive]
    uniform: bool
    has_mixed_shapes: bool = False
    window: tuple[Level, Level] | tuple[Level, Level, Literal["own"]] | None = None
    identity: Hex  # its public key
    room: Annotated[int, Field(ge=0, le=2 * MOST_CLASSES)]  # that its classes take, rounded up


class Describe(Header):
    """Asks what the site holds, once it has read and divided its images by this config."""

    do: Literal["describe"] = "describe"
    config: RunConfig
    common: Classes | None = None  # the names that two sites have, where they were compared


class Prepare(Header):
    """The same, for a run that is settled. It comes before any other request of that run."""

    do: Literal["prepare"] = "prepare"
    run: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
    config: RunConfig
    classes: Annotated[Classes, Field(min_length=1)]
    peers: Peers = Field(default=[])  # the founders' keys, in a masked run


class DescribeReply(Header):
    classes: Classes  # in a masked run, only those that its owner has listed
    train: Positive
    validation: Count
    test: Count
    identity: Hex | None = None  # its public key, under secure aggregation


class _OfModel(Header):
    counted: int  # the last round that used this site's update. It goes on from what it kept then


class Train(_OfModel):
    do: Literal["train"] = "train"
    task: Task
    cohort: Cohort | None = None  # in a masked run, as are the scales
    scales: Scales | None = None


class TrainReply(Header):
    """It comes with the site's masked words, or else with its update."""

    round: int
    examples: int
    epsilon: Annotated[float, Field(ge=0)] | None = None  # spent in this run


# The stages of a masked sum, with `Train` or `AddUp` as the third. See `masker.py`. In training, a
# round's last two stages may carry the next round's first two, which saves two round trips.
class Advertise(Header):
    """The reply is an `Advert`."""

    do: Literal["advertise"] = "advertise"
    label: Label
    founders: Peers = Field(default=[])  # before a run has any


class Distribute(Header):
    do: Literal["distribute"] = "distribute"
    label: Label
    adverts: Adverts


class DistributeReply(Header):
    boxes: ByPeer  # its shares, sealed for each founder


class AddUp(Header):
    """Asks for the site's classes, or for the figures that it has just been asked to find."""

    do: Literal["add"] = "add"
    label: Label
    cohort: Cohort = Cohort(sites=[], panel=[], boxes={})
    room: Annotated[int, Field(ge=0, le=MOST_COMPARED)] = 0  # for each site's classes
    outline: Evaluation | None = None  # the rows of a score


class AddUpReply(Header):
    added: Literal[True] = True


class Confirm(Header):
    do: Literal["confirm"] = "confirm"
    label: Label
    survivors: Peers
    goes_on: bool = False  # it also asks for an advert for the next round


class ConfirmReply(Header):
    signature: Hex
    advert: Advert | None = None


class Unmask(Header):
    do: Literal["unmask"] = "unmask"
    label: Label
    signatures: ByPeer
    adverts: Adverts = Field(default=[])  # for the next round


class UnmaskReply(Header):
    shares: ByPeer
    terms: str
    boxes: ByPeer | None = None  # for the next round


class Evaluate(_OfModel):
    """Asks for a point of the learning curves."""

    do: Literal["watch"] = "watch"
    round: int


class SitePoint(Header):
    on: Literal["validation", "test"]
    images: Positive
    clean: Share
    pgd: Share


class EvaluateReply(Header):
    round: int
    point: SitePoint | None  # None where it is kept for a masked sum, or there is none


class Finish(_OfModel):
    """Delivers the final model, and asks for its score."""

    do: Literal["finish"] = "finish"
    round: int


class FinishReply(Header):
    round: int
    score: Evaluation | None = None  # only where the site's owner shares it
    trade: TradeCurves | None = None
    losses: list[float] = Field(default=[], max_length=len(TEMPERATURES))  # at each of those
    outline: Evaluation | None = None  # the rows of a score that it keeps for the masked sum


class Leave(Header):
    """It gets no reply."""

    do: Literal["leave"] = "leave"


class Failure(Header):
    """An error's own text may name files, so it stays at the site."""

    failed: Literal["settings", "error", "stale", "signed", "budget", "lacking"]


Stage = Advertise | Distribute | Confirm | Unmask
ModelRequest = Train | Evaluate | Finish
AnyRequest = SurveyImages | Describe | Prepare | ModelRequest | Leave | AddUp | Stage
REQUESTS: TypeAdapter[AnyRequest] = TypeAdapter(Annotated[AnyRequest, Field(discriminator="do")])


def is_code(name: str) -> bool:
    return bool(re.fullmatch(UNNAMED + "[0-9a-f]{6}", name))


def shareable(evaluation: Evaluation) -> Evaluation:
    """By class it has the tallies alone, and of warnings the codes: their text counts images."""
    warnings, tallies = [Finding(code=code) for code in evaluation.codes], evaluation.tallies
    if tallies and len(tallies.model_dump_json()) > SMALL_REPLY // 2:
        tallies = None
    figures = evaluation.model_dump(include=_SHARED_FIGURES)
    return Evaluation(**figures, warnings=warnings, tallies=tallies)


def pack(**groups: Tensors) -> bytes:
    return safetensors.torch.save(storable(join_groups(groups)))


def select_tensors(update: Update) -> dict[str, Tensors]:
    return {part: getattr(update, part) for part in PARTS}


def unpack(data: bytes) -> dict[str, Tensors]:
    return split_groups(safetensors.torch.load(data))
