"""A stored run's settings, with other scoring laid over them."""

from muskox.config import keys, names
from muskox.config.resolved import Resolved
from muskox.config.values import AUTO
from muskox.methods import registry


def overlaid(stored: Resolved, changes: keys.Flat) -> keys.Flat:
    """Attacks go with their options, and an eps with its norm, so one is not kept alone."""
    flat = keys.table(stored)
    if changes.keys() & {"evaluation.suite", names.SCORING}:
        flat = {k: v for k, v in flat.items() if not k.startswith("evaluation.options.")}
        flat[names.SCORING] = []
    if _leaves_its_own_threat(stored, changes):
        flat |= {"evaluation.norm": "linf", "evaluation.eps": AUTO}
    if changes.get("evaluation.norm", flat["evaluation.norm"]) != flat["evaluation.norm"]:
        flat["evaluation.eps"] = AUTO
    return flat | changes


def _leaves_its_own_threat(run: Resolved, overrides: keys.Flat) -> bool:
    """As in training, these settings speak of L-infinity unless a norm is given with them."""
    if names.is_plugin("attack.name", run.attack.name):
        return False
    attack = registry.training_attack(run)
    is_own = attack is not None and attack.threat == (run.evaluation.norm, run.evaluation.eps)
    is_papers = overrides.get("evaluation.suite") in {"fatcc", "flats"}
    return is_own and (is_papers or bool(overrides.keys() & {"evaluation.eps", names.SCORING}))
