"""`muskox.plugins.Context`: what an objective is told about the client that it trains."""

import copy
from functools import cached_property

import torch

from muskox.errors import MuskoxError
from muskox.models.classifier import Classifier
from muskox.models.networks.embedder import Embedder
from muskox.plugins import Model
from muskox.state import CLASS_COUNTS, State, Task, Tensors, strip_prefix
from muskox.training.client.model_view import TrainingView
from muskox.training.job import Job

KEPT = "objective"  # where `kept` lies among a client's tensors


class ClientContext:
    """It is reused for each client. Its tensors are refilled in place, as a CUDA graph needs.

    The global weights and model are copied only for an objective that asks for them.
    """

    def __init__(self, job: Job) -> None:
        self._job, state = job, job.first_state()
        self.client, self.clients, self.round = 0, job.settings.clients, 1
        self.lr, self.steps, self.settings = 0.0, 1, job.visible_settings
        self.prior = torch.full((job.model.classes,), 1 / job.model.classes, device=job.device)
        self.shared: Tensors = {}
        self.kept: Tensors = {}
        self._every_kept: Tensors = {}
        self._start_weights, self._seed = state.weights, 0
        self._is_tuned = job.settings.backend != "eager"
        self._weights: Tensors = {}
        self._teacher: TrainingView | None = None
        self._refill(self.shared, state.shared)

    def start(self, state: State, task: Task, weights: Tensors) -> None:
        """`weights` are those that the client begins the round with."""
        self.client, self.round, self.lr = task.client, task.round, task.lr
        self.steps, self._start_weights, self._seed = self._job.steps(task), weights, task.seed
        self._fill_prior(state, task)
        self._refill(self.shared, state.shared)
        kept = strip_prefix(KEPT, state.clients.get(task.client, {}))
        self._refill(self._every_kept, kept)  # which stay in place, for a CUDA graph
        self.kept = {name: self._every_kept[name] for name in kept}
        for name in self._weights.keys() & weights.keys():
            self._weights[name].copy_(weights[name])
        if self._teacher:
            self._teacher.model.load_state_dict(weights, strict=False)
            self._teacher.start(self.prior, self._seed)

    @property
    def weights(self) -> Tensors:
        if not self._weights:
            own = {name: value.detach() for name, value in self._job.model.named_parameters()}
            self._refill(self._weights, {k: self._start_weights.get(k, v) for k, v in own.items()})
        return self._weights

    @property
    def global_model(self) -> Model:
        if self._teacher is None:
            model = self._job.copy_model(tuned=self._is_tuned).requires_grad_(False).eval()
            model.load_state_dict(self._start_weights, strict=False)
            self._teacher = TrainingView(model, self._job, calibrated=False)
            self._teacher.start(self.prior, self._seed)
        return self._teacher

    @cached_property
    def original_model(self) -> Model:
        job = self._job
        if not isinstance(network := job.model.network, Embedder):
            raise MuskoxError("This objective is for a face model. Use `muskox faces harden`.")
        frozen = copy.deepcopy(network)
        frozen.tuned = frozen.original
        model = Classifier(frozen, job.model.input_shape, job.model.class_names).to(job.device)
        if self._is_tuned:
            model.tune()
        return TrainingView(model, job, calibrated=False)

    def _fill_prior(self, state: State, task: Task) -> None:
        settings, labels = self._job.settings, self._job.labels(task)
        pooled = state.pooled.get(CLASS_COUNTS) if settings.shares_prior else None
        if settings.privacy.adds_noise or (settings.shares_prior and pooled is None):
            self.prior.fill_(1)  # under privacy, only the counts that were paid for may be used
            if pooled is not None:
                self.prior.copy_(pooled).clamp_(min=1)
        else:
            self.prior.zero_().index_add_(0, labels, self.prior.new_ones(len(labels)))
            if pooled is not None:  # a site that came late may hold a class that it lacks
                self.prior.clamp_(min=pooled.to(self.prior))
        self.prior.div_(self.prior.sum())

    def _refill(self, held: Tensors, new: Tensors) -> None:
        for name in held.keys() - new.keys():
            del held[name]
        for name, value in new.items():
            if name in held and (held[name].shape, held[name].dtype) == (value.shape, value.dtype):
                held[name].copy_(value)
            else:
                held[name] = value.to(self._job.device, copy=True)
