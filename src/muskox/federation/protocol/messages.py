"""The orders that a coordinator gives, and the replies that a site may make.

Nothing else leaves a site. Both ends run the same version, so this needs no version of its own.
"""

from typing import Annotated, Any, Literal

import safetensors.torch
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from muskox.config.settings import MOST_MASKED
from muskox.core import Task, Tensors, grouped, joined
from muskox.data.readers.folder.file_tree import MAX_FILES
from muskox.store.evaluations import Evaluation, Finding, Share
from muskox.store.tensor_files import storable
from muskox.training.client.statistics import MOST_STATS

MOST_CLASSES = 10_000
LONGEST_CLASS = 255
SMALL_REPLY = 2**22  # bytes, for any reply that holds no weights

Count = Annotated[int, Field(ge=0, le=MAX_FILES)]
Positive = Annotated[int, Field(ge=1, le=MAX_FILES)]
Hex = Annotated[str, Field(pattern=r"^(?:[0-9a-f]{2})+$", max_length=256)]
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


class Terms(Header):
    settings: dict[str, Any]
    code: dict[str, str]  # each plug-in that they name, with a hash of its source


class Offer(Header):
    """What an invited site may read without joining."""

    terms: Terms
    classes: list[str] | None = None  # once they are agreed
    peers: list[Hex] | None = None


class Look(Header):
    do: Literal["look"] = "look"
    terms: Terms
    salt: Hex


class Surveyed(Header):
    channels: Literal[1, 3]
    size: tuple[Positive, Positive]
    uniform: bool
    window: tuple[Level, Level] | None = None
    blinded: Annotated[list[Hex], Field(max_length=MOST_CLASSES)] = []  # its classes: see `overlap`
    names_its_classes: bool = False  # so it sends them, whatever the other sites have


class Compare(Header):
    """Asks for the other sites' blinded classes, which come with it, to be blinded again."""

    do: Literal["compare"] = "compare"
    salt: Hex


class Compared(Header):
    compared: Literal[True] = True


class Apart(Header):
    """The site shares no class with any other. It gets no reply."""

    do: Literal["apart"] = "apart"


class Describe(Header):
    """Asks what the site holds, once it has read and divided its images by these terms."""

    do: Literal["describe"] = "describe"
    terms: Terms


class Prepare(Header):
    """The same, for a run that is settled. It comes before any other order of that run."""

    do: Literal["prepare"] = "prepare"
    run: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
    terms: Terms
    classes: Classes
    peers: Annotated[list[Hex], Field(max_length=MOST_MASKED)] = []  # the keys of those that mask


class Declared(Header):
    classes: Classes
    train: Positive
    validation: Count
    test: Count
    identity: Hex | None = None  # its public key, under secure aggregation


class WithModel(Header):
    counted: int  # the last round that used this site's update. It goes on from what it kept then


class Train(WithModel):
    do: Literal["train"] = "train"
    task: Task


class Trained(Header):
    round: int
    examples: int
    epsilon: Annotated[float, Field(ge=0)] | None = None  # spent in this run


# The five stages of a masked round. `secure/masker.py` says what each is for.
class Advertise(Header):
    do: Literal["advertise"] = "advertise"
    round: int


class Advert(Header):
    identity: Hex
    channel: Hex
    mask: Hex
    signature: Hex


class Distribute(Header):
    do: Literal["distribute"] = "distribute"
    round: int
    adverts: Annotated[list[Advert], Field(max_length=MOST_MASKED)]


class ForEachPeer(Header):
    """Sealed shares, or revealed ones."""

    by_peer: ByPeer


class TrainMasked(WithModel):
    do: Literal["train-masked"] = "train-masked"
    task: Task
    boxes: ByPeer
    planned_shares: Annotated[float, Field(gt=0)]
    stats: Annotated[list[str], Field(max_length=MOST_STATS)]  # every site must send the same


class Confirm(Header):
    do: Literal["confirm"] = "confirm"
    round: int
    survivors: Annotated[list[Hex], Field(max_length=MOST_MASKED)]


class Confirmed(Header):
    signature: Hex


class Unmask(Header):
    do: Literal["unmask"] = "unmask"
    round: int
    signatures: ByPeer


class Watch(WithModel):
    """Asks for a point of the learning curves."""

    do: Literal["watch"] = "watch"
    round: int


class SitePoint(Header):
    on: Literal["validation", "test"]
    images: Positive
    clean: Share
    pgd: Share


class Watched(Header):
    round: int
    point: SitePoint | None  # None where the site holds no image out


class Finish(WithModel):
    """Delivers the final model, and asks for its score."""

    do: Literal["finish"] = "finish"
    round: int


class Finished(Header):
    round: int
    score: Evaluation | None


class Leave(Header):
    """It gets no reply."""

    do: Literal["leave"] = "leave"


class Failed(Header):
    """An error's own text may name files, so it stays at the site."""

    failed: Literal["settings", "error", "stale", "diverged", "budget"]


AnyOrder = (
    Look
    | Compare
    | Apart
    | Describe
    | Prepare
    | Train
    | Watch
    | Finish
    | Leave
    | Advertise
    | Distribute
    | TrainMasked
    | Confirm
    | Unmask
)
ORDERS: TypeAdapter[AnyOrder] = TypeAdapter(Annotated[AnyOrder, Field(discriminator="do")])


def shareable(evaluation: Evaluation) -> Evaluation:
    """By class it has the tallies alone, and of warnings the codes: their text counts images."""
    warnings, tallies = [Finding(code=code) for code in evaluation.codes], evaluation.tallies
    if tallies and len(tallies.model_dump_json()) > SMALL_REPLY // 2:
        tallies = None
    figures = evaluation.model_dump(include=_SHARED_FIGURES)
    return Evaluation(**figures, warnings=warnings, tallies=tallies)


def pack(**groups: Tensors) -> bytes:
    return safetensors.torch.save(storable(joined(groups)))


def unpack(data: bytes) -> dict[str, Tensors]:
    return grouped(safetensors.torch.load(data))
