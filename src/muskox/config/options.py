"""A plug-in's options: as settings, and as the keyword arguments that they become."""

import inspect
import json
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, get_args, get_origin

import tomli_w
from pydantic import ConfigDict, TypeAdapter, ValidationError

from muskox.config.values import Flag, number, reason, validated
from muskox.errors import MuskoxError, suggestion

MOST_OPTIONS, LONGEST_OPTION = 64, 10_000
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def check_storable(options: Mapping[str, Any]) -> dict[str, Any]:
    """They go into run.json and config.toml, so both must be able to hold them."""
    if len(options) > MOST_OPTIONS:
        raise MuskoxError(f"These are {len(options):,} options, and the limit is {MOST_OPTIONS}.")
    found = {}
    for name, value in sorted(options.items()):
        try:
            text = json.dumps(value, allow_nan=False, default=os.fspath)
            found[name] = json.loads(text)
            tomli_w.dumps(found)
        except (TypeError, ValueError, RecursionError):
            raise MuskoxError(
                f"{name} must be a finite number, text, true or false, or a list or table of those."
            ) from None
        if len(text) > LONGEST_OPTION:
            raise MuskoxError(f"{name} is past the limit of {LONGEST_OPTION:,} characters.")
    return found


def parse_value(text: str) -> Any:
    """The value of `--set`, as TOML would read it. Anything else is text."""
    with suppress(tomllib.TOMLDecodeError, RecursionError):
        if len(text) <= LONGEST_OPTION and "\n" not in text:
            value = tomllib.loads(f"value = {text.lower() if _is_flag(text) else text}")["value"]
            if isinstance(value, int | float | str | list | dict):
                return value
    return text.strip()


def short_value(value: Any) -> Any:
    """A number or a flag in one spelling, so that settings compare. Its method checks it later."""
    with suppress(MuskoxError):
        return number(value)
    with suppress(MuskoxError):
        return validated(Flag, value)
    return str(value)[:LONGEST_OPTION]


def _is_flag(text: str) -> bool:
    return text.strip().lower() in {"true", "false"}


class Signature:
    """The options that a function or class takes, after the arguments that muskox gives it."""

    def __init__(self, target: Callable[..., Any], positional: int = 0) -> None:
        try:
            signature = inspect.signature(target, eval_str=True)
        except NameError:  # an annotation that only a type checker can follow
            signature = inspect.signature(target)
        self.fits = _accepts(signature, positional)
        every = list(signature.parameters.values())
        self._open = any(each.kind == each.VAR_KEYWORD for each in every)
        self.named = {
            each.name: each
            for position, each in enumerate(every)
            if each.kind in _BY_NAME and (position >= positional or each.kind == each.KEYWORD_ONLY)
        }

    def takes(self, option: str) -> bool:
        return self._open or option in self.named

    def bound(self, options: Mapping[str, Any], section: str, name: str) -> dict[str, Any]:
        for option in options:
            if not self.takes(option):
                hint = suggestion(option, self.named) if self.named else "It has none."
                raise MuskoxError(f"{section}.options.{option} is no option of {name}. {hint}")
        for option, parameter in self.named.items():
            if parameter.default is parameter.empty and option not in options:
                raise MuskoxError(f"{name} needs a value for {section}.options.{option}.")
        return {
            option: self.converted(option, value, f"{section}.options.{option}")
            for option, value in options.items()
        }

    def converted(self, option: str, value: Any, key: str) -> Any:
        """`key` is how the user spelt it."""
        try:
            return _converted(value, self.named[option]) if option in self.named else value
        except ValidationError as invalid:
            raise MuskoxError(f"{key}: {reason(invalid)}") from None
        except MuskoxError as error:
            raise MuskoxError(f"{key}: {error}") from None


def _accepts(signature: inspect.Signature, positional: int) -> bool:
    try:
        signature.bind_partial(*[None] * positional)
    except TypeError:
        return False
    return True


def _converted(value: Any, parameter: inspect.Parameter) -> Any:
    """By the annotation, or else by the default. Numbers may be written as 8/255, as elsewhere."""
    wanted = parameter.annotation
    if wanted is parameter.empty or isinstance(wanted, str):
        if isinstance(parameter.default, bool):
            return validated(Flag, value)
        is_fraction = parameter.default is None and re.fullmatch(r"[\d. ]+/[\d. ]+", str(value))
        is_number = is_fraction or isinstance(parameter.default, int | float)
        return number(value) if is_number and isinstance(value, str) else value
    bare = get_args(wanted)[0] if get_origin(wanted) is Annotated else wanted
    if bare in (float, float | None) and isinstance(value, str):
        value = number(value)
    config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    return TypeAdapter(tuple[wanted], config=config).validate_python((value,))[0]  # type: ignore[valid-type]
