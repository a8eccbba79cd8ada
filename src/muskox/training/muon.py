"""`training.optimizer=muon`: each client sends one gradient a round, and the server steps.

The mean of the clients' gradients is that of their pooled images, however those are dealt out, so
skew costs nothing. What makes a hundred such steps enough is Muon (Jordan et al., 2024), which
moves a matrix equally far in every direction that its gradient has. Other parameters get Adam.
"""

import math
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from muskox import machine
from muskox.methods import schedules
from muskox.state import State, Tensors, add_prefix, strip_prefix
from muskox.training.job import Job

# Factors on `training.lr`. A matrix's step is a share of its own size.
_MATRIX_RATE, _HEAD_RATE = 10.0, 3.0
_SMALLEST_SIZE = 0.1  # of a usual first draw, so that a matrix of zeros moves too
_SECOND_BETA = 0.95
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
_FIRST, _SECOND = "muon/first", "muon/second"  # among the server's tensors


def step(job: Job, state: State, combined: Tensors) -> Tensors:
    """Turns `combined` into the next weights, in place. It gives what the server is to keep."""
    training, count = job.settings.training, state.round + 1
    lr, beta = schedules.learning_rate(job.settings, count), training.momentum
    parameters = dict(job.model.named_parameters(remove_duplicate=False))
    head = {id(each) for each in job.model.head.parameters()}
    # In one layout, as a checkpoint has them: the layout decides a norm's last bits.
    weights = {name: state.weights[name].contiguous() for name in parameters if name in combined}
    gradients = {k: (v - combined[k]).float().contiguous() for k, v in weights.items()}
    # One round's outliers then weigh no more in the momentum than any other round's images.
    norm = torch.stack([each.norm() for each in gradients.values()]).norm().clamp(min=1e-12)
    first, second = strip_prefix(_FIRST, state.server), strip_prefix(_SECOND, state.server)
    is_fast = job.settings.precision == "bfloat16" and machine.has_bfloat16(job.state_device)

    def move(name: str) -> None:
        weight, gradient = weights[name], gradients.pop(name).div_(norm)
        zero, is_head = gradient.new_zeros(()), id(parameters[name]) in head
        first[name] = first.get(name, zero).lerp(gradient, 1 - beta)
        if weight.ndim in (2, 4) and not is_head:
            direction = gradient.lerp_(first[name], beta)
            change = _move_matrix(weight, direction.bfloat16() if is_fast else direction)
        else:
            second[name] = second.get(name, zero).lerp(gradient.square(), 1 - _SECOND_BETA)
            spread = (second[name] / (1 - _SECOND_BETA**count)).sqrt() + 1e-9
            change = first[name] / (1 - beta**count) / spread * (_HEAD_RATE if is_head else 1)
        combined[name] = weight.mul(1 - lr * training.weight_decay).sub_(change, alpha=lr)

    with machine.full_precision(job.state_device), ThreadPoolExecutor(job.settings.workers) as pool:
        deque(pool.map(move, weights), maxlen=0)
    return add_prefix(_FIRST, first) | add_prefix(_SECOND, second)


def _move_matrix(weight: Tensor, direction: Tensor) -> Tensor:
    """In proportion to the weight, with the singular values of the direction made about equal."""
    matrix = direction.flatten(1)
    least = _SMALLEST_SIZE / math.sqrt(matrix.shape[1])
    size = weight.float().square().mean().sqrt().clamp(min=least)
    is_tall = matrix.shape[0] > matrix.shape[1]
    even = orthogonalise(matrix.T).T if is_tall else orthogonalise(matrix)
    return even.float().reshape(weight.shape) * (_MATRIX_RATE * size * math.sqrt(max(matrix.shape)))


def orthogonalise(wide: Tensor) -> Tensor:
    """`torch.optim.Muon` does this in bfloat16 alone, which many CPUs have to emulate."""
    linear, cubic, quintic = _NEWTON_SCHULZ
    wide = wide / (wide.norm() + 1e-20)

    def find_factor(gram: Tensor) -> Tensor:
        (factor := gram.addmm(gram, gram, beta=cubic, alpha=quintic)).diagonal().add_(linear)
        return factor

    if wide.dtype == torch.bfloat16 or wide.shape[1] < 2 * len(wide):
        for _ in range(_ITERATIONS):
            wide = find_factor(wide @ wide.T) @ wide
        return wide
    # The same steps on the small Gram matrix alone. Its rounding adds up, so it needs float32.
    total = factor = find_factor(gram := wide @ wide.T)
    for _ in range(_ITERATIONS - 1):
        total = (factor := find_factor(gram := factor @ gram @ factor)) @ total
    return total @ wide
