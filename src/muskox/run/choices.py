"""What `auto` becomes. A setting that the user gave is never changed."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from muskox import cpu, machine
from muskox.config import keys, names
from muskox.config.resolved import Resolved
from muskox.config.settings import EDITION, Settings
from muskox.config.values import AUTO, show_radius
from muskox.data import class_names, depth, named
from muskox.data.images import Pool, Source, Survey
from muskox.data.transforms import STRENGTHS
from muskox.errors import MuskoxError
from muskox.events import warn
from muskox.methods import registry
from muskox.methods.registry import Methods
from muskox.models import catalogue, cnn, embedder, hub_models, timm_models
from muskox.run import photo_recipe
from muskox.run.warm_start import Start
from muskox.store.records import ModelCard

_SMALL = 48  # the longest side of what counts as a small image
_BACKBONE_SIDE, _HUB_SIDE = 64, 112  # a pretrained model sees images at least this large
_FEWEST_STEPS = 12  # for an average client in a round
_MOST_GPU_STREAMS = 8


@dataclass(frozen=True)
class Layout:
    """How the images are to be read and divided."""

    settings: Settings  # all but those that depend on the number of images, or on the machine
    channels: int
    size: tuple[int, int]
    clients: int
    kept_classes: list[str]  # those of the run that it starts from

    def load(self, source: Source) -> Pool:
        return source.load(self.channels, self.size, depth.of_setting(self.settings.data.window))

    def classes(self, found: list[str]) -> list[str]:
        """Fine-tuning keeps the classes that the new data lacks, unless it is another task."""
        kept = self.kept_classes
        places = class_names.positions(found, kept)
        if len(set(places) - {-1}) in (0, len(kept)) or self.settings.data.classes:
            return found
        return kept + [name for name, place in zip(found, places, strict=True) if place < 0]


@dataclass(frozen=True)
class Headcount:
    clients: int
    training_images: int
    here: int  # how many of the clients may train on this machine


class Choices:
    """A survey of the data gives the `layout`, and the count of its images gives the rest."""

    def __init__(
        self,
        given: Settings,
        methods: Methods,
        survey: Survey,
        earlier: keys.Flat,
        start: Start | None,
    ) -> None:
        self._given = keys.table(given)
        typed = keys.typed(given)  # a sweep's row has every key, which says nothing
        self._names_a_norm = "evaluation.norm" in typed and not typed >= keys.fields().keys()
        self._values = v = dict(self._given)
        # These depend on the machine or the network, and must not change when a run resumes.
        for key in ("model.pretrained", "precision", "threads"):
            self._fill(key, earlier.get(key, AUTO))
        self._fill("edition", earlier.get("edition", 1) if earlier else EDITION)
        self._require(methods)
        if given.privacy.adds_noise:
            v["objective.prior"] = False  # it would tie each image's gradient to all the labels
            self._fill("precision", "float32")
        self._file = start.file if start else None
        if start and start.card:
            self._from_start(start.card)
        elif start and v["model.name"] == AUTO:
            raise MuskoxError(
                "model.start is a file of weights alone. Set model.name to its model."
            )
        if start:
            v["model.pretrained"] = False
        self._for_data(survey)
        known = named.CONVENTIONS.get(v["data.source"])
        self._for_model(known, earlier)
        if self._is_photo_recipe:
            v |= photo_recipe.changes(v, keys.typed(given))
            v["training.flip"] &= (
                v["data.source"] != "svhn" or self._given["training.flip"]
            )  # digits
        self._for_training(known)
        _check_counts(v)
        height, width = v["image_size"]
        kept = start.card.classes if start and start.card and v["edition"] > 1 else []
        self.layout = Layout(keys.build(v), v["data.channels"], (height, width), v["clients"], kept)

    def resolved(self, count: Headcount, device: torch.device) -> Resolved:
        v = self._values
        v["clients"] = count.clients
        steps = math.ceil(count.training_images / count.clients / v["training.batch_size"])
        self._fill("training.epochs", math.ceil(_FEWEST_STEPS / steps))
        # bfloat16 gains nothing on the CNN, and a user's model may not be ready for it.
        may_mix = v["model.name"] != "cnn" and not catalogue.is_own(v["model.name"])
        self._fill(
            "precision", "bfloat16" if may_mix and machine.has_bfloat16(device) else "float32"
        )
        sampled = count.clients if v["schedule.sampled"] == "all" else v["schedule.sampled"]
        at_once, cores = min(sampled, count.here), cpu.cores()
        self._fill("threads", cores if v["backend"] == "eager" else max(1, cores // at_once))
        room = _MOST_GPU_STREAMS if device.type == "cuda" else max(1, cores // v["threads"])
        self._fill("workers", min(at_once, room))
        return keys.resolved(v)

    def picked(self, s: Resolved) -> str:
        """A line on the main choices that were left to us."""
        height, width = s.image_size
        split = f"Dirichlet {s.data.dirichlet:g}" if s.data.split == "dirichlet" else s.data.split
        split, window = split.replace("folders", "by site"), depth.of_setting(s.data.window)
        scored = s.evaluation.eps
        texts = {
            "model.name": f"model {s.model.name}" + ", pretrained" * s.model.pretrained,
            "model.stages": f"its first {s.model.stages} stages"
            * (s.model.stages < timm_models.STAGES),
            "model.enlarge": f"enlarged {s.model.enlarge:.3g} times inside"
            * (s.model.enlarge != 1),
            "image_size": f"image size {height}x{width}",
            "data.window": f"window {depth.show(window)}" if window else "",
            "data.split": f"split {split}",
            "attack.eps": f"eps {show_radius(s.attack.eps)}",
            "evaluation.eps": "" if scored == AUTO else f"scored at {show_radius(scored)}",
            "attack.name": f"attack {s.attack.name}",
        }
        if s.schedule.sampled != self._given["schedule.sampled"]:
            texts["training.epochs"] = f"one client a round, for {s.training.epochs} epochs"
        elif s.training.epochs != 1 and not s.training.steps:
            texts["training.epochs"] = f"{s.training.epochs} epochs a round, as clients are small"
        said = [text for key, text in texts.items() if text and self._given[key] == AUTO]
        return "; ".join(said + ["mirroring"] * (s.training.flip > self._given["training.flip"]))

    def _require(self, methods: Methods) -> None:
        for typed, (value, method) in methods.requires.items():
            ((key, wanted),) = keys.normalised({typed: value}).items()
            if (key, self._values[key]) == ("model.head", "unit"):  # a preset's, which gives way
                self._values[key] = AUTO
            self._fill(key, wanted)
            if self._values[key] != wanted:
                raise MuskoxError(
                    f"{method} needs {key}={str(value).lower()}, and it is "
                    f"{str(self._values[key]).lower()}. Set it so."
                )

    def _from_start(self, start: ModelCard) -> None:
        """A model that starts from another run's weights has that run's shape."""
        channels, *size = start.input_shape
        if start.model.name == names.OWN and self._values["model.name"] == AUTO:
            raise MuskoxError(
                "The run in model.start trained a module that was passed in Python, so pass it "
                "again: muskox.train(model=...)."
            )
        inherited = keys.flatten({"model": start.model.model_dump()})
        inherited |= {"data.window": list(start.window)} if start.window else {}
        for key, value in (inherited | {"data.channels": channels, "image_size": size}).items():
            if not keys.is_option(key) or self._values["model.name"] == start.model.name:
                self._fill(key, value)

    def _for_data(self, survey: Survey) -> None:
        v = self._values
        self._fill("data.channels", survey.channels)
        window = survey.window if v["edition"] > 1 else None
        self._fill("data.window", list(window) if window else "none")
        usual = "dirichlet" if v["data.labelled"] else "iid"
        self._fill("data.split", "folders" if survey.sites else usual)
        if v["data.labelled"] == (v["model.name"] == embedder.NAME):
            raise MuskoxError(
                "A classifier needs labels, and a face model is hardened without. For a face "
                "model, use `muskox faces harden`. Otherwise leave data.labelled on."
            )
        self._fill("clients", survey.sites or 5)
        if survey.sites and v["clients"] != survey.sites:
            raise MuskoxError(
                f"clients is {v['clients']}, but the data has {survey.sites} sites. "
                "Set clients=auto."
            )
        self._is_photo_recipe = self._suits_the_photo_recipe()
        if self._is_photo_recipe:
            v["model.name"], v["model.pretrained"] = photo_recipe.MODEL, True
        side = max(survey.size if v["image_size"] == AUTO else v["image_size"])
        photos = v["data.channels"] == 3 and side > _SMALL
        plain = not photos and self._given["model.pretrained"] is not True
        self._fill("model.name", "cnn" if plain else "resnet18")
        v["model.name"] = catalogue.canonical_name(v["model.name"])
        self._fill("image_size", _image_size(v["model.name"], survey))

    def _suits_the_photo_recipe(self) -> bool:
        """Colour images, and no setting that speaks of another model."""
        v = self._values
        is_open = all(v[f"model.{key}"] == AUTO for key in ("name", "widths", "small_stem"))
        if not (is_open and v["edition"] > 1 and v["data.channels"] == 3):
            return False
        if v["model.pretrained"] == AUTO:
            v["model.pretrained"] = self._can_fetch(photo_recipe.MODEL)
        return bool(v["model.pretrained"])

    def _for_model(self, known: named.Conventions | None, earlier: keys.Flat) -> None:
        v = self._values
        name = v["model.name"]
        if not catalogue.is_published(name):
            if self._given["model.pretrained"] is True:
                raise MuskoxError(f"{name} has no pretrained weights. Set model.pretrained=false.")
            v["model.pretrained"] = False
        if v["model.pretrained"] == AUTO:
            v["model.pretrained"] = v["model.small_stem"] is not True and self._can_fetch(name)
        usual = (known.mean, known.std) if known else ([0.5], [0.25])
        if catalogue.is_own(name):
            usual = [0.0], [1.0]
        elif v["model.pretrained"] and earlier.get("model.name") == name:
            usual = earlier["model.mean"], earlier["model.std"]
        elif v["model.mean"] == AUTO or v["model.std"] == AUTO:
            is_trained = catalogue.is_published(name) and (v["model.pretrained"] or self._file)
            usual = (is_trained and catalogue.normalisation(name, self._file)) or usual
        for key, values in zip(("model.mean", "model.std"), usual, strict=True):
            fits = len(values) in (1, v["data.channels"])
            self._fill(key, values if fits else [round(sum(values) / len(values), 3)])
        small_resnet = name in {"resnet18", "resnet34"} and max(v["image_size"]) <= _SMALL
        self._fill("model.small_stem", small_resnet and not (v["model.pretrained"] or self._file))
        self._fill("model.head", "linear")
        self._for_backbone(name, earlier)
        self._fill("model.widths", [16, 32, 120, 80])

    def _for_backbone(self, name: str, earlier: keys.Flat) -> None:
        v, is_from_hub = self._values, hub_models.is_name(name)
        side, least = max(v["image_size"]), _HUB_SIDE if is_from_hub else _BACKBONE_SIDE
        is_trained = v["model.pretrained"] or (self._file and catalogue.is_published(name))
        self._fill(
            "model.enlarge", min(32, max(1, least / side)) if is_trained and v["edition"] > 1 else 1
        )
        is_small = self._is_photo_recipe and side * v["model.enlarge"] <= 1.5 * _BACKBONE_SIDE
        self._fill("model.stages", timm_models.STAGES - is_small)
        if earlier.get("model.name") == name:
            self._fill("model.config", earlier.get("model.config", AUTO))
        if v["model.config"] == AUTO:
            v["model.config"] = hub_models.architecture(name, self._file) if is_from_hub else "none"
        self._fill("model.patch", earlier.get("model.patch", 1) if earlier else AUTO)
        if v["model.patch"] == AUTO:
            v["model.patch"] = catalogue.patch(name, v["model.config"]) if v["edition"] > 1 else 1

    def _can_fetch(self, name: str) -> bool:
        try:
            catalogue.pretrained_weights(name)
        except MuskoxError:
            if self._given["model.name"] != AUTO:
                raise
            warn(
                f"The pretrained weights {name} cannot be downloaded from huggingface.co, so the "
                "model starts from scratch, and will be much less accurate. Connect, and give "
                "another --out; or set model.pretrained=false to train from scratch unwarned."
            )
            return False
        return True

    def _for_training(self, known: named.Conventions | None) -> None:
        v = self._values
        is_cnn, side = v["model.name"] == "cnn", max(v["image_size"])
        fine_tunes = v["model.pretrained"] or (v["model.start"] != "none" and not is_cnn)
        self._fill("training.optimizer", "adamw" if fine_tunes else "sgd")
        self._fill("training.lr", 1e-3 if v["training.optimizer"] == "adamw" else 0.03)
        self._fill("training.shift", side // 16)
        self._fill("attack.eps", usual_eps(known, side))
        eps = v["attack.eps"]
        cheap = not is_cnn and eps <= 8 / 255 and v["attack.steps"] == AUTO
        self._fill(
            "attack.name", ("nfgsm" if self._is_photo_recipe else "ffgsm") if cheap else "pgd"
        )
        is_ours = all(self._given[key] == AUTO for key in ("attack.name", "attack.eps"))
        if self._is_photo_recipe and is_ours and v["attack.name"] == "nfgsm":
            self._fill("evaluation.eps", eps if v["evaluation.norm"] == "linf" else AUTO)
            v["attack.eps"] = eps = round(eps * photo_recipe.STRONGER * 510) / 510
        attack = registry.training_attack(v)
        assert attack is not None
        is_open = (v["evaluation.eps"], v["evaluation.norm"]) == (AUTO, "linf")
        is_open &= not self._names_a_norm
        is_usual = not v["evaluation.attacks"] and v["evaluation.suite"] not in {"fatcc", "flats"}
        if attack.threat and is_open and is_usual and v["edition"] > 1:
            v["evaluation.norm"], v["evaluation.eps"] = attack.threat
        self._fill("attack.steps", 1 if "attack.steps" in attack.ignores else 6 if eps > 0.2 else 3)
        self._fill("attack.step", min(0.999, attack.usual_step(eps, v["attack.steps"])))
        self._fill("corruption.strength", STRENGTHS.get(v["corruption.kind"], 1.0))

    def _fill(self, key: str, value: Any) -> None:
        if self._values.get(key, AUTO) == AUTO:
            self._values[key] = value


def usual_eps(known: named.Conventions | None, side: int) -> float:
    return known.eps if known else (8 if side <= _SMALL else 4) / 255


def _image_size(model: str, survey: Survey) -> list[int]:
    if model == "cnn" and min(survey.size) < cnn.MIN_SIDE:
        return [28, 28]
    if max(survey.size) <= _SMALL or (survey.uniform and catalogue.is_own(model)):
        return list(survey.size)
    return [32, 32] if model == "cnn" else [64, 64]


def _check_counts(v: keys.Flat) -> None:
    counts = {
        "clients": v["clients"],
        "schedule.sampled": v["clients" if v["schedule.sampled"] == "all" else "schedule.sampled"],
        "schedule.n_a": 0 if v["schedule.n_a"] == "all" else v["schedule.n_a"],
        "corruption.clients": v["corruption.clients"] * (v["corruption.kind"] != "none"),
    }
    for key, count in counts.items():
        is_drawn_each_round = key == "schedule.n_a" and v["schedule.method"] == "I"
        limit = "schedule.sampled" if is_drawn_each_round else "clients"
        if count > counts[limit]:
            raise MuskoxError(
                f"{key} is {count}, but {limit} is only {counts[limit]}. Lower {key}."
            )
    if (kind := v["corruption.kind"]) in {"resolution", "eyes"} and v["corruption.strength"] > 1:
        raise MuskoxError(
            f"For '{kind}', corruption.strength is a share of the side, like 120/224."
        )
