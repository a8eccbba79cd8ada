"""From the names in the settings to methods, and what those methods say about the settings."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any, Generic, TypeVar

from muskox import plugin_loader
from muskox.config import keys, names
from muskox.config.keys import Flat
from muskox.config.options import Signature
from muskox.config.settings import MethodSection, Settings, replace
from muskox.config.values import AUTO
from muskox.errors import MuskoxError
from muskox.methods import proximal
from muskox.methods.function_adapters import AttackFunction, Loss, LossFunction, RuleFunction
from muskox.plugins import Attack, Objective, ServerRule

M = TypeVar("M", Objective, ServerRule, Attack)


@dataclass(frozen=True)
class _Role(Generic[M]):
    key: str
    base: type[M]
    from_function: Callable[[Callable[..., Any], str], M]
    arguments: tuple[str, ...]  # that a function takes before its options
    needed: str | None  # the method that a subclass must define

    @property
    def section(self) -> str:
        return self.key.partition(".")[0]

    def is_built_in(self, name: str) -> bool:
        return self.key in names.PACKAGES and name in names.BUILT_IN[self.key]

    def find(self, name: str) -> tuple[Any, Signature]:
        if self.is_built_in(name):
            module = import_module(f"muskox.{names.PACKAGES[self.key]}.{name.replace('-', '_')}")
            (target,) = (
                each
                for each in vars(module).values()
                if self._is_subclass(each) and each.__module__ == module.__name__
            )
        else:
            target = plugin_loader.load(name)
        return target, self.signature(target, name)

    def signature(self, target: Any, name: str) -> Signature:
        if self._is_subclass(target):
            if self.needed and getattr(target, self.needed) is getattr(self.base, self.needed):
                raise MuskoxError(f"{self.key}: {name} has no method `{self.needed}`. Define it.")
            return Signature(target)
        is_function = callable(target) and not isinstance(target, type)
        if is_function and (signature := Signature(target, len(self.arguments))).fits:
            return signature
        raise MuskoxError(
            f"{self.key}: {name} must be a function of ({', '.join(self.arguments)}), or a "
            f"subclass of muskox.plugins.{self.base.__name__}."
        )

    def short_options(self, name: str, section: MethodSection) -> Flat:
        """Each option of a built-in method, as given by its short spelling or else as usual.

        A plug-in gets none of these: its `alpha` is not FatCC's.
        """
        if not self.is_built_in(name):
            return {}
        signature = self.find(name)[1]
        values = {k: section.short_options.get(k, v.default) for k, v in signature.named.items()}
        return {
            option: signature.converted(option, value, f"{self.section}.{option}")
            for option, value in values.items()
            if value is not None
        }

    def built(self, name: str, section: MethodSection, options: Flat) -> M:
        return self.made(*self.find(name), name, self.short_options(name, section) | options)

    def made(self, target: Any, signature: Signature, name: str, options: Flat) -> M:
        arguments = signature.bound(options, self.section, name)
        if not self._is_subclass(target):
            return self.from_function(partial(target, **arguments), name.rpartition(":")[2])
        try:
            method: M = target(**arguments)
        except Exception as error:  # it is the user's code, and may raise anything
            raise MuskoxError(
                f"{name} refuses its options. {plugin_loader.describe_error(error)}"
            ) from error
        return method

    def _is_subclass(self, target: object) -> bool:
        return isinstance(target, type) and issubclass(target, self.base)


_ATTACK_ARGUMENTS = ("model", "x", "y", "budget")
_OBJECTIVE = _Role(
    "objective.name", Objective, LossFunction, ("model", "x", "y", "perturb", "context"), "loss"
)
_RULE = _Role("server.aggregator", ServerRule, RuleFunction, ("updates", "server"), None)
_ATTACK = _Role("attack.name", Attack, AttackFunction, _ATTACK_ARGUMENTS, "perturb")
_SCORING = _Role(names.SCORING, Attack, AttackFunction, _ATTACK_ARGUMENTS, "perturb")


@dataclass(frozen=True)
class Methods:
    """Those that some settings name."""

    objective: Objective
    rule: ServerRule
    attack: Attack | None  # None while `attack.name` is `auto`
    label: str
    requires: dict[str, tuple[object, str]]  # a setting, its value, and the method that needs it
    idle: frozenset[str]  # the settings that cannot change the weights
    needs_local_steps: bool

    @property
    def needs_single_updates(self) -> bool:
        return type(self.rule).combine is not ServerRule.combine


def build_methods(settings: Settings, own: Loss | None = None) -> Methods:
    """`own` is the loss that was passed in Python, if `objective.name` stands for one."""
    check_short_options(settings)
    asked, server = settings.objective, settings.server
    if own is None:
        objective = _OBJECTIVE.built(asked.name, asked, asked.options)
    else:
        name = name_object(own)
        objective = _OBJECTIVE.made(own, _OBJECTIVE.signature(own, name), name, asked.options)
    rule, attack = (
        _RULE.built(server.aggregator, server, server.options),
        build_training_attack(settings),
    )
    flat, requires = keys.table(settings), dict[str, tuple[object, str]]()
    idle = {*option_defaults(), *_unused(settings)}
    chosen = [*zip(_chosen(settings), (objective, rule, attack), strict=True)]
    for (role, name, section, options), _ in chosen:
        idle -= {f"{role.section}.{k}" for k in role.short_options(name, section).keys() - options}
    for (role, name, *_), method in chosen:
        if method is not None:
            idle.update(_ignored(role.section, method, flat))
            requires |= {key: (value, name) for key, value in method.requires.items()}
    labels = (objective.label, proximal.LABEL * bool(asked.proximal), rule.label)
    label = " + ".join(filter(None, labels))
    keeps_weights = type(objective).local is not Objective.local
    is_local = objective.needs_local_steps or rule.needs_local_steps or keeps_weights
    return Methods(
        objective, rule, attack, label, requires, frozenset(idle), is_local or asked.proximal > 0
    )


def _chosen(settings: Settings) -> list[tuple[_Role[Any], str, MethodSection, Flat]]:
    objective, server, attack = settings.objective, settings.server, settings.attack
    return [
        (_OBJECTIVE, objective.name, objective, objective.options),
        (_RULE, server.aggregator, server, server.options),
        (_ATTACK, attack.name, attack, attack.options),
    ]


@cache
def option_defaults() -> Flat:
    """Each option of each built-in method, by its short spelling."""
    roles: list[_Role[Any]] = [_OBJECTIVE, _RULE, _ATTACK]
    return {
        f"{role.section}.{option}": parameter.default
        for role in roles
        for name in names.BUILT_IN[role.key]
        for option, parameter in role.find(name)[1].named.items()
    }


def defaults() -> Flat:
    return keys.defaults() | option_defaults()


def drop_defaults(flat: Mapping[str, Any]) -> Flat:
    """What differs from the defaults. A hash of it stays the same when a setting is added."""
    usual = defaults()
    return {key: value for key, value in flat.items() if key not in usual or value != usual[key]}


def check_short_options(settings: Settings) -> None:
    for role, _, section, _ in _chosen(settings):
        for key in (f"{role.section}.{option}" for option in section.short_options):
            if key not in option_defaults():
                raise MuskoxError(keys.describe_unknown(key, option_defaults()))


def fill_options(settings: Settings) -> Settings:
    """So that a stored run keeps its methods' options when their defaults change."""
    objective, server, attack = (
        replace(section, **role.short_options(name, section))
        for role, name, section, _ in _chosen(settings)
    )
    return Settings.model_validate(
        dict(settings) | {"objective": objective, "server": server, "attack": attack}
    )


def name_object(own: object) -> str:
    inner = getattr(own, "func", own)  # of a partial
    return str(getattr(inner, "__name__", type(inner).__name__))


def build_training_attack(settings: Settings) -> Attack | None:
    attack = settings.attack
    if attack.name != AUTO:
        return _ATTACK.built(attack.name, attack, attack.options)
    if attack.options:
        raise MuskoxError(f"attack.options.{min(attack.options)} is set, so set attack.name too.")
    return None


def build_scoring_attacks(chosen: list[str], options: Mapping[str, Any]) -> dict[str, Attack]:
    """The plug-ins among these. Each gets the options that it takes."""
    found = {n: _SCORING.find(n) for n in chosen if names.is_plugin(names.SCORING, n)}
    for option in options:
        if not any(signature.takes(option) for _, signature in found.values()):
            raise MuskoxError(f"No attack in evaluation.attacks has the option '{option}'.")
    return {
        name: _SCORING.made(
            target, signature, name, {k: v for k, v in options.items() if signature.takes(k)}
        )
        for name, (target, signature) in found.items()
    }


def find_unused_options(settings: Settings) -> Iterator[str]:
    """The options in these settings that their methods do not have."""
    model, scoring = settings.model, settings.evaluation
    is_plugin = names.is_plugin("model.name", model.name)
    attacks = [name for name in scoring.attacks if names.is_plugin(names.SCORING, name)]
    takers = [
        ("model", model.options, [Signature(plugin_loader.load(model.name))] if is_plugin else []),
        ("evaluation", scoring.options, [_SCORING.find(name)[1] for name in attacks]),
        *(
            (role.section, options, [] if name == AUTO else [role.find(name)[1]])
            for role, name, _, options in _chosen(settings)
        ),
    ]
    for section, options, signatures in takers:
        for option in options:
            if not any(signature.takes(option) for signature in signatures):
                yield f"{section}.options.{option}"


def _ignored(section: str, method: Objective | ServerRule | Attack, flat: Flat) -> Iterator[str]:
    for each in [method.ignores] if isinstance(method.ignores, str) else method.ignores:
        if each.endswith("."):
            yield from (key for key in flat | option_defaults() if key.startswith(each))
        elif "." in each:
            yield each
        else:
            yield f"{section}.options.{each}"
            yield from {f"{section}.{each}"}.intersection(option_defaults())


def _unused(settings: Settings) -> Iterator[str]:
    if settings.data.split not in {AUTO, "dirichlet", "quantity"}:
        yield "data.dirichlet"
    if settings.data.split != "shards":
        yield "data.shards"
    if not settings.privacy.adds_noise:
        yield from ("privacy.delta", "privacy.clip")
    if settings.privacy.secure_aggregation is False:
        yield "privacy.min_sites"
    if settings.training.lr_schedule != "step":
        yield "training.milestones"
    if settings.training.optimizer == "muon":
        yield "training.clip"
    if settings.training.steps:
        yield "training.epochs"
    if settings.corruption.kind == "none":
        yield from ("corruption.clients", "corruption.strength", "corruption.redraw")
    if (hostility := settings.hostile.kind) != "backdoor":
        yield "hostile.target"
    if hostility in {"none", "labels"}:
        yield "hostile.scale"
    if hostility == "none":
        yield "hostile.clients"
