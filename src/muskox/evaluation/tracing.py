"""Tracing the torch functions that an unknown model calls in one forward pass."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

# With a plain number as the other argument, none of these reorders the classes.
_ORDER_KEEPING = {"log", "add", "radd", "iadd", "clamp", "clamp_min", "clip", "float", "contiguous"}


class _Tracer(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, named = getattr(func, "__name__", "").strip("_"), kwargs or {}
        self.before(name, named)
        result = func(*args, **named)
        if isinstance(result, Tensor):
            self.after(name, [t for t in (*args, *named.values()) if isinstance(t, Tensor)], result)
        return result

    def before(self, name: str, named: Mapping[str, Any]) -> None:
        pass

    def after(self, name: str, inputs: list[Tensor], result: Tensor) -> None:
        pass


class LastSoftmax(_Tracer):
    """Catches what went into a softmax. A logarithm cannot restore probabilities of exactly 0.

    `output` follows the probabilities through endings such as `log(p + 1e-8)`.
    """

    input: Tensor
    output: Tensor | None = None

    def after(self, name: str, inputs: list[Tensor], result: Tensor) -> None:
        if name == "softmax":
            self.input, self.output = inputs[0], result
        elif name in _ORDER_KEEPING and len(inputs) == 1 and inputs[0] is self.output:
            self.output = result


class TrainingModeError(Exception):
    """The model is about to normalise by the statistics of its batch."""


class NoBatchStatistics(_Tracer):
    """Stops a BatchNorm in train mode before it overwrites the caller's running statistics."""

    def before(self, name: str, named: Mapping[str, Any]) -> None:
        if name == "batch_norm" and named.get("training"):
            raise TrainingModeError


class PeakMemory(_Tracer):
    """The most bytes that a pass's own tensors held at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0
        self._alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def after(self, name: str, inputs: list[Tensor], result: Tensor) -> None:
        # A view of a weight costs nothing.
        if _address(result) not in map(_address, inputs):
            self._count(result)

    def saved(self, tensor: Tensor) -> Tensor:
        """A hook for what autograd keeps, which is all that TorchScript lets us see."""
        if tensor.requires_grad and not tensor.is_leaf:
            self._count(tensor)
        return tensor.detach()

    def _count(self, tensor: Tensor) -> None:
        if address := _address(tensor):
            self._alive[address] = tensor.untyped_storage()
            self.bytes = max(self.bytes, sum(each.nbytes() for each in self._alive.values()))


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # sparse and other special tensors have no storage
        return 0
