"""The networks that a run handed over."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedbeat.blueprint import built
from fedbeat.data.description import Description
from fedbeat.data.samples import Samples
from fedbeat.data.source import listed
from fedbeat.errors import UserError, require
from fedbeat.federation import checkpoints
from fedbeat.results.run import Run

BATCH = 128


@dataclass(frozen=True)
class Trained:
    """The classifier of a run's last finished stage that has one, or each client's."""

    run: Run

    @classmethod
    def of(cls, run: Run | str | Path) -> "Trained":
        return cls(run if isinstance(run, Run) else Run(run))

    @cached_property
    def description(self) -> Description:
        return Description.from_plain(self.run.data["description"])

    @cached_property
    def stage(self) -> str:
        summary = self.run.summary
        require(
            self.run.finished,
            f"{self.run.path} has finished no stage. Go on with `fedbeat fit --run_dir`.",
        )
        own = [stage for stage in self.run.finished if stage not in summary["yardsticks"]]
        for stage in reversed(own):
            if any(_is_classifier(self.load(stage, each)) for each in (None, *self.clients[:1])):
                return stage
        raise UserError(f"{self.run.path} holds no classifier.")

    @cached_property
    def clients(self) -> list[str]:
        """Those whose data the run was trained on here: all, or at a real site only itself."""
        return list(self.run.data["clients"])

    @cached_property
    def is_personal(self) -> bool:
        return not _is_classifier(self.load(self.stage))

    def load(self, stage: str, client: str | None = None) -> dict[str, Any]:
        path = self.run.checkpoint(stage, client)
        if not path.exists():
            return {}
        checkpoints.verify(path)
        return checkpoints.load(path)

    def owner(self, client: str | None) -> str | None:
        """Whose network serves that client. None stands for the one that all share."""
        if client is None and not self.is_personal:
            return None
        client = self.clients[0] if client is None and len(self.clients) == 1 else client
        require(
            client in self.clients,
            (f"There is no client '{client}'. " if client else "Each client has its own network. ")
            + f"Choose one with --client: {listed(self.clients, len(self.clients))}.",
        )
        return client if self.is_personal else None

    def network(self, client: str | None = None) -> nn.Module:
        """From prepared inputs to logits, of which the first are those of the clients' classes."""
        saved = self.load(self.stage, self.owner(client))
        network = built(saved["hyper_parameters"]["network"], nn.Module)
        weights = saved["state_dict"].items()
        prefix = "network."
        network.load_state_dict(
            {k.removeprefix(prefix): v for k, v in weights if k.startswith(prefix)}
        )
        return network.eval()

    @torch.no_grad()
    def outputs(self, step: Callable[..., Tensor], samples: Samples) -> Tensor:
        """`step(x, *targets)` for all samples, cut to the clients' classes."""
        batches, described = samples.batches(BATCH), self.description
        parts = [step(described.prepare(x), *targets) for x, *targets in batches]
        return torch.cat(parts)[:, : described.num_classes].float()


def _is_classifier(saved: Mapping[str, Any]) -> bool:
    arguments = saved.get("hyper_parameters", {})
    return "network" in arguments and "head" not in arguments  # An estimator of T has a head.
