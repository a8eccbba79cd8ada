"""One interface around any network: ours, timm's or the user's."""

from collections.abc import Sequence
from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from muskox import machine, rng
from muskox.errors import MuskoxError, suggestion
from muskox.models import outputs
from muskox.models.kernels import layers as fast_layers
from muskox.models.networks import graph
from muskox.models.networks.cnn import CNN
from muskox.models.networks.heads import Cosine

BODY, MATRICES = "body", "matrices"


class Classifier(nn.Module):
    """Float images [N,C,H,W] in [0, 1] to logits. `head(features(x))` is its last layer."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        shape: Sequence[int],
        class_names: Sequence[str],
        mean: Sequence[float] = (0.0,),
        std: Sequence[float] = (1.0,),
        size: Sequence[int] | None = None,
    ) -> None:
        """`size` is the height and width that the network is to see."""
        super().__init__()
        self.network = network
        self.input_shape, self.class_names = tuple(shape), list(class_names)
        # An embedder's outputs stand where the logits do.
        self.classes: int = getattr(network, "embedding_size", len(class_names))
        self._normalises = any(mean) or set(std) != {1.0}
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)
        self.inner_size = tuple(size or shape[1:])
        self._frozen: list[str] = []  # layers, which stay in eval mode
        self._is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in network.modules())
        self._head_name: str | None = None
        self.feature_count = self.classes
        self._random_in: set[bool] = set()
        self._has_one_output = self._ends_in_sigmoid = False
        with rng.fork(0), torch.no_grad():
            self._probe(torch.rand(2, *shape))

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.mean) / self.std if self._normalises else x
        if self.inner_size != self.input_shape[1:]:
            shrinks = self.inner_size[0] < self.input_shape[1]
            x = functional.interpolate(x, self.inner_size, mode="bilinear", antialias=shrinks)
        # cuDNN has no backward pass for an RNN in eval mode, which is how it is attacked.
        is_refused = self._is_recurrent and x.is_cuda and not self.training
        with machine.cudnn(enabled=False) if is_refused else nullcontext():
            logits = outputs.find_logits(self.network(x), "model", self.classes)
        if self._has_one_output:
            return outputs.as_pair(logits, is_probability=self._ends_in_sigmoid)
        return logits

    @property
    def head(self) -> nn.Module:
        name = self._head_name
        return nn.Identity() if name is None else self.network.get_submodule(name)

    def features(self, x: Tensor) -> Tensor:
        return self.features_and_logits(x)[0]

    def features_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Features are what enters the last linear layer, or the logits where there is none."""
        seen: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits = self(x)
        return (seen[-1].flatten(1) if seen else logits), logits

    def freeze(self, patterns: Sequence[str]) -> None:
        """Each names layers or parameters of the network. BODY is all but the last layer.

        MATRICES is the body less its biases and the scales of its normalisation.
        """
        layers = dict(self.network.named_modules())
        parameters = dict(self.network.named_parameters())
        every, last = [name for name in (*layers, *parameters) if name], self.last_block
        for pattern in patterns:
            wanted = pattern.removeprefix("network.")
            if pattern in {BODY, MATRICES}:
                names = [n for n in every if not _is_inside(n, last) and not _is_inside(last, n)]
                if pattern == MATRICES:
                    names = [n for n in names if n in parameters and _is_matrix(n, parameters[n])]
            else:
                names = [name for name in every if fnmatchcase(name, wanted)]
            if not names:
                near = [name for name in every if name.count(".") <= wanted.count(".")]
                hint = suggestion(wanted, [*near, BODY, MATRICES])
                raise MuskoxError(f"model.freeze: the model has no '{pattern}'. {hint}")
            for name in names:
                (layers[name] if name in layers else parameters[name]).requires_grad_(False)
            self._frozen += [name for name in names if name in layers]

    @property
    def last_block(self) -> str:
        """The name of the last layer, with the BatchNorm that a cosine head has before it."""
        name = self._head_name or ""
        return name.removesuffix(".1") if isinstance(self.head, Cosine) else name

    def frozen_weights(self) -> frozenset[str]:
        """The entries of `state_dict` that training cannot change."""
        inside = tuple(f"network.{layer}." for layer in self._frozen)
        return frozenset(
            name
            for name, value in self.state_dict(keep_vars=True).items()
            if name.startswith(inside)
            or (isinstance(value, nn.Parameter) and not value.requires_grad)
        )

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self._frozen if mode else ():
            self.network.get_submodule(layer).eval()
        return self

    @property
    def has_randomness(self) -> bool:
        return bool(self._random_in)

    def is_random(self) -> bool:
        """Whether a pass in the present mode draws random numbers, as dropout does."""
        return self.training in self._random_in

    def tune(self) -> None:
        """Switches to the fastest form of the same function."""
        tune(self, torch.zeros(2, *self.input_shape, device=self.mean.device))

    def _probe(self, x: Tensor) -> None:
        def find_head(name: str, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            if output.numel() == len(x) * (1 if self._has_one_output else self.classes):
                self._head_name, self.feature_count = name, inputs[0][0].numel()

        if self.classes == 2:
            with outputs.LastSigmoid() as last:
                first = self._call(x, training=False)
            self._has_one_output = outputs.is_single(first, len(x))
            self._ends_in_sigmoid = self._has_one_output and last.is_probability(first)
        hooks = [
            layer.register_forward_hook(lambda _, i, o, name=name: find_head(name, i, o))
            for name, layer in self.network.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d)
        ]
        self._check_logits(x, training=False)
        for hook in hooks:
            hook.remove()
        buffers = {name: value.clone() for name, value in self.named_buffers()}
        self._check_logits(x, training=True)
        for name, value in self.named_buffers():
            value.copy_(buffers[name])
        self.eval()

    def _call(self, x: Tensor, *, training: bool) -> Tensor:
        try:
            logits: Tensor = self.train(training)(x)
        except MuskoxError:
            raise
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            if machine.is_out_of_memory(error):
                raise
            fault = outputs.explain_failure("model", x, error)
            remedy = " Set image_size and data.channels to what it expects." * ("shape [" in fault)
            raise MuskoxError(fault + remedy) from error
        return logits

    def _check_logits(self, x: Tensor, *, training: bool) -> None:
        before = torch.get_rng_state()
        if (logits := self._call(x, training=training)).shape != (len(x), self.classes):
            raise MuskoxError(
                f"The data has {self.classes} classes, so the model must give logits of shape "
                f"[{len(x)}, {self.classes}] for {len(x)} images. It gave {list(logits.shape)}."
            )
        if not torch.equal(before, torch.get_rng_state()):
            self._random_in.add(training)


def _is_matrix(name: str, parameter: Tensor) -> bool:
    return parameter.ndim > 1 or not name.endswith(("weight", "bias"))


def _is_inside(name: str, layer: str) -> bool:
    return f"{name}.".startswith(f"{layer}.")


def tune(model: nn.Module, x: Tensor) -> None:
    """Switches a model to its fastest form, in place. `x` is a batch that it accepts."""
    if x.is_cpu:
        fast_layers.tune(model)
        for layer in model.modules():
            if isinstance(layer, graph.Replacement):
                layer.tuned = True
        if any(isinstance(layer, CNN) for layer in model.modules()):  # it has its own layout
            return
    try:
        model.to(memory_format=torch.channels_last)
        with rng.fork(0, x.device), torch.no_grad():
            model.eval()(x)
    except (RuntimeError, TypeError):  # many models call `view`, which needs the usual layout
        fast_layers.undo(model)
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
