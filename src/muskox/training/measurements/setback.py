"""Whether a client that stays within the bound is turning the model against the others' images.

Training never makes a model surer that its images are of other classes. A flipped update does.
"""

import math
from collections.abc import Iterator

import torch
from torch.nn import functional

from muskox.models.classifier import Classifier
from muskox.state import State, Task, Tensors, add_prefix, strip_prefix
from muskox.training.job import Job
from muskox.training.measurements.measurement import Measurement, count_by_class

SETBACK = "setback"  # a prefix in `State.pooled`
_FEWEST_ROUNDS, _CHECKS = 20, 10
_OF_CLASS, _FEWEST_OF_CLASS, _MOST_IMAGES = 16, 4, 1000
_TIMES_CHANCE, _USUAL_CLASSES, _LARGEST_LOSS = 3, 10, 1e3
_LEAST_LEAD = 0.3  # over chance, of a model that counts as good


class Setback(Measurement):
    by_class = ("images", "right", "loss")

    def is_due(self) -> bool:
        """Without the prior, or where clients take turns, skew alone can do as much."""
        settings = self.job.settings
        is_even = settings.objective.prior and settings.schedule.sampled == "all"
        is_time = self.state.round % max(3, settings.rounds // _CHECKS) == 2
        is_long = settings.rounds >= _FEWEST_ROUNDS and settings.clients > 1
        return self.job.is_clipped and is_even and is_time and is_long and settings.data.labelled

    def add_up(self, sums: Tensors, task: Task, model: Classifier) -> Iterator[None]:
        most = min(_MOST_IMAGES, _OF_CLASS * self.job.model.classes)
        for x, y in self.sample(self.job.shard(task), most).batches(_OF_CLASS, self.job.device):
            with torch.no_grad(), self.job.autocast():
                logits = model(x).float()
            losses = functional.cross_entropy(logits, y, reduction="none")
            losses = losses.nan_to_num(0).clamp(max=_LARGEST_LOSS)
            count_by_class(sums, y, right=logits.argmax(1) == y, loss=losses)
            yield

    def conclude(self, sums: Tensors) -> Tensors:
        """A fault counts only if the last check found it too, and it has not grown less."""
        attack, classes = self.job.settings.attack, self.job.model.classes
        images, judged = sums["images"].clamp(min=1), sums["images"] >= _FEWEST_OF_CLASS
        before = {k: float(v) for k, v in strip_prefix(SETBACK, self.state.pooled).items()}
        loss, worst = (sums["loss"] / images * judged).max(0)
        # The more classes there are, the further behind the worst one is by chance alone.
        loss = loss * (loss > math.log(_TIMES_CHANCE * classes * max(1, classes / _USUAL_CLASSES)))
        first = before.get("first", float(loss))  # a fresh last layer can begin sure, and wrong
        loss = loss * (loss >= first)
        lead = (sums["right"] / images)[judged].mean().nan_to_num(0) - 1 / classes
        # While eps rises, accuracy falls by design.
        is_steady = self.state.round > attack.ramp and not attack.lower
        best = max(before.get("best", 0), float(lead)) * is_steady
        has_fallen = best > _LEAST_LEAD and lead < best / 3
        found: dict[str, float | torch.Tensor] = {
            "first": first,
            "best": best,
            "loss": loss,
            "class": worst,
            "has_fallen": has_fallen,
            "is_misled": 0 < before.get("loss", 0) <= float(loss),
            "is_lost": bool(has_fallen and before.get("has_fallen")),
            "round": self.state.round,
        }
        return add_prefix(SETBACK, {name: torch.tensor(float(v)) for name, v in found.items()})


def was_checked(before: State, after: State) -> bool:
    """Whether the round between them checked the weights of `before`."""
    return bool(strip_prefix(SETBACK, after.pooled).get("round") == before.round)


def has_passed(after: State) -> bool:
    found = strip_prefix(SETBACK, after.pooled)
    return not found["loss"] + found["has_fallen"]


def explain(job: Job, state: State) -> str | None:
    found = strip_prefix(SETBACK, state.pooled)
    if found.get("is_misled"):
        name = job.model.class_names[int(found["class"])]
        return (
            f"the model grows surer that the training images of '{name}' are of other classes. A "
            "client is sending updates that work against its images, or has its labels mixed up, "
            "unless training.lr is too large"
        )
    if found.get("is_lost"):
        return (
            "the model has lost most of its accuracy on the training images. A client's updates "
            "have ruined it, unless training.lr or attack.eps is too large"
        )
    return None
