"""The objective's loss on a batch, and the attack that the objective asks for."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional

from muskox.errors import MuskoxError
from muskox.methods.checks import check_images, check_loss
from muskox.models.classifier import Classifier
from muskox.models.kernels.fixed import FixedWeights
from muskox.plugins import Budget, Model
from muskox.state import State, Task, Tensors
from muskox.training.client import augmentation, stat_names
from muskox.training.client.batches import Batch
from muskox.training.client.context import ClientContext
from muskox.training.client.model_view import TrainingView
from muskox.training.job import Job

_NUDGE = 1e-3

Frozen = Callable[[], AbstractContextManager[Model]]
"""Gives the model as an attack sees it: in eval mode, with no gradient for its parameters."""


class ClientLoss:
    def __init__(self, job: Job, model: Classifier) -> None:
        self._job = job
        self._ramp = torch.ones((), device=job.device)
        self.context = ClientContext(job)
        self.view = TrainingView(model, job, calibrated=job.settings.objective.prior)

    def start(self, state: State, task: Task, weights: Tensors) -> None:
        self.context.start(state, task, weights)
        self.view.start(self.context.prior, task.seed)
        self._ramp.fill_(min(task.eps_scale, state.eps_share))

    def compute(self, batch: Batch, frozen: Frozen) -> tuple[Tensor, Tensors, int]:
        """The loss, the objective's statistics, and how many images were attacked."""
        attacked, gains = 0, None
        if (share := self._job.settings.training.dim) and batch.attacked:
            dimmed, gains = augmentation.dim(batch.x, share, batch.noise, batch.attacked)
            batch = batch._replace(x=dimmed)

        def perturb(
            loss: Callable[[Tensor], Tensor] | None = None, *, eps: float | Tensor | None = None
        ) -> Tensor:
            nonlocal attacked
            if not (attacked := batch.attacked):
                return batch.x
            with frozen() as model, self._fix_weights():
                found = self._attack(model, batch, loss, eps)
            return found if gains is None else batch.x.lerp(found, gains)

        objective = self._job.methods.objective
        loss, stats = check_loss(objective.loss(self.view, batch.x, batch.y, perturb, self.context))
        stat_names.check_names(stats)
        return loss, stats, attacked

    def _fix_weights(self) -> AbstractContextManager[None]:
        """Preparing the weights pays over several steps, or where the library has only float32."""
        settings = self._job.settings
        if settings.attack.steps == 1 and settings.precision != "int16":
            return nullcontext()
        return FixedWeights(is_rough=settings.precision != "float32").use()

    def _attack(
        self,
        model: Model,
        batch: Batch,
        loss: Callable[[Tensor], Tensor] | None,
        eps: float | Tensor | None,
    ) -> Tensor:
        (x, y, noise, count), attack = batch, self._job.attack
        # A divergence has no gradient at the clean image.
        is_nudged = loss is not None and not attack.starts_at_random
        maximise = loss or (lambda logits: functional.cross_entropy(logits, y))

        def forward(part: Tensor) -> Tensor:
            fits = is_nudged and len(part) == count
            return model(part + _NUDGE * noise[:count] if fits else part)

        def padded_loss(logits: Tensor) -> Tensor:
            # The loss expects the whole batch. Constant rows add nothing to the gradient.
            clean = len(x) - count
            return maximise(functional.pad(logits, (0, 0, 0, clean)) if clean else logits)

        eps, step = self._eps_and_step(eps, batch)
        budget = Budget(
            eps=eps * self._ramp,
            step=step * self._ramp,
            steps=self._job.settings.attack.steps,
            norm="linf",
            ramp=self._ramp,
            noise=noise[:count],
            loss=padded_loss,
        )
        part = x[:count] if attack.capturable else x[:count].clone()  # it may work in place
        part = check_images(attack, attack.perturb(forward, part, y[:count], budget), part)
        return part if count == len(x) else torch.cat([part, x[count:]])

    def _eps_and_step(
        self, eps: float | Tensor | None, batch: Batch
    ) -> tuple[float | Tensor, float | Tensor]:
        """Under an objective's own eps, the step keeps its proportion to eps."""
        usual = self._job.settings.attack
        if eps is None:
            return usual.eps, usual.step
        if isinstance(eps, Tensor) and eps.numel() in {1, len(batch.x)}:
            eps = eps.detach().to(batch.x).reshape(-1, 1, 1, 1)[: batch.attacked]
        elif not isinstance(eps, int | float) or not 0 <= eps <= 1:
            raise MuskoxError(
                "perturb takes eps as a number from 0 to 1, such as 8 / 255, or as a tensor with "
                "one for each image."
            )
        ratio = usual.step / usual.eps if usual.eps else self._job.attack.usual_step(1, usual.steps)
        return eps, eps * ratio
