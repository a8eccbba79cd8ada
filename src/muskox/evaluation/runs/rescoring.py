"""A stored run's settings, with the changes that a later command types."""

from muskox.config import keys, names
from muskox.config.resolved import Resolved
from muskox.config.settings import EvaluationSettings, replace
from muskox.config.values import AUTO
from muskox.methods import registry


def apply_changes(stored: Resolved, changes: keys.Flat) -> keys.Flat:
    """Attacks go with their options, and an eps with its norm, so one is not kept alone."""
    scoring, asked = stored.evaluation, keys.build(changes).evaluation
    if asked.model_fields_set & {"suite", "attacks"}:
        scoring = replace(scoring, attacks=[], options={})
    if _asks_for_linf(asked) and _is_scored_as_trained(stored):
        scoring = replace(scoring, norm="linf", eps=AUTO)
    if "norm" in asked.model_fields_set and asked.norm != scoring.norm:
        scoring = replace(scoring, eps=AUTO)
    return keys.table(replace(stored, evaluation=scoring)) | changes


def _asks_for_linf(asked: EvaluationSettings) -> bool:
    """As in training, these settings speak of L-infinity unless a norm is given with them."""
    return asked.suite in {"fatcc", "flats"} or bool(asked.model_fields_set & {"eps", "attacks"})


def _is_scored_as_trained(run: Resolved) -> bool:
    """Whether its norm and eps came from its training attack, as a patch's do."""
    if names.is_plugin("attack.name", run.attack.name):
        return False
    attack = registry.build_training_attack(run)
    return attack is not None and attack.threat == (run.evaluation.norm, run.evaluation.eps)
