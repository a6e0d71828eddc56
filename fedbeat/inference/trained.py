"""The networks that a run handed over."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint, instantiate
from fedbeat.data.description import Description
from fedbeat.data.samples import Samples
from fedbeat.data.source import listed
from fedbeat.errors import UserError, require
from fedbeat.federation.aggregation.options import personal_names
from fedbeat.federation.protocol import Product
from fedbeat.learners.learner import Problem
from fedbeat.networks.tempered import Tempered
from fedbeat.runs import checkpoints
from fedbeat.runs.client_state import FINAL, PrivateState, stages_to_search, with_personal
from fedbeat.runs.run import Run
from fedbeat.targets.target import Target

log = logging.getLogger(__name__)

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
    def target(self) -> Target:
        """The kind of outcome that the run predicts."""
        return Problem.of(self.description).target

    @cached_property
    def stage(self) -> str:
        require(
            self.run.finished,
            f"{self.run.path} has finished no stage. Go on with `fedbeat fit --run_dir`.",
        )
        if (stage := self.last_stage_with("classifier")) is None:
            raise UserError(f"{self.run.path} holds no classifier.")
        return stage

    def last_stage_with(self, product: Product) -> str | None:
        baselines = self.run.summary["yardsticks"]
        for stage in reversed(self.run.finished):
            if stage not in baselines and self.run.details(stage)["hands_over"] == product:
                saved = (self.load(stage, each) for each in (None, *self.clients[:1]))
                if any(map(_has_network, saved)):
                    return stage
        return None

    @cached_property
    def clients(self) -> list[str]:
        """Those whose data the run was trained on here: all, or at a real site only itself."""
        return list(self.run.data["clients"])

    @cached_property
    def is_personal(self) -> bool:
        return not _has_network(self.load(self.stage)) or bool(self._personal_patterns)

    def model(self, stage: str, client: str | None) -> dict[str, Any]:
        """The checkpoint of the module that serves a client, with its personal weights if any."""
        if not _has_network(saved := self.load(stage)):
            return self.load(stage, client)
        if client is None or not self._personal_patterns:
            return saved
        products = {name: self.run.details(name)["hands_over"] for name in self.run.finished}
        stages = stages_to_search(products, stage, products[stage])
        states = [(PrivateState.of(self.run.path, name, client), FINAL) for name in stages]
        names = personal_names(saved["state_dict"], self._personal_patterns)
        return {**saved, "state_dict": with_personal(saved["state_dict"], names, states)}

    @cached_property
    def _personal_patterns(self) -> list[str]:
        return self.run.config["trainer"]["personal"] or []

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
        require(
            not self.is_personal or self.run.data["role"] != "coordinator",
            "Each site has its own weights. Use that site's folder.",
        )
        client = self.clients[0] if client is None and len(self.clients) == 1 else client
        require(
            client in self.clients,
            (f"There is no client '{client}'. " if client else "Each client has its own network. ")
            + f"Choose one with --client: {listed(self.clients, len(self.clients))}.",
        )
        return client if self.is_personal else None

    def network(self, client: str | None = None) -> nn.Module:
        """From prepared inputs to logits, of which the first are those of the clients' classes."""
        network = self._uncalibrated(self.model(self.stage, self.owner(client)))
        return Tempered(network, self.calibration["temperature"]) if self.calibration else network

    @cached_property
    def calibration(self) -> dict[str, float]:
        """The classifier's `temperature` and `doubt`, if a later stage has fitted them."""
        later = self.run.finished[self.run.finished.index(self.stage) :]
        own = (each for each in later if self.run.details(each)["hands_over"] == "calibration")
        return {k: float(v) for each in own for k, v in self.load(each)["state_dict"].items()}

    def _uncalibrated(self, saved: Mapping[str, Any]) -> nn.Module:
        if (module := self._own_module(saved)) is not None:
            module.load_state_dict(saved["state_dict"])
            return module.eval()
        network = instantiate(saved["hyper_parameters"]["network"], nn.Module)
        weights = saved["state_dict"].items()
        prefix = "network."
        network.load_state_dict(
            {k.removeprefix(prefix): v for k, v in weights if k.startswith(prefix)}
        )
        return network.eval()

    def _own_module(self, saved: Mapping[str, Any]) -> nn.Module | None:
        """A user's module, if its logits are not simply those of its network."""
        module = self.run.details(self.stage)["settings"].get("module")
        path = module.get("class_path", "fedbeat.") if isinstance(module, dict) else "fedbeat."
        if path.startswith("fedbeat."):
            return None
        try:
            blueprint = Blueprint(path, **saved["hyper_parameters"])
        except UserError as error:
            if any(not name.startswith("network.") for name in saved["state_dict"]):
                log.warning("%s Its network alone is used, without its other weights.", error)
            return None
        # Only now, since a prediction need not wait for Lightning.
        from fedbeat.modules.classifier import DEFAULT_OPTIMIZER, Classifier

        is_plain = getattr(blueprint.target, "forward", Classifier.forward) is Classifier.forward
        return (
            None
            if is_plain
            else instantiate(blueprint.with_arguments(optimizer=DEFAULT_OPTIMIZER), nn.Module)
        )

    @torch.no_grad()
    def outputs(self, step: Callable[..., Tensor], samples: Samples) -> Tensor:
        """`step(x, *targets)` for all samples, cut to the clients' classes."""
        batches, described = samples.batches(BATCH), self.description
        parts = [step(described.prepare(x), *targets) for x, *targets in batches]
        return torch.cat(parts)[:, : described.num_classes].float()


def _has_network(saved: Mapping[str, Any]) -> bool:
    return "network" in saved.get("hyper_parameters", {})
