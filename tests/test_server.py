import pytest
import torch
from torch import tensor

from muskox import MuskoxError, server
from muskox.core import State, Update
from muskox.objectives.base import Objective


def update(client, examples, mean, batches=0):
    weights = {"running_mean": tensor([mean]), "batches": tensor(batches)}
    return Update(client, examples, weights, {"loss": tensor(1.0)})


def aggregate(*updates):
    return server.aggregate(State(4, updates[0].weights, {}), iter(updates), Objective(None))[0]


def test_buffers_get_the_weighted_mean_and_integers_stay_integers():
    state = aggregate(update(0, 30, 0.0, 2), update(1, 10, 10.0, 9))
    assert state.round == 5
    assert state.weights["running_mean"].tolist() == [2.5]
    assert state.weights["batches"].dtype == torch.int64
    assert state.weights["batches"] == 4


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_diverged_client_is_named(bad):
    with pytest.raises(MuskoxError, match=r"round 5: client 7.*round 4 is kept"):
        aggregate(update(0, 1, 0.0), update(7, 1, bad))
