"""A client's round under differential privacy: DP-SGD (Abadi et al., 2016), on Opacus.

Only the parameters are changed by the images, and only through a clipped, noised sum. Which images
a step takes, and all else that is drawn, comes from the operating system and not from the seed.
"""

import copy
import math
import os
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn

from muskox import rng
from muskox.core import State, Steps, Task
from muskox.errors import MuskoxError, first_line
from muskox.methods import proximal
from muskox.training.client.batches import Batch, prepared
from muskox.training.client.model_view import TrainingView
from muskox.training.client.optimizers import Optimizer
from muskox.training.client.trainer import Step, Trainer
from muskox.training.job import Job

_MOST_GRADIENTS = 2**22  # values, for all the images that are in a pass together
_WITH_STATISTICS = nn.modules.batchnorm._BatchNorm

# The images need no gradient of their own, which PyTorch remarks on for Opacus's hooks.
warnings.filterwarnings("ignore", "Full backward hook is firing")


def sampling_rate(job: Job, task: Task) -> float:
    return min(1.0, job.settings.training.batch_size / len(job.shard(task)))


def secret_uniform(count: int) -> Tensor:
    """float64 in (0, 1). PyTorch's generator keeps 32 bits of a seed, which can be searched."""
    whole = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy((whole + 0.5) / 2**52)


def secret_normal(like: Tensor) -> Tensor:
    """Drawn in float64, whose gaps are lost in rounding the noisy sum to float32."""
    noise: Tensor = torch.special.ndtri(secret_uniform(like.numel()))
    return noise.view(like.shape)


class _Clipper(DPOptimizer):  # type: ignore[misc]
    """Opacus's own secure generator is no longer maintained, so the noise is drawn here."""

    def noisy_sums(self) -> list[Tensor]:
        found = []
        for parameter in self.params:
            total = self.noise_multiplier * self.max_grad_norm * secret_normal(parameter)
            if parameter.summed_grad is not None:  # a step may take no image
                total += parameter.summed_grad.cpu()
            found.append(total.float().to(parameter.device))
            parameter.summed_grad = None
        return found


class PrivateTrainer(Trainer):
    def __init__(self, job: Job, *, tuned: bool) -> None:
        super().__init__(job, tuned=False)  # the fast kernels bypass Opacus's hooks
        for layer in self._model.modules():
            if isinstance(layer, _WITH_STATISTICS):
                layer.requires_grad_(False)
            if getattr(layer, "inplace", False) is True:  # which those hooks do not allow
                layer.inplace = False  # type: ignore[assignment]
        self._parameters = [p for p in self._model.parameters() if p.requires_grad]
        if not self._parameters:
            raise MuskoxError("privacy.epsilon freezes BatchNorm, and nothing else trains.")
        self._optimizer = Optimizer(self._parameters, job.settings.training)
        self._twin = copy.deepcopy(job.model).to(job.device).requires_grad_(False)
        if tuned:
            self._twin.tune()
        self._twin_view = TrainingView(
            self._twin.eval(), job.settings, job.device, calibrated=False
        )
        self._hooked = GradSampleModule(self._model, strict=False)
        self._clipper = _Clipper(
            torch.optim.SGD(self._parameters),
            noise_multiplier=1,
            max_grad_norm=job.settings.privacy.clip,
            expected_batch_size=1,
        )
        self._at_once = max(1, _MOST_GRADIENTS // sum(p.numel() for p in self._parameters))

    def run(self, state: State, task: Task, step: Step | None = None) -> Steps:
        job, task = self._job, replace(task, seed=secrets.randbits(62))
        self._load(state, task)
        self._twin_view.start(self._context.prior, task.seed)
        buffers = {name: value.clone() for name, value in self._model.named_buffers()}
        self._clipper.noise_multiplier = task.noise
        expected = sampling_rate(job, task) * len(job.shard(task))
        for number in range(job.steps(task)):
            self._twin.load_state_dict(self._model.state_dict())
            for part, batch in enumerate(self._sampled(task, number)):
                with self._draws.seeded(task.seed, f"{number} {part}", kind=bool(batch.attacked)):
                    self._add_clipped(batch)
                for name, value in self._model.named_buffers():  # a layer may count what it sees
                    value.copy_(buffers[name])
            self._optimizer.descend(
                self._pulled([g / expected for g in self._clipper.noisy_sums()])
            )
            yield
        planned = task.adversarial_ratio * ("attack.name" not in job.methods.idle)
        return self._result(task, {"attacked": torch.tensor(float(planned))}, {})

    def _load(self, state: State, task: Task) -> None:
        super()._load(state, task)
        self._context.prior.fill_(1 / len(self._context.prior))  # the true one is of all the images

    def _sampled(self, task: Task, number: int) -> Iterator[Batch]:
        """Poisson sampling, as the accountant assumes. Each image is attacked by its own lot."""
        job, shard = self._job, self._job.shard(task)
        randomness = rng.generator(task.seed, "noise", number, device=job.device)
        taken = (secret_uniform(len(shard)) < sampling_rate(job, task)).nonzero()[:, 0]
        for rows in taken.split(self._at_once) if len(taken) else ():
            is_clean = secret_uniform(len(rows)) >= task.adversarial_ratio
            ordered = rows[is_clean.int().argsort()].to(shard.rows.device)
            yield prepared(job, task, ordered, int((~is_clean).sum()), randomness)

    def _add_clipped(self, batch: Batch) -> None:
        self._loss(batch)[0].backward()
        for gradients in self._gradients(len(batch.x)):
            gradients.nan_to_num_(0, 0, 0)  # a NaN would pass any clipping, and give its image away
        self._clipper.clip_and_accumulate()
        self._hooked.zero_grad(set_to_none=True)

    def _gradients(self, images: int) -> Iterator[Tensor]:
        """Each parameter's, with a row for each image."""
        for parameter in self._clipper.params:
            if parameter.grad is None:  # the loss does not use it
                parameter.grad_sample = parameter.new_zeros(images, *parameter.shape)
            found = parameter.grad_sample
            if not isinstance(found, Tensor) or len(found) != images:
                raise RuntimeError("a layer is not run once on the whole batch, in each pass")
            parameter.grad_sample = found.contiguous()
            yield parameter.grad_sample

    def _pulled(self, gradients: list[Tensor]) -> list[Tensor]:
        """FedProx's term depends on no image."""
        if not (mu := self._job.settings.objective.proximal):
            return gradients
        pulls = torch.autograd.grad(proximal.pull(self._view, self._context, mu), self._parameters)
        return [gradient + pull for gradient, pull in zip(gradients, pulls, strict=True)]

    def _train_mode(self, images: int) -> None:
        for layer in self._model.train().modules():
            if isinstance(layer, _WITH_STATISTICS):
                layer.eval()

    @contextmanager
    def _under_attack(self, images: int) -> Iterator[None]:
        own, self._view = self._view, self._twin_view
        try:
            yield
        finally:
            self._view = own

    def check(self) -> None:
        """Refuses a model or an objective under which one image moves another's gradient."""
        self._load(self._job.first_state(), Task(1, 0, 0.0, lr=0.0, seed=0))
        x = torch.rand(3, *self._job.model.input_shape, generator=rng.generator(0, "private"))
        other = torch.cat([x[:1], torch.zeros_like(x[1:])])
        try:
            first, second = (
                self._first_gradient(x, [0, 1, 1]),
                self._first_gradient(other, [0, 0, 0]),
            )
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

    def _first_gradient(self, x: Tensor, labels: list[int]) -> Tensor:
        x, y = x.to(self._job.device), torch.tensor(labels, device=self._job.device)
        self._view.start(self._context.prior, 0)
        with rng.for_plugin(0, self._job.device):
            self._loss(Batch(x, y, torch.zeros_like(x), 0))[0].backward()
        found = torch.cat([each[0].flatten() for each in self._gradients(len(x))])
        self._hooked.zero_grad(set_to_none=True)
        return found
