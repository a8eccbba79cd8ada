"""The requests that a coordinator sends, and the replies that a site may make.

Nothing else leaves a site. Any change here needs a new `PROTOCOL` in `transport/interface.py`.
A request's `do` is its name in the audit log.
"""

from typing import Annotated, Any, Literal

import safetensors.torch
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from muskox.config.settings import MOST_MASKED
from muskox.data.readers.folder.file_tree import MAX_FILES
from muskox.privacy.secure_aggregation.masker import Advert, Hex
from muskox.state import State, Task, Tensors, join_groups, split_groups
from muskox.store.evaluations import Evaluation, Finding, Share
from muskox.store.tensor_files import storable
from muskox.store.trade_curves import TradeCurves
from muskox.training.client.stat_names import MOST_STATS
from muskox.training.codecs.change import Change

MOST_CLASSES = 10_000
LONGEST_CLASS = 255
SMALL_REPLY = 2**22  # bytes, for any reply that holds no weights

Count = Annotated[int, Field(ge=0, le=MAX_FILES)]
Positive = Annotated[int, Field(ge=1, le=MAX_FILES)]
ByPeer = Annotated[dict[Hex, Hex], Field(max_length=MOST_MASKED)]
Level = Annotated[float, Field(ge=-1e12, le=1e12)]
Classes = Annotated[
    list[Annotated[str, Field(max_length=LONGEST_CLASS)]],
    Field(min_length=1, max_length=MOST_CLASSES),
]
_SHARED_FIGURES = {"images", "clean", "robust", "samples", "attacks", "by_eps", "by_corruption"}


class Header(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


class RunConfig(Header):
    """The settings that a coordinator shares with its sites."""

    settings: dict[str, Any]
    code: dict[str, str]  # each plug-in that they name, with a hash of its source


class Offer(Header):
    """What an invited site may read without joining."""

    config: RunConfig
    classes: list[str] | None = None  # once they are agreed
    peers: list[Hex] | None = None


class SurveyImages(Header):
    """Asks what the site's images are like."""

    do: Literal["look"] = "look"
    config: RunConfig
    salt: Hex


class SurveyReply(Header):
    channels: Literal[1, 3]
    size: tuple[Positive, Positive]
    uniform: bool
    window: tuple[Level, Level] | tuple[Level, Level, Literal["own"]] | None = None
    blinded: Annotated[list[Hex], Field(max_length=MOST_CLASSES)] = []  # see `set_intersection`
    names_its_classes: bool = False  # so it sends them, whatever the other sites have


class CompareClasses(Header):
    """Asks for the other sites' blinded classes, which come with it, to be blinded again."""

    do: Literal["compare"] = "compare"
    salt: Hex


class CompareReply(Header):
    compared: Literal[True] = True


class NoCommonClass(Header):
    """The site shares no class with any other. It gets no reply."""

    do: Literal["apart"] = "apart"


class Describe(Header):
    """Asks what the site holds, once it has read and divided its images by this config."""

    do: Literal["describe"] = "describe"
    config: RunConfig


class Prepare(Header):
    """The same, for a run that is settled. It comes before any other request of that run."""

    do: Literal["prepare"] = "prepare"
    run: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
    config: RunConfig
    classes: Classes
    peers: Annotated[list[Hex], Field(max_length=MOST_MASKED)] = []  # the keys of those that mask


class DescribeReply(Header):
    classes: Classes
    train: Positive
    validation: Count
    test: Count
    identity: Hex | None = None  # its public key, under secure aggregation


class ModelRequest(Header):
    counted: int  # the last round that used this site's update. It goes on from what it kept then


class Train(ModelRequest):
    do: Literal["train"] = "train"
    task: Task


class TrainReply(Header):
    """It comes with the tensors of the site's encoded change."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    round: int
    examples: int
    share: Annotated[float, Field(allow_inf_nan=True)] = 0.0  # in the mean, unless it is masked
    epsilon: Annotated[float, Field(ge=0)] | None = None  # spent in this run


# The five stages of a masked round. `secure_aggregation/masker.py` says what each is for.
class Advertise(Header):
    """The reply is an `Advert`."""

    do: Literal["advertise"] = "advertise"
    round: int


class Distribute(Header):
    do: Literal["distribute"] = "distribute"
    round: int
    adverts: Annotated[list[Advert], Field(max_length=MOST_MASKED)]


class SharesReply(Header):
    """Sealed shares, or revealed ones."""

    by_peer: ByPeer


class TrainMasked(ModelRequest):
    do: Literal["train-masked"] = "train-masked"
    task: Task
    boxes: ByPeer
    planned_shares: Annotated[float, Field(gt=0)]
    stats: Annotated[list[str], Field(max_length=MOST_STATS)]  # every site must send the same


class Confirm(Header):
    do: Literal["confirm"] = "confirm"
    round: int
    survivors: Annotated[list[Hex], Field(max_length=MOST_MASKED)]


class ConfirmReply(Header):
    signature: Hex


class Unmask(Header):
    do: Literal["unmask"] = "unmask"
    round: int
    signatures: ByPeer


class Evaluate(ModelRequest):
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
    point: SitePoint | None  # None where the site holds no image out


class Finish(ModelRequest):
    """Delivers the final model, and asks for its score."""

    do: Literal["finish"] = "finish"
    round: int


class FinishReply(Header):
    round: int
    score: Evaluation | None
    trade: TradeCurves | None = None


class Leave(Header):
    """It gets no reply."""

    do: Literal["leave"] = "leave"


class Failure(Header):
    """An error's own text may name files, so it stays at the site."""

    failed: Literal["settings", "error", "stale", "diverged", "budget"]


AnyRequest = (
    SurveyImages
    | CompareClasses
    | NoCommonClass
    | Describe
    | Prepare
    | Train
    | Evaluate
    | Finish
    | Leave
    | Advertise
    | Distribute
    | TrainMasked
    | Confirm
    | Unmask
)
REQUESTS: TypeAdapter[AnyRequest] = TypeAdapter(Annotated[AnyRequest, Field(discriminator="do")])


def shareable(evaluation: Evaluation) -> Evaluation:
    """By class it has the tallies alone, and of warnings the codes: their text counts images."""
    warnings, tallies = [Finding(code=code) for code in evaluation.codes], evaluation.tallies
    if tallies and len(tallies.model_dump_json()) > SMALL_REPLY // 2:
        tallies = None
    figures = evaluation.model_dump(include=_SHARED_FIGURES)
    return Evaluation(**figures, warnings=warnings, tallies=tallies)


def pack(**groups: Tensors) -> bytes:
    return safetensors.torch.save(storable(join_groups(groups)))


def pack_state(state: State) -> bytes:
    """What a site needs of it."""
    return pack(weights=state.weights, shared=state.shared, pooled=state.pooled)


def pack_change(change: Change) -> bytes:
    return pack(weights=change.end, stats=change.stats, sums=change.sums)


def unpack(data: bytes) -> dict[str, Tensors]:
    return split_groups(safetensors.torch.load(data))
