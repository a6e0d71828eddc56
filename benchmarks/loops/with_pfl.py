"""pfl's `FederatedAveraging`, on tensors in memory, with no evaluation and no checkpoint."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.internal.ops import pytorch_ops
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn

from benchmarks.workloads import BATCH, SGD, Workload


class Model(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.network(images), labels.long())

    def metrics(self, images: Tensor, labels: Tensor) -> dict[str, Any]:
        return {}


class Marks(TrainingProcessCallback):
    def __init__(self, mark: Callable[[], None]) -> None:
        self.mark = mark

    def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
        self.mark()
        return False, Metrics()


def run(workload: Workload, folder: Path, mark: Callable[[], None]) -> dict[str, Tensor] | None:
    np.random.seed(0)  # All of pfl's processes must draw the same users.
    clients = workload.read(folder)
    module = Model(workload.build(clients[0][0]))

    def dataset(user: int) -> Dataset:
        images, labels = clients[user]
        order = torch.randperm(len(labels))
        return Dataset((images[order], labels[order]), user_id=user)

    sampler = get_user_sampler("minimize_reuse", list(range(len(clients))))
    sizes = {user: len(labels) for user, (_, labels) in enumerate(clients)}
    users = FederatedDataset(dataset, sampler, user_id_to_weight=sizes)
    local = partial(torch.optim.SGD, momentum=SGD["momentum"], fused=True)
    model = PyTorchModel(module, local, torch.optim.SGD(module.parameters(), lr=1.0))
    mark()
    FederatedAveraging().run(
        NNAlgorithmParams(workload.rounds, workload.rounds, workload.cohort, None),
        SimulatedBackend(users, None, [WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=SGD["lr"], local_batch_size=BATCH
        ),
        callbacks=[Marks(mark)],
        send_metrics_to_platform=False,
    )
    return module.network.state_dict() if pytorch_ops.distributed.global_rank == 0 else None
