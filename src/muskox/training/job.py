"""What stays the same from round to round: the settings, model, methods, data and device."""

import copy
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from muskox import rng
from muskox.config import keys
from muskox.config.resolved import Resolved
from muskox.data.images import Images
from muskox.errors import MuskoxError, some, suggestion
from muskox.methods import schedules
from muskox.methods.checks import check_tensors
from muskox.methods.registry import Methods
from muskox.models import factory
from muskox.models.adviser import Adviser
from muskox.models.classifier import Classifier
from muskox.plugins import Attack
from muskox.state import State, Task, Tensors
from muskox.training.client import poisoning

_FEWEST_COMPRESSED, _NARROWEST_COMPRESSED = 4096, 8  # values in a tensor, and in each of its rows
# On fewer images, BatchNorm's statistics give gradients large enough to undo a round's training.
_FEWEST_FOR_BATCHNORM = 8


@dataclass(frozen=True)
class Job:
    settings: Resolved
    model: Classifier
    methods: Methods
    shards: list[Images]  # those on this machine: every client's, a site's own, or none
    device: torch.device
    validation: list[Images] = field(default_factory=list)  # each of those clients' own, if any
    adviser: Adviser | None = None  # on the device. Its head is in `State.pooled`

    def __post_init__(self) -> None:
        self.local, self.hostile  # noqa: B018  # a wrong name or number is refused before the run begins

    def shard(self, task: Task) -> Images:
        return self.shards[task.client if len(self.shards) > 1 else 0]

    def labels(self, task: Task) -> torch.Tensor:
        """As the client gives them. A hostile one may lie."""
        labels, options = self.shard(task).labels, self.settings.hostile
        if task.client in self.hostile:
            return poisoning.poison_labels(options, labels, self.model.classes)
        return labels

    def list_units(self, images: Images) -> torch.Tensor:
        """Each image's group, where that is what epsilon protects, or else -1."""
        if images.groups is None or self.settings.privacy.unit == "image":
            return torch.full((len(images),), -1)
        return images.groups

    def steps(self, task: Task) -> int:
        return self.steps_on(len(self.shard(task)), task.round)

    def steps_on(self, images: int, round_: int) -> int:
        training = self.settings.training
        epochs = self.methods.objective.local_epochs(training.epochs, round_)
        if not isinstance(epochs, int) or epochs < 1:
            raise MuskoxError(f"`local_epochs` gave {epochs!r}. It must be 1 or more, and whole.")
        if self.settings.samples_by_rate:
            return training.steps or epochs
        return training.steps or len(self.batch_sizes(images)) * epochs

    def batch_sizes(self, images: int) -> list[int]:
        """Of one epoch, at a client that has so many images."""
        training = self.settings.training
        fewest = _FEWEST_FOR_BATCHNORM if self._has_batch_statistics else 2
        used = min(images, max(fewest, math.ceil(images * training.fraction)))
        return schedules.batch_sizes(used, training.batch_size, fewest)

    @cached_property
    def _has_batch_statistics(self) -> bool:
        has_layer = any(isinstance(each, _BatchNorm) for each in self.model.modules())
        is_fixed = self.settings.training.batch_norm == "fixed" or self.settings.privacy.adds_noise
        return has_layer and not is_fixed

    def autocast(self) -> AbstractContextManager[object]:
        if self.settings.precision != "bfloat16":
            return nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def step_cost(self, task: Task) -> float:
        """Roughly the passes through the model that a step of this task takes."""
        return 1.5 + task.adversarial_ratio * self.settings.attack.steps

    @property
    def attack(self) -> Attack:
        assert self.methods.attack is not None, "resolved settings name one"
        return self.methods.attack

    @property
    def is_clipped(self) -> bool:
        """A rule that reads single updates is its own defence."""
        return self.settings.server.clip != "none" and not self.methods.needs_single_updates

    @cached_property
    def compressed(self) -> dict[str, torch.Size]:
        """Each tensor that `server.compress` applies to, with its shape as a matrix."""
        sent = self.select_sent(dict(self.model.named_parameters(remove_duplicate=False)))
        return {
            name: torch.Size([len(each), each[0].numel()])
            for name, each in (sent.items() if self.settings.server.compress is True else ())
            if each.ndim > 1 and each.dtype == torch.float32
            if each.numel() >= _FEWEST_COMPRESSED and each[0].numel() >= _NARROWEST_COMPRESSED
        }

    @property
    def compresses_changes(self) -> bool:
        """Only for a sum that is masked, or in a simulation could be."""
        may_mask = self.settings.privacy.secure_aggregation is not False
        return may_mask and bool(self.compressed) and not self.methods.needs_single_updates

    @property
    def state_device(self) -> torch.device:
        """Where updates are summed, which takes float64. Apple's GPUs have none."""
        return torch.device("cpu") if self.device.type == "mps" else self.device

    @cached_property
    def visible_settings(self) -> Mapping[str, Any]:
        """What a method may read. Runs that differ in any other setting count as the same."""
        flat = keys.select_binding(keys.table(self.settings))
        return MappingProxyType({k: v for k, v in flat.items() if not keys.is_short_option(k)})

    @cached_property
    def capturable(self) -> bool:
        """Whether every part says that its step may be recorded once, and replayed."""
        is_ours = not factory.is_own(self.settings.model.name)
        model = is_ours or bool(getattr(self.model.network, "capturable", False))
        return model and self.methods.objective.capturable and self.attack.capturable

    @cached_property
    def local(self) -> frozenset[str]:
        """The weights that each client keeps to itself."""
        objective, every = self.methods.objective, self.model.state_dict()
        local = frozenset(objective.local(self.model))
        if unknown := sorted(local - every.keys()):
            raise MuskoxError(
                f"{objective.label} keeps {some(unknown, 3)} at the clients, but the model has no "
                f"such weight. {suggestion(unknown[0], every)}"
            )
        return local - self.frozen

    @cached_property
    def hostile(self) -> frozenset[int]:
        options, classes = self.settings.hostile, self.model.classes
        if options.kind != "none" and options.clients > self.settings.clients:
            raise MuskoxError(
                f"hostile.clients is {options.clients}, and there are only {self.settings.clients}."
            )
        if options.kind == "backdoor" and options.target >= classes:
            raise MuskoxError(
                f"hostile.target is {options.target}, but the classes are 0 to {classes - 1}."
            )
        return frozenset(schedules.hostile(self.settings))

    @cached_property
    def frozen(self) -> frozenset[str]:
        """The weights that never change. They live in `model`, and no `State` holds them."""
        is_fixed = self.settings.training.batch_norm == "fixed"
        statistics = (
            f"{path}.{name}"
            for path, layer in self.model.named_modules(remove_duplicate=False)
            if is_fixed and isinstance(layer, _BatchNorm)
            for name, _ in layer.named_buffers()
        )
        return self.model.frozen_weights().union(statistics)

    def copy_model(self, *, tuned: bool) -> Classifier:
        """On the device. A `tuned` one uses the fast kernels."""
        model = copy.deepcopy(self.model).to(self.device)
        if tuned:
            model.tune()
        return model

    def frozen_weights(self) -> Tensors:
        return {k: v for k, v in self.model.state_dict().items() if k in self.frozen}

    def select_trained(self, weights: Tensors) -> Tensors:
        return {name: value for name, value in weights.items() if name not in self.frozen}

    def select_sent(self, weights: Tensors) -> Tensors:
        """Those of the weights that pass between the clients and the server."""
        return {k: v for k, v in self.select_trained(weights).items() if k not in self.local}

    def fork_rng(self, *purpose: str | int) -> AbstractContextManager[None]:
        """For a method's hook, which may draw from any global generator."""
        return rng.fork_all(rng.derive(self.settings.seed, "hook", *purpose), self.state_device)

    def first_state(self) -> State:
        objective, model = self.methods.objective, self.model
        with self.fork_rng("start"):
            shared = objective.start(model, model.classes, model.feature_count)
        shared = check_tensors(shared, "What `start` returns")
        return State(0, self.select_trained(model.state_dict()), shared)

    def place(self, state: State) -> State:
        """A copy, on the device where it is worked on. What clients keep stays on the CPU."""
        weights, shared, server, pooled = (
            {name: value.to(self.state_device, copy=True) for name, value in tensors.items()}
            for tensors in (state.weights, state.shared, state.server, state.pooled)
        )
        return State(state.round, weights, shared, server, state.clients, pooled)
