"""pfl-research's own simulator, given the plain loop's step."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from pfl.stats import MappedVectorStatistics
from torch import Tensor, nn

from benchmarks.contenders import networks
from benchmarks.contenders.fatcc import FatCC
from benchmarks.work import Tensors, Work


def train(work: Work, on_round: Callable[[], None]) -> Tensors:
    network, shards = networks.build(work), work.shards()
    fatcc = FatCC(work, network.feature_count)

    def shuffled(client: int) -> Dataset:
        x, y = shards[client]
        order = torch.randperm(len(x), device=x.device)
        return Dataset((x[order], y[order]), user_id=str(client))

    clients = FederatedDataset(
        shuffled,
        get_user_sampler("minimize_reuse", list(range(len(shards)))),
        # With these, pfl evens out the load between its processes.
        user_id_to_weight=dict(enumerate(work.shard_sizes)),
    )
    _Algorithm(fatcc).run(
        NNAlgorithmParams(
            central_num_iterations=work.rounds,
            evaluation_frequency=work.rounds,
            train_cohort_size=len(shards),
            val_cohort_size=None,
        ),
        SimulatedBackend(training_data=clients, val_data=None),
        _Model(_Module(network, fatcc)),
        NNTrainHyperParams(
            local_batch_size=work.batch_size, local_num_epochs=1, local_learning_rate=work.lr
        ),
        callbacks=[_AfterRound(on_round)],
        send_metrics_to_platform=False,
    )
    return network.state_dict()


class _Module(nn.Module):
    def __init__(self, network: nn.Module, fatcc: FatCC) -> None:
        super().__init__()
        self.network, self._fatcc = network, fatcc

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return self._fatcc.loss(self.network, x, y)

    def metrics(self, x: Tensor, y: Tensor) -> dict[str, Any]:
        raise AssertionError("pfl ran an evaluation pass, which the other contenders do not.")


class _Model(PyTorchModel):
    """Averages BatchNorm's statistics too. pfl alone would pass them from client to client."""

    def __init__(self, module: nn.Module) -> None:
        tensors = module.state_dict(keep_vars=True)
        self._averaged = {name: t for name, t in tensors.items() if t.is_floating_point()}
        # A server step of 1 along the mean difference is FedAvg.
        super().__init__(module, torch.optim.SGD, torch.optim.SGD(self._averaged.values(), lr=1))

    @property
    def variable_map(self) -> Tensors:
        return self._averaged


class _Algorithm(FederatedAveraging):
    """Weights by example count, carries the class means, and never evaluates."""

    def __init__(self, fatcc: FatCC) -> None:
        super().__init__()
        self._fatcc = fatcc

    def get_next_central_contexts(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Metrics]:
        # No evaluation_frequency spares the first round.
        contexts, model, metrics = super().get_next_central_contexts(*args, **kwargs)
        if contexts is not None:
            contexts = tuple(replace(context, do_evaluation=False) for context in contexts)
        return contexts, model, metrics

    def train_one_user(
        self, initial_model_state: Any, model: _Model, user_dataset: Dataset, central_context: Any
    ) -> tuple[MappedVectorStatistics, Metrics]:
        statistics, metrics = super().train_one_user(
            initial_model_state, model, user_dataset, central_context
        )
        # Before the class means join, since a prototype is an unweighted mean.
        statistics.reweight(len(user_dataset))
        statistics["means"], statistics["present"] = self._fatcc.end_client()
        return statistics, metrics

    def process_aggregated_statistics(
        self,
        central_context: Any,
        aggregate_metrics: Metrics,
        model: _Model,
        statistics: MappedVectorStatistics,
    ) -> tuple[_Model, Metrics]:
        self._fatcc.end_round(statistics.pop("means")[0], statistics.pop("present")[0])
        return super().process_aggregated_statistics(
            central_context, aggregate_metrics, model, statistics
        )


class _AfterRound(TrainingProcessCallback):
    def __init__(self, on_round: Callable[[], None]) -> None:
        self._on_round = on_round

    def after_central_iteration(self, *args: Any, **kwargs: Any) -> tuple[bool, Metrics]:
        self._on_round()
        return False, Metrics()
