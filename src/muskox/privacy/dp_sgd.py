"""The parts of DP-SGD (Abadi et al., 2016): Poisson sampling, clipping by image, and noise.

Samples and noise come from the operating system, and not from the run's seed. Opacus's own secure
generator is no longer maintained, so only the clipping is left to it.
"""

import math
import os
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from muskox.errors import MuskoxError, first_line

_MOST_GRADIENTS = 2**22  # values, for all the images that are in a pass together


def sampling_rate(batch_size: int, images: int) -> float:
    return min(1.0, batch_size / images)


def poisson_sample(count: int, rate: float) -> Tensor:
    """A mask that takes each of `count` items independently, as the accountant assumes."""
    return secret_uniform(count) < rate


def secret_uniform(count: int) -> Tensor:
    """float64 in (0, 1). PyTorch's generator keeps 32 bits of a seed, which can be searched."""
    whole = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy((whole + 0.5) / 2**52)


def secret_normal(like: Tensor) -> Tensor:
    """Drawn in float64, whose gaps are lost in rounding the noisy sum to float32."""
    noise: Tensor = torch.special.ndtri(secret_uniform(like.numel()))
    return noise.view(like.shape)


class ClippedSum:
    """Adds up each image's clipped gradient. It hooks the model, and freezes its BatchNorm."""

    def __init__(self, model: nn.Module, clip: float) -> None:
        from opacus import GradSampleModule  # an extra, and slow to load
        from opacus.optimizers import DPOptimizer

        # The images need no gradient of their own, which PyTorch remarks on for Opacus's hooks.
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        for layer in model.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.requires_grad_(False)
            if getattr(layer, "inplace", False) is True:  # which the hooks do not allow
                layer.inplace = False  # type: ignore[assignment]
        parameters = [p for p in model.parameters() if p.requires_grad]
        if not parameters:
            raise MuskoxError("privacy.epsilon freezes BatchNorm, and nothing else trains.")
        self.microbatch_size = max(1, _MOST_GRADIENTS // sum(p.numel() for p in parameters))
        self._hooked = GradSampleModule(model, strict=False)
        self._opacus = DPOptimizer(
            torch.optim.SGD(parameters),
            noise_multiplier=1,
            max_grad_norm=clip,
            expected_batch_size=1,
        )

    def add(self, loss: Tensor, images: int) -> None:
        """`loss` is a mean over that many images."""
        for gradients in self._backward(loss, images):
            gradients.nan_to_num_(0, 0, 0)  # a NaN would pass any clipping, and give its image away
        self._opacus.clip_and_accumulate()
        self._hooked.zero_grad(set_to_none=True)

    def release(self, noise: float) -> list[Tensor]:
        """The sum for each parameter, with `noise` times the clipping norm. It then starts anew."""
        sums = []
        for parameter in self._opacus.params:
            total = noise * self._opacus.max_grad_norm * secret_normal(parameter)
            if parameter.summed_grad is not None:  # a step may take no image
                total += parameter.summed_grad.cpu()
            sums.append(total.float().to(parameter.device))
            parameter.summed_grad = None
        return sums

    def check_independence(self, loss: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> None:
        """Refuses a loss under which the rest of the batch `x` moves its first image's gradient."""

        def first_gradient(images: Tensor, labels: Tensor) -> Tensor:
            each = self._backward(loss(images, labels), len(images))
            gradient = torch.cat([gradients[0].flatten() for gradients in each])
            self._hooked.zero_grad(set_to_none=True)
            return gradient

        y = torch.arange(len(x), device=x.device).clamp(max=1)
        try:
            first = first_gradient(x, y)
            second = first_gradient(torch.cat([x[:1], torch.zeros_like(x[1:])]), y * 0)
        except MuskoxError:
            raise
        except Exception as error:  # Opacus raises all kinds, on layers that it cannot follow
            raise MuskoxError(
                f"Opacus cannot find each image's gradient in this model: {first_line(error)}. Use "
                "another model.name, or freeze that part."
            ) from error
        if not math.isfinite(first.norm()) or (first - second).norm() > 1e-3 * first.norm():
            raise MuskoxError(
                "In this model or objective, an image's gradient depends on the other images of "
                "its batch, so privacy.epsilon would not hold. Use GroupNorm or LayerNorm, and a "
                "loss that is a mean over the images."
            )

    def _backward(self, loss: Tensor, images: int) -> Iterator[Tensor]:
        """Each parameter's gradients, with a row for each image."""
        loss.backward()
        for parameter in self._opacus.params:
            if parameter.grad is None:  # the loss does not use it
                parameter.grad_sample = parameter.new_zeros(images, *parameter.shape)
            gradients = parameter.grad_sample
            if not isinstance(gradients, Tensor) or len(gradients) != images:
                raise RuntimeError("a layer is not run once on the whole batch, in each pass")
            parameter.grad_sample = gradients.contiguous()
            yield parameter.grad_sample
