"""Two ways from a batch to a gradient: backpropagation, and DP-SGD's clipping and noise."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from muskox import rng
from muskox.methods import proximal
from muskox.methods.checks import check_tensors
from muskox.models.kernels import fixed, layers
from muskox.plugins import Model
from muskox.privacy import dp_sgd
from muskox.state import State, Task, Tensors
from muskox.training.client.batches import Batch, find_rate
from muskox.training.client.loss import ClientLoss
from muskox.training.client.model_view import TrainingView
from muskox.training.job import Job


class PlainGradient:
    def __init__(self, job: Job, *, tuned: bool) -> None:
        self._job, self.model = job, job.copy_model(tuned=tuned)
        self.parameters = [p for p in self.model.parameters() if p.requires_grad]
        self.loss = ClientLoss(job, self.model)
        self._steady: fixed.FixedWeights | None = None

    def start(self, state: State, task: Task, weights: Tensors) -> None:
        self.loss.start(state, task, weights)
        settings = self._job.settings
        is_steady = settings.training.optimizer == "muon" and settings.precision == "int16"
        self._steady = fixed.FixedWeights(is_rough=True) if is_steady else None

    def compute(self, batch: Batch) -> tuple[list[Tensor], Tensors]:
        """Each parameter's gradient, which is zero if the loss does not use it, and statistics."""
        # One image has no batch statistics.
        is_fixed = len(batch.x) == 1 or self._job.settings.training.batch_norm == "fixed"
        _set_train_mode(self.model, running_statistics=is_fixed)
        with self._steady.use(fixed.steady) if self._steady else nullcontext():
            loss, stats, attacked = self.loss.compute(batch, partial(self._freeze, is_fixed))
            if mu := self._job.settings.objective.proximal:
                pull = proximal.pull(self.loss.view, self.loss.context, mu)
                loss, stats = loss + pull, stats | {"proximal": pull}
            # Gradient checkpointing runs the layers again.
            gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        stats = stats | {"loss": loss, "attacked": batch.x.new_full((), attacked / len(batch.x))}
        return list(gradients), {name: value.detach().float() for name, value in stats.items()}

    def report(self, task: Task, totals: Tensors) -> tuple[Tensors, Tensors]:
        """The statistics and the objective's sums, which leave the client beside its weights."""
        means = {name: total for name, total in totals.items() if total.ndim == 0}
        self.model.eval()
        sums = self._job.methods.objective.send(self.loss.view, totals, self.loss.context)
        return means, check_tensors(sums, "What `send` returns")

    @contextmanager
    def _freeze(self, is_fixed: bool) -> Iterator[Model]:
        self.model.eval()
        for parameter in self.parameters:
            parameter.requires_grad_(False)
        try:
            yield self.loss.view
        finally:
            for parameter in self.parameters:
                parameter.requires_grad_(True)
            _set_train_mode(self.model, running_statistics=is_fixed)


class PrivateGradient:
    """The images change only the parameters, and only through a clipped sum with noise."""

    def __init__(self, job: Job, *, tuned: bool) -> None:
        settings, self._job, self.model = job.settings, job, job.copy_model(tuned=False)
        self._frozen = job.copy_model(tuned=tuned).requires_grad_(False).eval()
        self._frozen_view = TrainingView(self._frozen, job, calibrated=False)
        is_fast = tuned and job.device.type == "cpu" and settings.precision != "bfloat16"
        names = layers.list_by_image(self._frozen) if is_fast else []
        by_image = [*map(self.model.get_submodule, names)]
        most = settings.training.batch_size
        self._sum = dp_sgd.ClippedSum(self.model, settings.privacy.clip, most, by_image)
        # Only now, so that no kernel takes the place of a layer that Opacus has hooked.
        if is_fast and layers.is_tuned(self._frozen):  # or the model refused them
            layers.tune(self.model)
        self.parameters = [p for p in self.model.parameters() if p.requires_grad]
        self.loss = ClientLoss(job, self.model)

    def start(self, state: State, task: Task, weights: Tensors) -> None:
        self.loss.start(state, task, weights)
        self._frozen_view.start(self.loss.context.prior, task.seed)
        self._buffers = {name: value.clone() for name, value in self.model.named_buffers()}
        self._noise = task.noise
        rate, units = find_rate(self._job, task)
        self._expected_size = rate * units

    def compute(self, batch: Batch) -> tuple[list[Tensor], Tensors]:
        if batch.attacked:
            self._frozen.load_state_dict(self.model.state_dict())
        for part in batch.split(self._sum.microbatch_size):
            self._sum.add(self._mean_loss(part), len(part.x))
            for name, value in self.model.named_buffers():  # a layer may count what it sees
                value.copy_(self._buffers[name])
        gradients = [total / self._expected_size for total in self._sum.release(self._noise)]
        if mu := self._job.settings.objective.proximal:  # this term depends on no image
            pull = proximal.pull(self.loss.view, self.loss.context, mu)
            torch._foreach_add_(gradients, torch.autograd.grad(pull, self.parameters))
        return gradients, {}

    def report(self, task: Task, totals: Tensors) -> tuple[Tensors, Tensors]:
        """The planned share of attacked images. Anything measured would be outside the budget."""
        share = task.adversarial_ratio * ("attack.name" not in self._job.methods.idle)
        return {"attacked": torch.tensor(float(share))}, {}

    def check(self) -> None:
        """Refuses a model or an objective under which one image moves another's gradient."""

        def loss(x: Tensor, y: Tensor) -> Tensor:
            self.loss.view.start(self.loss.context.prior, 0)
            with rng.fork_all(0, x.device):
                return self._mean_loss(Batch(x, y, torch.zeros_like(x), 0))

        images = torch.rand(3, *self.model.input_shape, generator=rng.generator(0, "private"))
        self._sum.check_independence(loss, images.to(self._job.device))

    def _mean_loss(self, batch: Batch) -> Tensor:
        _set_train_mode(self.model, running_statistics=True)
        return self.loss.compute(batch, lambda: nullcontext(self._frozen_view))[0]


def _set_train_mode(model: nn.Module, *, running_statistics: bool) -> None:
    model.train()
    for layer in model.modules() if running_statistics else ():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()
