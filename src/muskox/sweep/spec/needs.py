"""What makes two cells need the same training, or the same score of it."""

from dataclasses import dataclass
from functools import cached_property

from muskox import plugin_loader
from muskox.config import keys, names
from muskox.config.keys import Flat
from muskox.documents import digest
from muskox.methods import registry

# How a run is carried out, which changes no figure beyond its last bits.
_MANNER = ("device", "workers", "threads", "evaluation.every", "report.")
# Where these change no weight, they still give the scoring its eps and its step.
_ATTACK_SIZES = tuple(
    f"attack.{key}" for key in ("name", "eps", "step", "patch", "radius", "options.")
)
LAST = "evaluation.last"
CODE = "code"  # among a training's or a scoring's settings: a hash of each plug-in's source


@dataclass(frozen=True)
class Need:
    """One row of a table with one seed: a training, and a score of some of its rounds."""

    training: Flat
    scoring: Flat
    manner: Flat
    rounds: tuple[int, ...]
    label: str  # the method's

    @cached_property
    def run_key(self) -> str:
        return key(registry.unusual(self.training))

    @property
    def settings(self) -> Flat:
        return {k: v for k, v in (self.training | self.scoring | self.manner).items() if k != CODE}

    @property
    def code(self) -> dict[str, str]:
        return {**self.training.get(CODE, {}), **self.scoring.get(CODE, {})}


def need(settings: Flat, by_round: int) -> Need:
    manner = {k: v for k, v in settings.items() if k.startswith(_MANNER)}
    rest = {k: v for k, v in settings.items() if k not in manner and k != LAST}
    methods = registry.of(keys.build(settings))
    scoring = {k: v for k, v in rest.items() if k.startswith("evaluation.")}
    training = _without({k: v for k, v in rest.items() if k not in scoring}, methods.idle)
    scoring |= {k: v for k, v in rest.items() if k in methods.idle and k.startswith(_ATTACK_SIZES)}
    total = settings["rounds"]
    earlier = (
        range(by_round, total, by_round)
        if by_round
        else range(max(1, total + 1 - settings[LAST]), total)
    )
    return Need(_with_code(training), _with_code(scoring), manner, (*earlier, total), methods.label)


def stored_key(training: Flat) -> str:
    """Stored settings are keyed anew on each reading, so a new setting orphans no run."""
    if CODE not in training and not names.plugins_in(
        settings := keys.build(training)
    ):  # it imports nothing
        training = _without(training, registry.of(settings).idle)
    return key(registry.unusual(training))


def key(value: object) -> str:
    return digest(value)[:16]


def _without(flat: Flat, idle: frozenset[str]) -> Flat:
    """Settings that have no effect go back to their defaults, so that they tell no runs apart."""
    usual = keys.defaults()
    return {k: usual[k] if k in idle else v for k, v in flat.items() if k in usual or k not in idle}


def _with_code(flat: Flat) -> Flat:
    plugins = plugin_loader.named_in(keys.build(flat))
    return flat | {CODE: code} if (code := plugin_loader.digests(plugins)) else flat
