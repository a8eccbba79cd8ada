"""The model under attack, in a form that attacks can trust."""

import copy
import math
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from muskox import machine, rng
from muskox.attacks.gradient.loop import Network
from muskox.errors import MuskoxError, first_line
from muskox.evaluation import tracing
from muskox.models import outputs as model_outputs
from muskox.models.classifier import tune
from muskox.models.kernels import layers
from muskox.models.kernels.fixed import FixedWeights

MEMORY_BYTES = 2**30
LARGEST_BATCH = 250  # AutoAttack's own
PROBED = 64  # images that are enough for a check of the model
_LARGE, _LARGE_ON_A_CPU = 10**6, 16  # weights; and images in a batch
_COPIES_OF_IMAGE = 60  # FAB's projections hold the most
_HEADROOM = 1.5  # for the kernels' scratch space, and what the allocator holds on to
_SATURATED_GAP = 30  # float32 cross-entropy loses the true class's gradient from about 17
_BATCH_EFFECT = 0.05  # of the logits' spread; dynamic quantisation stays below it
_RNN_REFUSAL = "RNN backward can only be called in training mode"


class Target:
    """A private copy in eval mode. Calling it gives logits of a sane size, with a gradient.

    Undoing a softmax or a large scale changes no prediction, and unmasks the gradient.
    """

    def __init__(self, model: Network, x: Tensor, role: str = "model") -> None:
        """`x` holds a few images on the device to use. Refusals call the model `role`."""
        self.device, self._role = x.device, role
        self.ends_in_softmax, self._gives_probabilities, self.scale = False, False, 1.0
        self._fixed = FixedWeights()
        self._dtype, self._takes_one, self._avoids_cudnn = torch.float32, True, False
        self.has_one_output = self.ends_in_sigmoid = False
        self._model = self._copy(model)
        pair = torch.cat([x[:1], x[-1:]])
        self.classes = (first := self._first_call(pair)).shape[1]
        repeats = torch.equal(first, self._first_call(pair))  # or it may redraw its weights
        self._inspect_one_output(x[:8])
        if isinstance(self._model, nn.Module) and repeats:
            tune(self._model, pair.to(self._dtype, copy=True))
        self.tracks_gradients = self._tracks_gradients(pair)
        if not self.tracks_gradients and isinstance(self._model, nn.Module):
            layers.undo(self._model)  # it may need a fused GELU's second derivative
            self.tracks_gradients = self._tracks_gradients(pair)
        self.batch_size = self._batch_size(pair)
        if x.is_cpu and self.is_large:  # more would take memory, and be no faster
            self.batch_size = min(self.batch_size, _LARGE_ON_A_CPU)
        x = x[: min(PROBED, self.batch_size)]
        with torch.no_grad():
            self._inspect_outputs(x if len(x) > 1 else pair)
            self._check_batch_independence(pair)
            self._takes_one = self._works_on_one(pair[:1])
            best, second = self._logits(x).topk(2).values.T
        gap = float((best - second).median())
        if gap > _SATURATED_GAP:
            self.scale = 2.0 ** round(math.log2(gap / 2))  # a power of two divides exactly

    def __call__(self, x: Tensor) -> Tensor:
        if not len(x):  # Square asks about no images when the last ones are tied
            return x.new_zeros(0, self.classes)
        if x.requires_grad and torch.is_grad_enabled():
            logits: Tensor = _InputGradientOnly.apply(x, self._logits, self._fixed)
            return logits
        with torch.no_grad():
            return self._logits(x)

    @property
    def is_large(self) -> bool:
        return sum(each.numel() for each in self.weights()) >= _LARGE

    def roughen(self) -> "Target":
        """For an attack to search on, at up to twice the speed. It never judges an image."""
        rough = copy.copy(self)
        rough._fixed = FixedWeights(is_rough=True)
        return rough

    def weights(self) -> list[Tensor]:
        values = self._model.state_dict().values() if isinstance(self._model, nn.Module) else []
        return [value for value in values if isinstance(value, Tensor)]

    def _copy(self, model: Network) -> Network:
        if not isinstance(model, nn.Module):
            if not callable(model):
                raise MuskoxError(
                    f"{self._role} must be an nn.Module or a function, not "
                    f"{type(model).__name__}. For a run, pass muskox.load_model(run)."
                )
            return model
        try:
            with torch.no_grad():  # or TorchScript's copies stay tied to the caller's weights
                private = copy.deepcopy(model).to(self.device)
        except (RuntimeError, TypeError) as error:
            if machine.is_out_of_memory(error):
                raise
            raise MuskoxError(
                f"The {self._role} cannot be copied: {first_line(error)}. Put it in eval mode and "
                "pass `lambda x: model(x)`, which is used as it is."
            ) from error
        with suppress(NotImplementedError):  # torch.export fixes the mode
            private.train(False)
        for parameter in private.parameters():
            parameter.requires_grad_(False)
        kinds = (each.dtype for each in private.parameters() if each.is_floating_point())
        self._dtype = next(kinds, torch.float32)  # the first layer's
        return private

    def _first_call(self, x: Tensor) -> Tensor:
        try:
            with torch.no_grad(), tracing.NoBatchStatistics():
                outputs = self._output(x)
        except MuskoxError:
            raise
        except tracing.TrainingModeError:
            raise self._batch_error() from None
        except Exception as error:  # it is the user's code, and may raise anything
            if machine.is_out_of_memory(error):
                raise
            raise MuskoxError(model_outputs.explain_failure(self._role, x, error)) from error
        if outputs.ndim != 2 or len(outputs) != len(x) or outputs.shape[1] < 2:
            raise MuskoxError(
                f"The {self._role} gives shape {list(outputs.shape)} for {len(x)} images. It must "
                "give [N, classes], or one number for each image."
            )
        return outputs

    def _inspect_one_output(self, x: Tensor) -> None:
        if self.has_one_output:
            with torch.no_grad(), model_outputs.LastSigmoid() as last:
                single = self._raw(torch.cat([x, 1 - x, torch.zeros_like(x[:1])]))
            self.ends_in_sigmoid = last.is_probability(single)

    def _output(self, x: Tensor) -> Tensor:
        if self.ends_in_sigmoid:  # its input keeps a gradient where it has saturated
            with model_outputs.LastSigmoid() as last:
                single = self._raw(x)
            logit = last.logit(single)
            return model_outputs.as_pair(
                single if logit is None else logit, is_probability=logit is None
            )
        outputs = self._raw(x)
        self.has_one_output |= len(x) > 1 and model_outputs.is_single(outputs, len(x))
        if self.has_one_output:
            return model_outputs.as_pair(outputs, is_probability=False)
        return outputs

    def _raw(self, x: Tensor) -> Tensor:
        with (
            machine.cudnn(enabled=False) if self._avoids_cudnn else nullcontext(),
            self._fixed.use(),
        ):
            outputs: object = self._model(x.to(self._dtype, copy=True))  # it may normalise in place
        return model_outputs.find_logits(outputs, self._role)

    def _logits(self, x: Tensor) -> Tensor:
        if len(x) == 1 and not self._takes_one:
            return self._logits(torch.cat([x, x]))[:1]
        outputs = self._before_softmax(x) if self.ends_in_softmax else self._output(x)
        return outputs.float().clamp(-1e30, 1e30) / self.scale

    def _before_softmax(self, x: Tensor) -> Tensor:
        with tracing.LastSoftmax() as last:
            outputs = self._output(x)
        if outputs is last.output:
            logits: Tensor = last.input
            return logits
        return outputs.float().clamp(min=1e-38).log() if self._gives_probabilities else outputs

    def _inspect_outputs(self, x: Tensor) -> None:
        with tracing.LastSoftmax() as last:
            outputs = self._output(x)
        if outputs.isnan().any():
            raise MuskoxError(f"The {self._role} gives NaN on clean images. Check its weights.")
        self.is_random = not torch.allclose(outputs, self._output(x), rtol=1e-3, atol=1e-5)
        self._gives_probabilities = bool(
            (outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-4).all()
        )
        self.ends_in_softmax = self._gives_probabilities or (
            outputs is last.output and torch.equal(outputs.argmax(1), last.input.argmax(1))
        )

    def _check_batch_independence(self, pair: Tensor) -> None:
        """The same seed and batch size each time, so that only the other images differ."""

        def beside(others: Tensor) -> Tensor:
            with rng.fork(0, self.device):
                return self._logits(torch.cat([pair, others]))[:2].clamp(-1e6, 1e6)

        usual, again, changed = beside(pair), beside(pair), beside(torch.zeros_like(pair))
        allowed = _BATCH_EFFECT * (usual.max() - usual.min()) + 1e-6
        if torch.allclose(usual, again, atol=1e-5) and (changed - usual).abs().max() > allowed:
            raise self._batch_error()

    def _batch_error(self) -> MuskoxError:
        return MuskoxError(
            f"The {self._role}'s answer for an image depends on the other images in its batch, as "
            "with BatchNorm in train mode, so it has no accuracy of its own. Call .eval() on it "
            "before you wrap, trace or export it."
        )

    def _works_on_one(self, x: Tensor) -> bool:
        """A `squeeze()` drops the batch's dimension as well when there is one image."""
        try:
            return self._output(x).shape == (1, self.classes)
        except Exception as error:
            if machine.is_out_of_memory(error):
                raise
            return False

    def _tracks_gradients(self, x: Tensor) -> bool:
        point = x.clone().requires_grad_()
        try:
            with torch.enable_grad(), self._fixed.use():
                torch.autograd.grad(self._output(point).sum(), point)
        except RuntimeError as error:
            if machine.is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
                raise
            if _RNN_REFUSAL in str(error) and not self._avoids_cudnn:
                self._avoids_cudnn = True  # PyTorch's own RNN has a gradient in eval mode
                return self._tracks_gradients(x)
            return False  # as when the model calls NumPy, or detaches its input
        return True

    def _batch_size(self, pair: Tensor) -> int:
        """As many images as fit `MEMORY_BYTES`, going by the peak of a pass over two."""
        point, peak = pair.clone().requires_grad_(self.tracks_gradients), tracing.PeakMemory()
        with (
            torch.set_grad_enabled(self.tracks_gradients),
            torch.autograd.graph.saved_tensors_hooks(peak.saved, lambda tensor: tensor),
            peak,
        ):
            self._output(point)
        # Two images' worth of activations stands for one image's with their gradients.
        each = _HEADROOM * (peak.bytes + _COPIES_OF_IMAGE * pair[0].nbytes)
        return max(1, min(LARGEST_BATCH, int(MEMORY_BYTES / each)))


class _InputGradientOnly(torch.autograd.Function):
    """Keeps `backward()` away from the caller's weights, and gives zeros for a missing gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, model: Network, fixed: FixedWeights) -> Tensor:
        ctx.x, ctx.fixed = x.detach().requires_grad_(), fixed
        with torch.enable_grad():
            ctx.logits = model(ctx.x)
        logits: Tensor = ctx.logits.detach().clone()
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        if not ctx.logits.requires_grad:
            return torch.zeros_like(ctx.x), None, None
        with ctx.fixed.use():  # gradient checkpointing runs the layers again
            (gradient,) = torch.autograd.grad(ctx.logits, ctx.x, upstream, materialize_grads=True)
        return gradient.nan_to_num(0, 0, 0).contiguous(), None, None
