"""The figures that a table can show, by the names that head their columns."""

from collections.abc import Iterable

from muskox.store.evaluations import PLUGIN, Evaluation

CLEAN, ROBUST, MEAN, BACKDOOR = "Clean", "Robust", "Mean", "Backdoor"
ATTACKS = (
    "FGSM",
    "FFGSM",
    "BIM",
    "PGD-40",
    "Square",
    "Square-CE",
    "APGD-CE",
    "APGD-T",
    "FAB-T",
    "AutoAttack",
    "DeepFool",
    "Jitter",
    "One-Pixel",
)
TRANSFER = " transfer"
NAMES = (CLEAN, *(name + end for name in ATTACKS for end in ("", TRANSFER)), MEAN, ROBUST, BACKDOOR)


def extract(evaluation: Evaluation) -> dict[str, float]:
    """In percent. An attack that met only another's survivors has no figure of its own."""
    figures = {CLEAN: evaluation.clean}
    outside = [row.name for row in evaluation.attacks if row.kind == PLUGIN]
    for row in evaluation.attacks:
        name = row.name.replace(f",{TRANSFER}", TRANSFER)
        if row.alone and name.removesuffix(TRANSFER) in (*ATTACKS, *outside):
            figures[name] = row.accuracy
    direct = [figures[name] for name in ATTACKS if name in figures]
    if len(direct) > 1:
        figures[MEAN] = sum(direct) / len(direct)
    if evaluation.robust is not None:
        figures[ROBUST] = evaluation.robust
    if evaluation.backdoor is not None:
        figures[BACKDOOR] = evaluation.backdoor
    return {name: 100 * share for name, share in figures.items()}


def sort_names(names: Iterable[str]) -> tuple[str, ...]:
    """A transfer figure never stands without the one measured on the model itself."""
    wanted = {each for name in names for each in (name, name.removesuffix(TRANSFER))}
    every = (*NAMES[:-3], *sorted(wanted.difference(NAMES)), *NAMES[-3:])
    return tuple(name for name in every if name in wanted)
