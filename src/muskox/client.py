"""One client's round. Every backend runs this code."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from muskox import attacks, rng, schedules
from muskox.config.settings import Settings, chosen
from muskox.core import State, Steps, Task, Tensors, Update
from muskox.data import transforms
from muskox.data.images import Images
from muskox.errors import MuskoxError
from muskox.models.classifier import Classifier
from muskox.objectives.base import Context, Objective
from muskox.optimizers import Optimizer

Step = Callable[[Tensor, Tensor, Tensor, int], Tensors]
"""Trains on images, labels and attack noise, of which the given number are attacked."""


@dataclass(frozen=True)
class Job:
    """What stays the same from round to round."""

    settings: Settings
    model: Classifier
    objective: Objective
    shards: list[Images]
    device: torch.device

    def steps(self, task: Task) -> int:
        training = self.settings.training
        sizes = schedules.batch_sizes(len(self.shards[task.client]), training.batch_size)
        return len(sizes) * chosen(training.epochs)

    def step_cost(self, task: Task) -> float:
        """Roughly the passes through the model that a step of this task takes."""
        return 1.5 + task.adversarial_ratio * chosen(self.settings.attack.steps)


class Trainer:
    """A model and its optimiser, lent to one client at a time.

    Its tensors never move in memory and `step` never waits for the device, so that a CUDA graph
    can replay it.
    """

    def __init__(self, job: Job, *, tuned: bool) -> None:
        self._job = job
        self._model = copy.deepcopy(job.model).to(job.device)
        if tuned:
            self._model.tune()
        self._parameters = [p for p in self._model.parameters() if p.requires_grad]
        self._optimizer = Optimizer(self._parameters, job.settings.training)
        self._attack = attacks.build(job.settings.attack)
        self._eps_scale = torch.ones((), device=job.device)
        shared = job.objective.start(job.model.classes, job.model.feature_count)
        self._context = Context(
            shared={name: value.to(job.device) for name, value in shared.items()},
            prior=torch.ones(job.model.classes, device=job.device),
        )
        self._local = _LocalModel(self._model, job)

    def run(self, state: State, task: Task, step: Step | None = None) -> Steps:
        shard = self._job.shards[task.client]
        self._load(state, task, shard)
        totals: Tensors = {}
        seen = 0
        for x, y, noise, attacked in self._batches(shard, task):
            for name, value in (step or self.step)(x, y, noise, attacked).items():
                total = totals.setdefault(name, torch.zeros_like(value))
                total.add_(value, alpha=len(x) if value.ndim == 0 else 1)
            seen += len(x)
            yield
        means = {name: total / seen for name, total in totals.items() if total.ndim == 0}
        weights = {name: value.clone() for name, value in self._model.state_dict().items()}
        return Update(task.client, len(shard), weights, means | self._job.objective.report(totals))

    def _load(self, state: State, task: Task, shard: Images) -> None:
        self._model.load_state_dict(state.weights)
        for name, value in self._context.shared.items():
            value.copy_(state.shared[name])
        self._optimizer.reset(task.lr)
        self._eps_scale.fill_(task.eps_scale)
        prior = self._context.prior.zero_()
        prior.index_add_(0, shard.labels, prior.new_ones(len(shard))).div_(len(shard))
        self._local.start(prior, task.seed)

    def _batches(self, shard: Images, task: Task) -> Iterator[tuple[Tensor, Tensor, Tensor, int]]:
        settings, device = self._job.settings, self._job.device
        training, corruption = settings.training, settings.corruption
        sizes = schedules.batch_sizes(len(shard), training.batch_size)
        counts = schedules.attacked_counts(
            sizes, task.adversarial_ratio, settings.schedule.abr_mode
        )
        ordering = rng.generator(task.seed, "order", device=shard.rows.device)
        randomness = rng.generator(task.seed, "noise", device=device)
        for _ in range(chosen(training.epochs)):
            order = torch.randperm(len(shard), generator=ordering, device=shard.rows.device)
            for rows, attacked in zip(order.split(sizes), counts, strict=True):
                x, y = shard.batch(rows, device)
                if task.corrupted:
                    x = transforms.corrupt(x, corruption.kind, chosen(corruption.strength))
                x = transforms.augment(x, chosen(training.shift), training.flip, randomness)
                noise = x.new_empty(x.shape)
                if attacked and self._attack.random_start:
                    noise.uniform_(-1, 1, generator=randomness)
                yield x, y, noise, attacked

    def step(self, x: Tensor, y: Tensor, noise: Tensor, attacked: int) -> Tensors:
        reached = 0

        def perturb(loss: Callable[[Tensor], Tensor] | None = None) -> Tensor:
            nonlocal reached
            if not attacked:
                return x
            reached = attacked
            maximise = loss or (lambda logits: functional.cross_entropy(logits, y))

            def image_loss(part: Tensor) -> Tensor:
                logits = self._local(part)
                # The loss expects the whole batch. Constant rows add nothing to the gradient.
                clean = len(x) - attacked
                return maximise(functional.pad(logits, (0, 0, 0, clean)) if clean else logits)

            with self._under_attack(len(x)):
                part = self._attack(image_loss, x[:attacked], noise[:attacked], self._eps_scale)
            return part if attacked == len(x) else torch.cat([part, x[attacked:]])

        self._train_mode(len(x))
        result = self._job.objective.loss(self._local, x, y, perturb, self._context)
        loss, stats = _checked(result)
        self._optimizer.minimise(loss)
        stats = stats | {"loss": loss, "attacked": x.new_full((), reached / len(x))}
        return {name: value.detach().float() for name, value in stats.items()}

    @contextmanager
    def _under_attack(self, images: int) -> Iterator[None]:
        self._model.eval()
        for parameter in self._parameters:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in self._parameters:
                parameter.requires_grad_(True)
            self._train_mode(images)

    def _train_mode(self, images: int) -> None:
        self._model.train()
        if images == 1:  # one image has no batch statistics, so use the running ones
            for layer in self._model.modules():
                if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                    layer.eval()


def _checked(result: object) -> tuple[Tensor, Tensors]:
    match result:
        case (Tensor(ndim=0, requires_grad=True) as loss, dict() as stats) if all(
            isinstance(value, Tensor) for value in stats.values()
        ):
            return loss, stats
    raise MuskoxError(
        "An objective must return (loss, stats): a scalar tensor that depends on the model, and a "
        "dict of tensors, which may be empty."
    )


class _LocalModel:
    """The model as an objective sees it: float32 out, with the class prior added if asked for."""

    def __init__(self, model: Classifier, job: Job) -> None:
        self._model, self._device = model, job.device
        self._mixed = job.settings.precision == "bfloat16"
        self._calibrated = job.settings.objective.prior
        self._log_prior = torch.zeros(model.classes, device=job.device)
        self._seed = 0

    def start(self, prior: Tensor, seed: int) -> None:
        self._log_prior.copy_((prior + 1e-7).log())
        self._seed = seed

    def __call__(self, x: Tensor) -> Tensor:
        with self._pass():
            return self._calibrate(self._model(x))

    def features_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with self._pass():
            features, logits = self._model.features_and_logits(x)
        return features.float(), self._calibrate(logits)

    def _calibrate(self, logits: Tensor) -> Tensor:
        return logits.float() + self._log_prior if self._calibrated else logits.float()

    @contextmanager
    def _pass(self) -> Iterator[None]:
        # Dropout draws from the global generator, which clients on other threads share.
        seeded = self._device.type == "cpu" and self._model.is_random()
        if seeded:
            self._seed = rng.derive(self._seed, "model")
        with (
            rng.borrowed(self._seed) if seeded else nullcontext(),
            torch.autocast(self._device.type, torch.bfloat16, cache_enabled=False)
            if self._mixed
            else nullcontext(),
        ):
            yield
