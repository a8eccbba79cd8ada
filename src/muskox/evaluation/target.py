"""The model under attack, in a form that attacks can trust."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from muskox.errors import MuskoxError, first_line
from muskox.evaluation.threat import Logits
from muskox.models.classifier import tune

MEMORY_BYTES = 2**30
LARGEST_BATCH = 250  # AutoAttack's own
_COPIES_OF_IMAGE = 60  # FAB's projections hold the most
_SATURATED_GAP = 30  # float32 cross-entropy loses the true class's gradient from about 17
_PROBED = 64


class Target:
    """A private copy in eval mode. Calling it gives logits of a sane size, with a gradient.

    Undoing a softmax or a large scale changes no prediction, and unmasks the gradient.
    """

    def __init__(self, model: Logits, x: Tensor) -> None:
        """`x` holds a few images on the device to use."""
        self.device = x.device
        self.ends_in_softmax, self.scale = False, 1.0
        self._dtype = torch.float32
        self._model = self._private(model, x)
        self.classes = self._first_call(x[:2]).shape[1]
        self.batch_size = self._batch_size(x[:1])
        x = x[: min(_PROBED, self.batch_size)]
        with torch.no_grad():
            outputs, again = self._output(x), self._output(x)
            if outputs.isnan().any():
                raise MuskoxError("The model gives NaN on clean images. Check its weights.")
            self.is_random = not torch.allclose(outputs, again, rtol=1e-3, atol=1e-5)
            self.ends_in_softmax = bool(
                (outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-4).all()
            )
            best, second = self._logits(x).topk(2).values.T
        gap = float((best - second).median())
        if gap > _SATURATED_GAP:
            self.scale = 2.0 ** round(math.log2(gap / 2))  # a power of two divides exactly

    def __call__(self, x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            logits: Tensor = _InputGradientOnly.apply(x, self._logits)
            return logits
        with torch.no_grad():
            return self._logits(x)

    def weights(self) -> list[Tensor]:
        values = self._model.state_dict().values() if isinstance(self._model, nn.Module) else []
        return [value for value in values if isinstance(value, Tensor)]

    def _private(self, model: Logits, x: Tensor) -> Logits:
        if not isinstance(model, nn.Module):
            if not callable(model):
                raise MuskoxError(
                    f"model must be an nn.Module or a function, not {type(model).__name__}. "
                    "For a run, pass muskox.load_model(run)."
                )
            return model
        try:
            private = copy.deepcopy(model).to(x.device)
        except (RuntimeError, TypeError) as error:
            raise MuskoxError(
                f"The model cannot be copied: {first_line(error)}. Put it in eval mode and pass "
                "`lambda x: model(x)`, which is used as it is."
            ) from error
        private.train(False)
        for parameter in private.parameters():
            parameter.requires_grad_(False)
            if parameter.is_floating_point():
                self._dtype = parameter.dtype
        tune(private, x[:2].to(self._dtype))
        return private

    def _first_call(self, x: Tensor) -> Tensor:
        try:
            with torch.no_grad():
                outputs = self._output(x)
        except MuskoxError:
            raise
        except (RuntimeError, ValueError, AssertionError) as error:
            raise MuskoxError(
                f"The model cannot take images of shape {list(x.shape[1:])}: {first_line(error)}."
            ) from error
        if outputs.ndim != 2 or len(outputs) != len(x) or outputs.shape[1] < 2:
            raise MuskoxError(
                f"The model gives shape {list(outputs.shape)} for {len(x)} images. It must give "
                "[N, classes]. For one logit z, return torch.cat([-z, z], 1)."
            )
        return outputs

    def _output(self, x: Tensor) -> Tensor:
        outputs = self._model(x.to(self._dtype))
        if not isinstance(outputs, Tensor):
            raise MuskoxError(
                f"The model gives a {type(outputs).__name__}. Wrap it to give a tensor of logits."
            )
        return outputs

    def _logits(self, x: Tensor) -> Tensor:
        if self.ends_in_softmax:
            with _LastSoftmax() as last:
                outputs = self._output(x)
            outputs = (
                last.input if outputs is last.output else outputs.float().clamp(min=1e-38).log()
            )
        else:
            outputs = self._output(x)
        return outputs.float().clamp(-1e30, 1e30) / self.scale

    def _batch_size(self, x: Tensor) -> int:
        """As many images as fit `MEMORY_BYTES`, going by what a backward pass keeps for one."""
        kept: dict[int, int] = {}

        def measure(tensor: Tensor) -> Tensor:
            if tensor.requires_grad and not tensor.is_leaf:
                kept[tensor.data_ptr()] = tensor.nbytes
            return tensor

        pair = torch.cat([x, x]).requires_grad_()
        try:
            with (
                torch.enable_grad(),
                torch.autograd.graph.saved_tensors_hooks(measure, lambda t: t),
            ):
                self._output(pair)
            self.tracks_gradients = True
        except RuntimeError:  # as when the model calls NumPy
            self.tracks_gradients = False
        # Two images' worth of activations stands for one image's with their gradients.
        each = sum(kept.values()) + _COPIES_OF_IMAGE * x.nbytes
        return max(1, min(LARGEST_BATCH, MEMORY_BYTES // each))


class _InputGradientOnly(torch.autograd.Function):
    """Keeps `backward()` away from the caller's weights, and gives zeros for a missing gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, model: Logits) -> Tensor:
        ctx.x = x.detach().requires_grad_()
        with torch.enable_grad():
            ctx.logits = model(ctx.x)
        logits: Tensor = ctx.logits.detach().clone()
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        if not ctx.logits.requires_grad:
            return torch.zeros_like(ctx.x), None
        (gradient,) = torch.autograd.grad(ctx.logits, ctx.x, upstream, materialize_grads=True)
        return gradient.nan_to_num(0, 0, 0).contiguous(), None


class _LastSoftmax(TorchFunctionMode):
    """Catches what went into a softmax. A logarithm cannot restore probabilities of exactly 0."""

    input: Tensor
    output: Tensor | None = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") == "softmax" and args:
            self.input, self.output = args[0], result
        return result
