"""One client's round. Every backend runs this code."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from muskox.core import ClientResult, State, Steps, Task, Tensors, Update, prefixed, under
from muskox.errors import MuskoxError
from muskox.methods import proximal
from muskox.methods.functions import checked, checked_images, checked_tensors
from muskox.plugins import Budget
from muskox.training.client import poisoning, statistics
from muskox.training.client.batches import Batch, batches
from muskox.training.client.context import KEPT, ClientContext
from muskox.training.client.model_view import TrainingView
from muskox.training.client.optimizers import Optimizer
from muskox.training.client.seeding import GlobalDraws
from muskox.training.job import Job

Step = Callable[[Tensor, Tensor, Tensor, int], Tensors]
"""Trains on images, labels and attack noise, of which the given number are attacked."""

LOCAL, EXAMPLES = "weights", "examples"  # beside `KEPT`, among a client's tensors
_NUDGE = 1e-3


class Trainer:
    """A model and its optimiser, lent to one client at a time.

    Its tensors never move in memory and `step` never waits for the device, so that a CUDA graph
    can replay it.
    """

    def __init__(self, job: Job, *, tuned: bool) -> None:
        self._job, self._objective = job, job.methods.objective
        self._model = copy.deepcopy(job.model).to(job.device)
        if tuned:
            self._model.tune()
        self._parameters = [p for p in self._model.parameters() if p.requires_grad]
        self._optimizer = Optimizer(self._parameters, job.settings.training)
        self._ramp = torch.ones((), device=job.device)
        self._context = ClientContext(job)
        self._began: Tensors = {}
        self._view = TrainingView(
            self._model, job.settings, job.device, calibrated=job.settings.objective.prior
        )
        # On a CPU the view seeds the model's own draws, pass by pass.
        known = job.device.type != "cpu" and job.model.has_randomness
        self._draws = GlobalDraws(job.device, known=known, possible=not job.capturable)

    def run(self, state: State, task: Task, step: Step | None = None) -> Steps:
        self._load(state, task)
        totals: Tensors = {}
        seen = 0
        for batch in batches(self._job, task):
            with self._draws.seeded(task.seed, seen, kind=bool(batch.attacked)):
                stats = (step or self.step)(*batch)
            for name, value in stats.items():
                total = totals.setdefault(name, torch.zeros_like(value))
                total.add_(value, alpha=len(batch.x) if value.ndim == 0 else 1)
            seen += len(batch.x)
            yield
        means = {name: total / seen for name, total in totals.items() if total.ndim == 0}
        with self._draws.seeded(task.seed, "send", kind="send"), torch.no_grad():
            self._model.eval()
            sums = self._objective.send(self._view, totals | means, self._context)
        return self._result(task, means, checked_tensors(sums, "What `send` returns"))

    def _load(self, state: State, task: Task) -> None:
        weights = state.weights | under(LOCAL, state.clients.get(task.client, {}))
        self._began = state.weights
        self._model.load_state_dict(weights, strict=False)
        self._context.enter(state, task, weights)
        self._optimizer.reset(task.lr)
        self._ramp.fill_(task.eps_scale)
        self._view.start(self._context.prior, task.seed)
        self._draws.forget_round()

    def _result(self, task: Task, stats: Tensors, sums: Tensors) -> ClientResult:
        job, weights, examples = self._job, self._model.state_dict(), len(self._job.shard(task))
        kept = prefixed(KEPT, checked_tensors(self._context.kept, "context.kept"))
        if job.local:
            kept |= prefixed(LOCAL, {name: weights[name] for name in sorted(job.local)})
            kept[EXAMPLES] = torch.tensor(examples)
        sent = _copied(job.sent(weights), job.state_device)
        if task.client in job.hostile:
            sent = poisoning.weights(job.settings.hostile, sent, self._began)
        update = Update(
            client=task.client,
            examples=examples,
            steps=job.steps(task),
            weights=sent,
            stats=_copied(stats, job.state_device),
            sums=_copied(sums, job.state_device),
        )
        return ClientResult(update, _copied(kept, torch.device("cpu")))

    def step(self, x: Tensor, y: Tensor, noise: Tensor, attacked: int) -> Tensors:
        loss, stats, reached = self._loss(Batch(x, y, noise, attacked))
        if mu := self._job.settings.objective.proximal:
            pull = proximal.pull(self._view, self._context, mu)
            loss, stats = loss + pull, stats | {"proximal": pull}
        self._optimizer.minimise(loss)
        stats = stats | {"loss": loss, "attacked": x.new_full((), reached / len(x))}
        return {name: value.detach().float() for name, value in stats.items()}

    def _loss(self, batch: Batch) -> tuple[Tensor, Tensors, int]:
        """With the objective's statistics, and how many images it had attacked."""
        (x, y, _, attacked), reached = batch, 0

        def perturb(
            loss: Callable[[Tensor], Tensor] | None = None, *, eps: float | Tensor | None = None
        ) -> Tensor:
            nonlocal reached
            reached = attacked
            return self._attacked(batch, loss, eps) if attacked else x

        self._train_mode(len(x))
        loss, stats = checked(self._objective.loss(self._view, x, y, perturb, self._context))
        statistics.refuse_taken(stats)
        return loss, stats, reached

    def _attacked(
        self, batch: Batch, loss: Callable[[Tensor], Tensor] | None, eps: float | Tensor | None
    ) -> Tensor:
        (x, y, noise, count), attack = batch, self._job.attack
        nudged = loss is not None and not attack.starts_at_random
        maximise = loss or (lambda logits: functional.cross_entropy(logits, y))

        def model(part: Tensor) -> Tensor:
            fits = nudged and len(part) == count
            return self._view(part + _NUDGE * noise[:count] if fits else part)

        def of_part(logits: Tensor) -> Tensor:
            # The loss expects the whole batch. Constant rows add nothing to the gradient.
            clean = len(x) - count
            return maximise(functional.pad(logits, (0, 0, 0, clean)) if clean else logits)

        eps, step = self._sizes(eps, batch)
        budget = Budget(
            eps=eps * self._ramp,
            step=step * self._ramp,
            steps=self._job.settings.attack.steps,
            norm="linf",
            ramp=self._ramp,
            noise=noise[:count],
            loss=of_part,
        )
        part = x[:count] if attack.capturable else x[:count].clone()  # it may work in place
        with self._under_attack(len(x)):
            part = checked_images(attack, attack.perturb(model, part, y[:count], budget), part)
        return part if count == len(x) else torch.cat([part, x[count:]])

    def _sizes(
        self, eps: float | Tensor | None, batch: Batch
    ) -> tuple[float | Tensor, float | Tensor]:
        """The step keeps its proportion to eps."""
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
        stride = (
            usual.step / usual.eps if usual.eps else self._job.attack.usual_step(1, usual.steps)
        )
        return eps, eps * stride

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


def _copied(tensors: Tensors, device: torch.device) -> Tensors:
    return {name: value.to(device, copy=True) for name, value in tensors.items()}
