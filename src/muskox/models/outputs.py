"""Finding the logits in whatever a model returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from muskox.errors import MuskoxError, first_line

_LAYERS = {"linear", "conv2d", "matmul", "addmm", "mm", "einsum", "mean", "sum"}


def find_logits(outputs: object, role: str, classes: int | None = None) -> Tensor:
    """An auxiliary output comes after the main one. `classes` tells logits from features."""
    if isinstance(outputs, Mapping):
        outputs = outputs.get("logits", outputs.get("out", [*outputs.values()]))
    outputs = getattr(outputs, "logits", outputs)
    if isinstance(outputs, Tensor):
        return outputs
    every = outputs if isinstance(outputs, tuple | list) else ()
    tables = [each for each in every if isinstance(each, Tensor) and each.ndim == 2]
    tables = [each for each in tables if each.shape[1] == classes] or tables
    if not tables or len({each.shape for each in tables}) > 1:
        shapes = f" of the shapes {[list(each.shape) for each in tables]}" * bool(tables)
        raise MuskoxError(
            f"The {role} gives a {type(outputs).__name__}{shapes}. Wrap it to give a tensor of "
            "logits, or an object or a dict with `logits`."
        )
    return tables[0]


def is_single(outputs: Tensor, images: int) -> bool:
    return outputs.shape in {(images,), (images, 1)} or (images == 1 and not outputs.ndim)


def as_pair(single: Tensor, *, is_probability: bool) -> Tensor:
    """One output is that of the second class, against the first."""
    column = single.reshape(-1, 1).float()
    logit = column.logit(1e-7) if is_probability else column
    return torch.cat([-logit, logit], 1) / 2


def explain_failure(role: str, x: Tensor, error: Exception) -> str:
    """A sentence that explains why a model failed on these images."""
    reason = first_line(error)
    if any(word in reason for word in ("dtype", "Input type", "scalar type")):
        return (
            f"The {role}'s layers are of different precisions, and one gets another's output: "
            f"{reason}. Call .float() on it."
        )
    return f"The {role} cannot take images of shape {list(x.shape[1:])}: {reason}."


class LastSigmoid(TorchFunctionMode):
    """Tells one probability from one logit, by the functions that a pass calls."""

    def __init__(self) -> None:
        super().__init__()
        self._last: tuple[Tensor, Tensor] | None = None
        self._sees_layers = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        before = args[0].clone() if name == "sigmoid" and args else None  # it may work in place
        result = func(*args, **(kwargs or {}))
        self._last = self._last if before is None else (before, result)
        self._sees_layers |= name in _LAYERS
        return result

    def logit(self, single: Tensor) -> Tensor | None:
        """What went into the sigmoid that gave this output, if one did."""
        if self._last and torch.equal(self._last[1].flatten().to(single), single.flatten()):
            return self._last[0]
        return None

    def is_probability(self, single: Tensor) -> bool:
        """Inside TorchScript or another runtime nothing can be seen, and the range decides."""
        is_in_range = bool(((single >= 0) & (single <= 1)).all())
        return self.logit(single) is not None or (is_in_range and not self._sees_layers)
