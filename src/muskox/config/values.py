"""The kinds of value that settings take, in the spellings that people type."""

import math
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from operator import truediv
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from muskox.errors import MuskoxError, suggestion

T = TypeVar("T")

UNLABELLED = "(unlabelled)"  # the one class of data that is read without labels
AUTO: Literal["auto"] = "auto"
OWN: Literal["own"] = "own"  # after a window's ends: it is only for files that state none
Window = tuple[float, float] | tuple[float, float, Literal["own"]]
MAX_SIDE = 1024
ON_THE_HUB = "hf://"  # begins a `model.start` that is on huggingface.co
SMALL_SIDE = 48  # the longest side of what counts as a small image
CROP_SIDE = 112  # of an aligned face
CNN_MIN_SIDE = 16
ROLES = ("file", "label", "site", "part", "group")  # what a column of a table can give


def number(value: Any) -> float:
    """Reads 0.03, "8/255" and "50%"."""
    parts = re.sub(r"%\s*$", "/100", value).split("/", 1) if isinstance(value, str) else [value]
    with suppress(TypeError, ValueError, ArithmeticError):
        if math.isfinite(result := reduce(truediv, map(float, parts))) and type(value) is not bool:
            return float(result)
    raise MuskoxError(f"{value!r} is not a number. Write it like 0.03, 8/255 or 50%.")


def radius(value: Any, norm: str = "linf") -> float:
    """An eps or a step size, on the scale where pixels run from 0 to 1."""
    if (size := number(value)) < 0:
        raise MuskoxError(f"{value} is negative. Give a size such as 8/255.")
    if norm == "linf" and size > 1:
        raise MuskoxError(
            f"{value} is more than a pixel's whole range, 0 to 1. Did you mean {size:g}/255?"
        )
    if norm == "patch" and size > 1:
        raise MuskoxError(f"{value} is more than the image. A patch's eps is its share of a side.")
    if norm == "l0" and size % 1:
        raise MuskoxError(f"In l0, eps is a whole number of pixels, not {value}.")
    return size


def training_radius(value: Any) -> float:
    if (size := radius(value)) == 1:
        raise MuskoxError("1 is a pixel's whole range, which erases the image. Did you mean 1/255?")
    return size


def show_radius(size: float) -> str:
    """8/255 where that reads back as the same number, and else the decimal."""
    levels = round(size * 510) / 2
    return f"{levels:g}/255" if levels / 255 == size and round(size, 3) != size else f"{size:g}"


def one_of(*names: str) -> Callable[[Any], str]:
    """Ignores case and punctuation, so that FatCC is fatcc and ResNet-18 is resnet18."""
    by_letters = {letters(name): name for name in names}

    def check(value: Any) -> str:
        if letters(str(value)) not in by_letters:
            raise MuskoxError(f"{value!r} is not known. {suggestion(str(value), names)}")
        return by_letters[letters(str(value))]

    return check


def letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def items(value: Any) -> list[Any]:
    """A list, from "a,b", "[a, b]", "a+b" or a lone value. The plus of 1e+06 parts nothing."""
    if isinstance(value, str):
        parts = re.split(r",|(?<!\d[eE])\+", _unbracketed(value))
        return [part.strip(" '\"") for part in parts if part]
    return list(value) if isinstance(value, list | tuple) else [value]


def names_of(value: Any) -> list[str]:
    """Only a comma parts them, since a name may be HER2+."""
    if isinstance(value, str):
        value = [part.strip(" '\"") for part in _unbracketed(value).split(",")]
    names = [unicodedata.normalize("NFC", str(each).strip()) for each in items(value)]
    if len(set(names := [*filter(None, names)])) < len(names):
        raise MuskoxError(f"'{max(names, key=names.count)}' is given twice. Keep one.")
    return names


def class_list(value: Any) -> list[str]:
    """Each is NAME|ALIAS|ALIAS. In TOML, a table from names to their aliases does too."""
    if isinstance(value, dict):
        value = ["|".join([name, *names_of(aliases)]) for name, aliases in value.items()]
    entries, owners = names_of(value), dict[str, str]()
    for entry in entries:
        for alias in map(str.strip, entry.split("|")):
            if not alias or owners.setdefault(alias, entry) != entry:
                raise MuskoxError(f"'{alias}' in '{entry}' is empty, or names two classes.")
    return entries


def column_roles(value: Any) -> list[str]:
    """Such as `label=diagnosis, group=MRN`."""
    if isinstance(value, dict):
        value = [f"{role}={header}" for role, header in value.items()]
    pairs = [each.partition("=") for each in names_of(value)]
    if wrong := [role for role, _, header in pairs if not header.strip()]:
        raise MuskoxError(f"'{wrong[0]}' is not ROLE=HEADER, such as label=diagnosis.")
    return [f"{one_of(*ROLES)(role)}={header.strip()}" for role, _, header in pairs]


def pixel_window(value: Any) -> list[float | str] | str:
    if (word := str(value).strip().lower()) in {AUTO, "none"}:
        return word
    if isinstance(value, str):
        value = re.sub(r"(?<=\d)\s*(?:-|:|\.\.|to)\s*", ",", value, count=1)
    ends = items(value)
    own = [OWN] * (ends[2:] == [OWN])
    low, high = validated(_Bounds, ends[:2] if own else ends)
    if low >= high:
        raise MuskoxError(
            f"{low:g} is not below {high:g}. Give the values that become black and white, such as "
            "0,4095 or -160,240, and not a centre and a width."
        )
    return [low, high, *own]


def _unbracketed(text: str) -> str:
    text = text.strip()
    return text[1:].removesuffix("]").strip() if text.startswith("[") else text


def height_and_width(value: Any) -> list[int] | str:
    if lowered(value) == AUTO:
        return AUTO
    sides = validated(_Sides, items(value.replace("x", ",") if isinstance(value, str) else value))
    if len(sides) not in (1, 2):
        raise MuskoxError(f"{value!r} is not a size. Give one side, or [height, width].")
    return [sides[0], sides[-1]]


def device_name(value: Any) -> str:
    name = str(value).strip().lower()
    return name if re.fullmatch(r"cuda:\d{1,3}", name) else one_of(AUTO, "cpu", "cuda", "mps")(name)


def lowered(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise MuskoxError(f"{str(value).lower()} is not a whole number.")
    return value


def reason(invalid: ValidationError) -> str:
    """The first fault, as a sentence. In a union, that is the fault of its first member."""
    error = invalid.errors()[0]
    context, value = error.get("ctx", {}), error["input"]
    if "error" in context:
        return str(context["error"])
    claim = "Input should be a whole number" if error["type"].startswith("int_") else error["msg"]
    text = f"{claim}, not {str(value)[:200] if isinstance(value, str) else value!r}."
    if context.get("le", 2) <= 1 and re.fullmatch(r"\d\d?(\.\d+)?|100(\.0)?", str(value)):
        text += f" Did you mean {float(value):g}%?" * (float(value) > 1)
    return text


def validated(kind: Any, value: Any) -> Any:
    config: Any = {"arbitrary_types_allowed": True, "coerce_numbers_to_str": True}
    try:  # in a tuple, since a model or a dataclass would refuse the config
        return TypeAdapter(tuple[kind], config=config).validate_python((value,))[0]
    except ValidationError as invalid:
        raise MuskoxError(reason(invalid)) from None


read = BeforeValidator
Listed = read(items)
Flag = Annotated[bool, read(lowered)]
Whole = Annotated[int, read(_not_a_flag)]
Number = Annotated[float, read(number)]
Share = Annotated[Number, Field(ge=0, le=1)]
SomeShare = Annotated[Number, Field(gt=0, le=1)]
Positive = Annotated[Number, Field(gt=0, le=1e6)]
_End = Annotated[Number, Field(ge=-1e12, le=1e12)]
_Bounds = tuple[_End, _End]
_Sides = list[Annotated[Whole, Field(ge=1, le=MAX_SIDE)]]


def pick(given: T | Literal["auto"], usual: T) -> T:
    """What the user gave, or else what `auto` stands for."""
    return usual if given == AUTO else given
