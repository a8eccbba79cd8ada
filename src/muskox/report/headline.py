"""Which of a run's evaluations gives the verdict."""

from muskox.config.values import AUTO, number
from muskox.report.wording import Json

_UNMEASURED, _WEAK, _QUICK, _AUTOATTACK = range(4)


def choose(own: Json | None, evaluations: list[Json], settings: Json) -> Json | None:
    """The run's own, unless a stronger one attacked the same images at the same eps and norm."""
    rivals = [each for each in evaluations if own is None or images_of(each) == images_of(own)]
    if own is not None and own["robust"] is not None:
        rivals = [e for e in rivals if _threat(e) == _threat(own) and _is_no_weaker(e, own)]
    else:
        eps = settings["attack.eps" if settings["evaluation.eps"] == AUTO else "evaluation.eps"]
        planned = (number(eps), settings["evaluation.norm"])
        rivals = [each for each in rivals if _threat(each) == planned] or rivals
    best = max(([own] if own else []) + rivals, key=_strength, default=None)
    return None if best is None else {k: v for k, v in best.items() if k != "format"}


def images_of(evaluation: Json) -> tuple[str, frozenset[str], int]:
    return evaluation["on"], frozenset(evaluation["augment"]), evaluation["images"]


def attacks_of(evaluation: Json) -> frozenset[str]:
    return frozenset(row["name"] for row in evaluation.get("attacks", []))


def _threat(evaluation: Json) -> tuple[float | None, str | None]:
    return evaluation.get("eps"), evaluation.get("norm")


def _tier(evaluation: Json) -> int:
    if evaluation["robust"] is None:
        return _UNMEASURED
    if evaluation["suite"] == "standard" or "AutoAttack" in attacks_of(evaluation):
        return _AUTOATTACK
    return _QUICK if evaluation["suite"] == "quick" else _WEAK


def _is_no_weaker(rival: Json, own: Json) -> bool:
    # The weak suites have no order among themselves: FGSM on more images does not beat PGD.
    return _tier(rival) > _WEAK or attacks_of(rival) >= attacks_of(own)


def _strength(evaluation: Json) -> tuple[int, int, float]:
    tier, samples = _tier(evaluation), evaluation.get("samples", 0)
    lowness = -(evaluation["robust"] or 0.0)
    if tier == _WEAK:
        return tier, len(attacks_of(evaluation)), samples + lowness
    return tier, samples, lowness
