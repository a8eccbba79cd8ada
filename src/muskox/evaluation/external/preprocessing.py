"""How a model's maker turns a picture into its input, and a check of what the maker left unsaid."""

import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from muskox.data.images import Images
from muskox.errors import MuskoxError
from muskox.evaluation.metrics import classify
from muskox.evaluation.target import Target

Size = tuple[int, int]
Framing = Callable[..., Image.Image]  # of a picture, and the model's `size`


@dataclass(frozen=True)
class Scaling:
    """For RGB in [0, 1]. The colours are reversed last."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    is_bgr: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        mean, std = (x.new_tensor(each).view(-1, 1, 1) for each in (self.mean, self.std))
        return ((x - mean) / std).flip(1) if self.is_bgr else (x - mean) / std

    def describe(self) -> str:
        if any(self.mean) or len(set(self.std)) > 1:
            return f"less {_list(self.mean)} and over {_list(self.std)}"
        return f"from 0 to {1 / self.std[0]:g}"

    def to_flags(self) -> str:
        flags = f"--set model.mean={_list(self.mean)} --set model.std={_list(self.std)}"
        return flags + " --bgr" * self.is_bgr


UNIT, BYTES, SIGNED = Scaling(), Scaling(std=(1 / 255,)), Scaling((0.5,), (0.5,))
IMAGENET = Scaling((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_USUAL = (UNIT, BYTES, SIGNED, IMAGENET, Scaling((0.485, 0.458, 0.4076), BYTES.std))  # Caffe's


@dataclass(frozen=True)
class Crop:
    """Keeps the middle `share` of the short side, as torchvision's Resize and CenterCrop do."""

    share: float
    interpolation: str = "bilinear"
    keeps_aspect: bool = True

    def __call__(self, image: Image.Image, size: Size) -> Image.Image:
        from torchvision.transforms import InterpolationMode, functional

        sides = [math.floor(side / self.share) for side in size]
        sides = sides[:1] if self.keeps_aspect and size[0] == size[1] else sides
        resized = functional.resize(image, sides, InterpolationMode(self.interpolation))
        cropped: Image.Image = functional.center_crop(resized, size)
        return cropped


@dataclass(frozen=True)
class Preprocessing:
    """What is a guess is checked against the usual alternatives."""

    scaling: Scaling = UNIT
    framing: Framing | None = None  # without one, pictures are stretched
    knows_scaling: bool = False
    knows_framing: bool = False

    def describe(self) -> str:
        if isinstance(self.framing, Crop):
            return f"cropped to the middle {self.framing.share:.1%}"
        return "resized in its own way" if self.framing else "stretched"

    def to_flags(self) -> str:
        share = f"{self.framing.share:g}" if isinstance(self.framing, Crop) else "none"
        crop = f" --crop {share}" * (not self.knows_framing)
        return (self.scaling.to_flags() * (not self.knows_scaling) + crop).strip()

    def list_rivals(self, channels: int) -> Iterator["Preprocessing"]:
        orders = (False, True) if channels == 3 else (False,)
        usual = [replace(s, is_bgr=b) for b in orders for s in _USUAL if len(s.mean) <= channels]
        scalings = [self.scaling, *usual * (not self.knows_scaling)]
        framings = [self.framing, *[None, Crop(1), Crop(0.875)] * (not self.knows_framing)]
        pairs = product(dict.fromkeys(framings), dict.fromkeys(scalings))
        return (replace(self, scaling=s, framing=f) for f, s in [*pairs][1:])


def refuse_doubt(
    target: Target,
    used: Preprocessing,
    sample: Callable[[Framing | None], Images],
    resize: Callable[[Tensor], Tensor],
    unordered: Sequence[str],
) -> None:
    """Stops where another usual way to run the model is clearly better. The images pick none.

    `unordered` is the outputs' classes, if their order is a guess.
    """

    def answer(way: Preprocessing, rows: Tensor | slice = slice(None)) -> Tensor:
        return classify(target, sample(way.framing).take(rows), lambda x: way.scaling(resize(x)))

    images = sample(used.framing)
    answers, labels = answer(used), images.labels
    right, better = answers == labels, dict[str, Tensor]()
    fewest = max(5, (~right).sum().item() / 4)
    if (~right).sum() < fewest:
        return
    for rival in used.list_rivals(images.pixels.shape[1]):
        if (answer(rival, ~right) == labels[~right]).sum() >= fewest:  # which rules most out
            marks = answer(rival) == labels
            better |= {rival.to_flags(): marks} if _is_better(marks, right) else {}
    for order, freedom in _list_orders(unordered, answers, labels):
        if _is_better(marks := torch.tensor(order)[answers] == labels, right, freedom):
            better[_name_order([unordered[n] for n in order])] = marks
    if better:
        kept = f"{used.to_flags()} {_name_order(unordered) if unordered else ''}".strip()
        best = sorted(better.items(), key=lambda each: -each[1].sum())[:4]
        rows = (
            f"\n  {each.float().mean():4.0%}  {flags}" for flags, each in [*best, (kept, right)]
        )
        raise MuskoxError(
            f"The model does not say how it is to be run, and on {len(labels)} of these images it "
            "does clearly better in another way than the one that was assumed, which comes last. "
            f"Find out which its maker uses, and add that to the command:{''.join(rows)}"
        )


def _is_better(marks: Tensor, right: Tensor, freedom: int = 0) -> bool:
    """By two deviations of a sign test, and an image for each choice that was fitted to them."""
    wins, losses = int((marks & ~right).sum()), int((right & ~marks).sum())
    return wins - losses - freedom > 2 * math.sqrt(wins + losses)


def _list_orders(
    classes: Sequence[str], answers: Tensor, labels: Tensor
) -> Iterator[tuple[list[int], int]]:
    """Each output's class: as Keras and torchvision sort folders, 10 before 2; and the best fit."""
    from scipy.optimize import linear_sum_assignment

    if classes:
        yield sorted(range(len(classes)), key=classes.__getitem__), 0
        used, places = np.unique(torch.stack([answers, labels]), return_inverse=True)
        votes, order = np.eye(len(used)) / 2, np.arange(len(classes))
        np.add.at(votes, tuple(places), 1)
        order[used] = used[linear_sum_assignment(votes, maximize=True)[1]]
        yield order.tolist(), int((order != np.arange(len(classes))).sum())


def _name_order(classes: Sequence[str]) -> str:
    listed = ",".join(classes) if len(classes) <= 30 else f"{','.join(classes[:30])},..."
    return f"--set {shlex.quote(f'data.classes={listed}')}"


def _list(values: Sequence[float]) -> str:
    return ",".join("1/255" if math.isclose(each, 1 / 255) else f"{each:.4g}" for each in values)
