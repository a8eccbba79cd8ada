"""The scaled-down form of a study, which shows in a minute that every part of it works."""

from dataclasses import replace

from muskox.config.keys import Flat
from muskox.config.settings import Settings
from muskox.sweep.spec.study import Table

NOTE = (
    "Scaled down: the first and last value of each axis, a tiny CNN, and short attacks without "
    "AutoAttack. These figures say nothing about the methods."
)
_SETTINGS = {
    "rounds": 3,
    "image_size": "auto",
    "data.share": 0.05,
    "data.validation": 0.1,
    "data.channels": "auto",
    "model.name": "cnn",
    "model.pretrained": False,
    "model.start": "none",
    "model.enlarge": "auto",
    "model.stages": "auto",
    "model.freeze": [],
    "model.small_stem": False,
    "model.widths": [4, 8, 32, 16],
    "model.mean": "auto",
    "model.std": "auto",
    "training.batch_size": 16,
    "training.epochs": 1,
    "training.steps": 0,
    "attack.eps": "8/255",
    "attack.step": "auto",
    "attack.steps": 2,
    "attack.ramp": 0,
    "evaluation.samples": 16,
    "evaluation.queries": 5,
    "evaluation.every": 0,
    "report.images": False,
}
_ATTACKS = {"fatcc": ["fgsm", "bim", "pgd", "square"], "quick": ["pgd"], "standard": ["pgd"]}
_LONG_ATTACKS = {"apgd-ce", "apgd-t", "fab-t", "autoattack"}


def shrink_table(full: Table) -> Table:
    axes = [replace(a, choices=a.choices[:: max(1, len(a.choices) - 1)]) for a in full.axes]
    return replace(full, axes=tuple(axes), by_round=min(full.by_round, 1))


def shrink_settings(full: Settings) -> Flat:
    """The changes to make."""
    scoring = full.evaluation
    attacks = ["pgd" if name in _LONG_ATTACKS else name for name in scoring.attacks]
    changes = _SETTINGS | {
        "evaluation.attacks": attacks or _ATTACKS.get(scoring.suite, []),
        "evaluation.last": min(scoring.last, 2),
    }
    if scoring.surrogate != "none" and (scoring.suite == "flats" or scoring.surrogate != "auto"):
        changes["evaluation.surrogate"] = "cnn"
    if full.model.head == "flat":  # which the CNN lacks
        changes["model.head"] = "auto"
    if full.data.split == "folders":
        changes["data.split"] = "iid"
    return changes
