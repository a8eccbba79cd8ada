import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import muskox
from muskox import rng
from tests.support.common import blobs, weights

SHORT = {"rounds": 2, "clients": 2, "evaluation.suite": "none", "device": "cpu"}


class Checkpointed(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.first, self.inner = nn.Conv2d(1, 32, 3), nn.Linear(32, 64)
        self.head = nn.Linear(64, classes)

    def forward(self, x):
        pooled = self.first(x).amax((2, 3))
        return self.head(checkpoint(self.inner, pooled, use_reentrant=False).relu())


class FrozenAndViewed(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.first, self.head = nn.Conv2d(1, 32, 3), nn.Linear(128, classes)
        self.frozen = nn.Conv2d(32, 32, 3, padding=1).requires_grad_(False)

    def forward(self, x):
        maps = nn.functional.adaptive_avg_pool2d(self.frozen(self.first(x)), 2)
        return self.head(maps.view(len(x), -1))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (Checkpointed, {"training.optimizer": "muon", "precision": "int16"}),
        (FrozenAndViewed, {"privacy.epsilon": 8}),
    ],
)
def test_a_users_model_trains_whatever_kernels_its_layers_fit(kind, changes):
    data = blobs(90, channels=1)
    with rng.fork(0):
        model = kind(len({*map(int, data[1])}))
    run = muskox.train(data=data, model=model, out="run", settings=SHORT | changes, progress=False)
    assert not torch.equal(weights(run)["network.head.weight"], model.head.weight)
