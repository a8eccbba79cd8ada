"""Passes through weights that do not change, such as an attack's. Layers prepare theirs once."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_MOST_WEIGHTS = 2**25  # for Winograd's method, in which each takes 32 bytes

current: ContextVar["FixedWeights | None"] = ContextVar("fixed weights", default=None)
# For a round whose gradients are only added up. Linear layers then give their weights' too.
steady: ContextVar["FixedWeights | None"] = ContextVar("steady weights", default=None)


class FixedWeights:
    """While it is in use, tuned layers give no gradient for their weights, and see no change."""

    def __init__(self, *, is_rough: bool = False) -> None:
        """Rough passes multiply in int16. They are about as exact as bfloat16."""
        self.is_rough, self._room = is_rough, _MOST_WEIGHTS
        self._prepared: dict[Hashable, Any] = {}

    @contextmanager
    def use(self, role: "ContextVar[FixedWeights | None]" = current) -> Iterator[None]:
        token = role.set(self)
        try:
            yield
        finally:
            role.reset(token)

    def once(self, key: Hashable, prepare: Callable[[], Any]) -> Any:
        if key not in self._prepared:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                self._prepared[key] = prepare()
        return self._prepared[key]

    def has_room(self, layer: Hashable, weight: Tensor) -> bool:
        def take() -> bool:
            self._room -= weight.numel()
            return self._room >= 0

        return bool(self.once((layer, "room"), take))


class Pass(torch.autograd.Function):
    """Through a kernel's `Weights`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Any, activated: bool) -> Tensor:
        out, kept = weights.forward(x, activated=activated, is_tracked=ctx.needs_input_grad[0])
        ctx.weights = weights
        ctx.save_for_backward(kept)
        result: Tensor = out.detach()  # a view could not be changed in place
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        """A model may take a gradient itself, with `create_graph=True`, as a purifier does."""
        way = ctx.weights.backward_plainly if torch.is_grad_enabled() else ctx.weights.backward
        return way(upstream, *ctx.saved_tensors), None, None
