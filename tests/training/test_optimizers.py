import pytest
import torch

from muskox.config.settings import TrainingSettings
from muskox.training.client.optimizers import Optimizer


@pytest.mark.parametrize("clip", [0, 0.5])
@pytest.mark.parametrize("decay", [0, 0.1])
@pytest.mark.parametrize(("name", "momentum"), [("sgd", 0), ("sgd", 0.9), ("adamw", 0.9)])
def test_equals_torch_optim_started_afresh_each_round(name, momentum, decay, clip):
    start = torch.randn(2, 5, generator=torch.Generator().manual_seed(0))
    ours, theirs = ([row.clone().requires_grad_() for row in start] for _ in range(2))
    optimizer = Optimizer(
        ours, TrainingSettings(optimizer=name, momentum=momentum, weight_decay=decay, clip=clip)
    )

    def loss(parameters):
        return (parameters[0] * parameters[1].sin()).sum()

    for lr in (0.1, 0.03):
        optimizer.reset(lr)
        if name == "sgd":
            reference = torch.optim.SGD(theirs, lr, momentum, weight_decay=decay)
        else:
            reference = torch.optim.AdamW(theirs, lr, weight_decay=decay)
        for _ in range(4):
            optimizer.step(list(torch.autograd.grad(loss(ours), ours)))
            reference.zero_grad()
            loss(theirs).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(theirs, clip)
            reference.step()
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
