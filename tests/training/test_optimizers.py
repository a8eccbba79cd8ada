import pytest
import torch

from muskox.config.settings import TrainingSettings
from muskox.training.client.optimizers import Optimizer
from tests.support.common import needs_gpu

KINDS = pytest.mark.parametrize(("name", "momentum"), [("sgd", 0), ("sgd", 0.9), ("adamw", 0.9)])


def make_parameters(device="cpu"):
    """One is plain, one channels-last, one a slice, and one gets a gradient that is a broadcast."""
    values = torch.randn(4, 2, 3, 4, 5, generator=torch.Generator().manual_seed(0)).to(device)
    last = values[1].contiguous(memory_format=torch.channels_last)
    return [each.requires_grad_() for each in (values[0], last, values[2, ..., ::2], values[3])]


def loss(parameters):
    plain, last, sliced, summed = parameters
    return (plain * last.flatten().sin().view_as(plain)).sum() + sliced.cos().sum() + summed.sum()


def assert_equals_the_plain_classes(settings, optimizer, parameters, step):
    expected = make_parameters(parameters[0].device)
    for lr in (0.1, 0.03):
        optimizer.reset(lr)
        options = {"weight_decay": settings.weight_decay, "foreach": False}
        if settings.optimizer == "sgd":
            reference = torch.optim.SGD(expected, lr, settings.momentum, **options)
        else:
            reference = torch.optim.AdamW(expected, lr, **options)
        for _ in range(4):
            step()
            reference.zero_grad()
            loss(expected).backward()
            if settings.clip:
                torch.nn.utils.clip_grad_norm_(expected, settings.clip)
            reference.step()
    torch.testing.assert_close(parameters, expected, atol=1e-5, rtol=1e-4)


def make_step(settings, device):
    parameters = make_parameters(device)
    optimizer = Optimizer(parameters, settings)
    return (
        optimizer,
        parameters,
        lambda: optimizer.step(list(torch.autograd.grad(loss(parameters), parameters)), 1),
    )


@pytest.mark.parametrize("clip", [0, 0.5])
@pytest.mark.parametrize("decay", [0, 0.1])
@KINDS
def test_equals_a_new_optimiser_each_round_whatever_the_layout(name, momentum, decay, clip):
    settings = TrainingSettings(optimizer=name, momentum=momentum, weight_decay=decay, clip=clip)
    assert_equals_the_plain_classes(settings, *make_step(settings, "cpu"))


@needs_gpu
@KINDS
def test_a_cuda_graph_of_the_step_follows_each_reset(name, momentum):
    settings = TrainingSettings(optimizer=name, momentum=momentum, weight_decay=0.1, clip=0.5)
    optimizer, parameters, step = make_step(settings, "cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # a warm-up, at the first rate of zero
    with torch.cuda.graph(graph, stream=stream):
        step()
    assert_equals_the_plain_classes(settings, optimizer, parameters, graph.replay)
