"""The attacks, and which of them each suite runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from torch import Tensor

from muskox.attacks.gradient import losses
from muskox.attacks.gradient.norms import Patch
from muskox.attacks.scoring import (
    autoattack,
    deepfool,
    finite_differences,
    one_pixel,
    patch_search,
    rivals,
)
from muskox.attacks.scoring.threat import SPARSE, Threat, pgd
from muskox.config.names import SCORING, is_plugin
from muskox.errors import MuskoxError, some
from muskox.evaluation.target import PROBED, Target

_LOSSES = {
    "bim": losses.cross_entropy,
    "pgd": losses.cross_entropy,
    "pgd-margin": losses.margin,
    "pgd-ranks": losses.margin,
    "jitter": losses.jitter,
}


class Kind(Enum):
    ONE_STEP = "one-step"
    ITERATED = "iterated"
    BLACK_BOX = "black-box"
    SEARCH = "search"
    PLUGIN = "plug-in"


@dataclass(frozen=True)
class SuiteAttack:
    label: str
    method: str
    kind: Kind
    steps: int | None = None  # or Square's queries, or APGD-T's targets
    stride: float = 0.25  # the step, as a share of eps
    transfer: bool = False

    def __call__(self, model: Target, x: Tensor, y: Tensor, threat: Threat, seed: int) -> Tensor:
        match self.method:
            case "differences":
                return finite_differences.attack(model, threat.around(x), y, model.batch_size)
            case "rivals":
                return rivals.attack(model, x, y, threat, self.steps)
            case "deepfool":
                return deepfool.attack(model, threat.around(x), y)
            case "patch-search":
                patch, tries = Patch(x, threat.eps), self.steps or 1
                return patch_search.attack(
                    model, patch, y, tries, has_gradient=model.tracks_gradients
                )
            case "one-pixel":
                return one_pixel.attack(model, x, y, int(threat.eps), model.batch_size, seed)
            case name if name not in _LOSSES:
                return autoattack.attack(name, model, x, y, threat, model.classes, seed, self.steps)
        return pgd(
            model,
            x,
            y,
            threat,
            steps=self.steps or 1,
            stride=self.stride,
            random_start=self.method != "bim",
            loss=_LOSSES[self.method],
            # A transfer attack is not done when it fools the surrogate.
            stop_early=not self.transfer and self.method != "pgd-ranks",
        )


@dataclass(frozen=True)
class Chain:
    """Attacks that each take on the images that the ones before them left unbroken."""

    attacks: tuple[SuiteAttack, ...]
    label: str | None = None  # reported as one attack, where there is a label


@dataclass(frozen=True)
class Triage:
    """The quick suite: one attack on every image, then others on those nearest to a wrong one."""

    first: SuiteAttack
    on_the_nearest: tuple[SuiteAttack, ...]
    patience: int  # failures in a row, after which each of those stops
    at_once: int  # the fewest images that are worth the overhead of a call
    probed: int  # survivors that a short Square checks
    for_other_eps: SuiteAttack


FGSM = SuiteAttack("FGSM", "bim", Kind.ONE_STEP, 1, stride=1)
FFGSM = SuiteAttack("FFGSM", "pgd", Kind.ONE_STEP, 1, stride=1.25)
# Most images that can be broken fall in a few steps. APGD would spend 100 on each.
SCREEN = SuiteAttack("PGD-10", "pgd", Kind.ITERATED, 10)
MARGIN = SuiteAttack("PGD-20 on the margin", "pgd-margin", Kind.ITERATED, 20)
SHORT_MARGIN = SuiteAttack("PGD-3 on the margin", "pgd-margin", Kind.ITERATED, 3, stride=1.25)
# AUC goes by the scores, which an attack that stops at the first wrong answer leaves too good.
FOR_AUC = SuiteAttack("PGD-20, for the AUC", "pgd-ranks", Kind.ITERATED, 20)
RIVALS = SuiteAttack("Margin, at 3 rivals", "rivals", Kind.ITERATED)
RESTARTS = SuiteAttack("Margin, with restarts", "rivals", Kind.ITERATED, 14)
SHORT_SQUARE = SuiteAttack("Square, 200 queries", "square", Kind.BLACK_BOX, 200)
LONG_SQUARE = SuiteAttack("Square, 5,000 queries", "square", Kind.BLACK_BOX)
DIFFERENCES = SuiteAttack("Finite differences", "differences", Kind.BLACK_BOX)
AUTOATTACK = (
    SCREEN,
    SuiteAttack("APGD-CE", "apgd-ce", Kind.ITERATED),
    SuiteAttack("APGD-T", "apgd-t", Kind.ITERATED),
    SuiteAttack("FAB-T", "fab-t", Kind.ITERATED),
    SuiteAttack("Square", "square", Kind.BLACK_BOX),
)
QUICK = AUTOATTACK[:3]
_SHORT_APGD_T = SuiteAttack("APGD-T at 3 rivals", "apgd-t", Kind.ITERATED, 3)
FOR_LARGE = Triage(RIVALS, (AUTOATTACK[1], _SHORT_APGD_T), 8, 1, 8, SHORT_MARGIN)
# A small model is cheap to attack, and its gradients are often rough.
FOR_SMALL = Triage(RESTARTS, QUICK[1:], 16, 32, PROBED, MARGIN)
# Rows that are there only for some models or images.
PROBES = {FGSM.label, SHORT_SQUARE.label, DIFFERENCES.label, LONG_SQUARE.label}
ONE_PIXEL = SuiteAttack("One-Pixel", "one-pixel", Kind.BLACK_BOX)
_PATCHES = {
    suite: (MARGIN, SuiteAttack(f"Patch search, {n} places", "patch-search", Kind.SEARCH, n))
    for suite, n in (("quick", 3), ("standard", 10))
}
_FOR_SPARSE = ("fgsm", "bim", "pgd", "jitter")
_PAPER_SUITES = {
    "fatcc": ("fgsm", "bim", "pgd", "square", "autoattack"),
    "flats": ("fgsm", "ffgsm", "square-ce"),
}
_TRANSFERRED = ("fgsm", "ffgsm", "pgd")


def check(suite: str, names: Sequence[str], norm: str) -> None:
    built_in = [name for name in names if not is_plugin(SCORING, name)]
    if "one-pixel" in built_in and norm != "l0":
        raise MuskoxError("one-pixel needs evaluation.norm=l0, with the number of pixels as eps.")
    fitting = {*_FOR_SPARSE, "one-pixel"}
    if norm in SPARSE and (
        others := {*(built_in if names else _PAPER_SUITES.get(suite, ()))} - fitting
    ):
        raise MuskoxError(
            f"{some(sorted(others))} cannot attack under the norm {norm}. Use the quick or "
            f"standard suite, or {some([*_FOR_SPARSE])}."
        )


def _ensemble(suite: str, norm: str) -> tuple[SuiteAttack, ...]:
    if norm == "patch":
        return _PATCHES[suite]
    if norm == "l0":
        return (MARGIN,) if suite == "quick" else (MARGIN, ONE_PIXEL)
    return QUICK if suite == "quick" else AUTOATTACK


def build_chains(
    suite: str,
    names: Sequence[str],
    *,
    stride: float,
    queries: int | None,
    transfer: bool,
    plugins: Mapping[str, SuiteAttack],
    norm: str = "linf",
) -> list[Chain]:
    """`names` replaces the suite's attacks. `stride` is the step of BIM and PGD."""
    check(suite, names, norm)
    by_name = {attack.method: attack for attack in AUTOATTACK} | {
        "fgsm": FGSM,
        "ffgsm": FFGSM,
        "bim": SuiteAttack("BIM", "bim", Kind.ITERATED, 10, stride),
        "pgd": SuiteAttack("PGD-40", "pgd", Kind.ITERATED, 40, stride),
        "square": SuiteAttack("Square", "square", Kind.BLACK_BOX, queries),
        "square-ce": SuiteAttack("Square-CE", "square-ce", Kind.BLACK_BOX, queries or 2000),
        "deepfool": SuiteAttack("DeepFool", "deepfool", Kind.ITERATED),
        "jitter": SuiteAttack("Jitter", "jitter", Kind.ITERATED, 40, stride),
        "one-pixel": ONE_PIXEL,
    }
    by_name |= {name: replace(attack, stride=stride) for name, attack in plugins.items()}
    names = list(dict.fromkeys(names or _PAPER_SUITES.get(suite, ())))
    found = [
        Chain(AUTOATTACK, "AutoAttack")
        if name == "autoattack"
        else Chain((by_name[name],), by_name[name].label)
        for name in names
    ] or [Chain(_ensemble(suite, norm))]
    if transfer:
        usual = [name for name in _TRANSFERRED if norm not in SPARSE or name in _FOR_SPARSE]
        for name in [name for name in names if name != "autoattack"] or usual:
            attack = replace(by_name[name], label=f"{by_name[name].label}, transfer", transfer=True)
            found.append(Chain((attack,), attack.label))
    return found
