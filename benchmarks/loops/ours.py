"""fedbeat's FedAvg, with its progress display, its metrics.csv and a checkpoint every round."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.workloads import BATCH, SGD, Workload
from fedbeat import Averaging, FedAvg, FederatedData, FederatedTrainer, Plan, Server


def run(
    workload: Workload,
    folder: Path,
    mark: Callable[[], None],
    holdout: float | None = None,
    **trainer: Any,
) -> dict[str, Tensor] | None:
    # A callback would make each round wait for its checkpoint, which a plain run does not.
    class Marked(Averaging):
        def round(self, server: Server, state: Any) -> Any:
            mark()
            return super().round(server, state)

        def finish(self, server: Server, state: Any) -> Any:
            mark()
            return super().finish(server, state)

    class MarkedFedAvg(FedAvg):
        def stages(self, *given: Any) -> list[Any]:
            return [Marked(**vars(stage)) for stage in super().stages(*given)]

    share = workload.cohort / workload.clients
    plan = Plan(workload.rounds, batch_size=BATCH, participation=share, **SGD)
    data = FederatedData(folder / "train.npz")
    data = data if holdout is None else replace(data, holdout=holdout)
    loop = FederatedTrainer(workload.device, **trainer)
    done = loop.fit(MarkedFedAvg(plan), data, workload.blueprint, run_dir=folder / "run")
    if not loop.devices.is_first:
        return None
    weights = torch.load(done.checkpoint("train"))["state_dict"]
    shutil.rmtree(done.path)
    return {name.removeprefix("network."): each for name, each in weights.items()}
