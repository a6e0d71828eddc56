"""Loading the trained networks from a run folder."""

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
from fedbeat.errors import UserError, require
from fedbeat.federation.aggregation.options import personal_names
from fedbeat.federation.protocol import Product
from fedbeat.listing import format_list
from fedbeat.networks.tempered import Tempered
from fedbeat.runs import checkpoints
from fedbeat.runs.client_state import FINAL, PrivateState, stages_to_search, with_personal
from fedbeat.runs.run import Run
from fedbeat.targets.kinds import target_from_plain
from fedbeat.targets.target import Target, resize_outputs

log = logging.getLogger(__name__)

BATCH_SIZE = 128


@dataclass(frozen=True)
class TrainedModel:
    """A run's final classifier: one network for all clients, or one network for each."""

    run: Run

    @classmethod
    def of(cls, run: Run | str | Path) -> "TrainedModel":
        return cls(run if isinstance(run, Run) else Run(run))

    @cached_property
    def description(self) -> Description:
        return Description.from_plain(self.run.data["description"])

    @cached_property
    def target(self) -> Target:
        """The kind of outcome that the run predicts, as calibrated on all clients' rows."""
        return self.target_for(None)

    @property
    def width(self) -> int:
        """The number of outputs for a row: the target's W, and any for the error's size."""
        return self.description.target.width + self.description.target.error_outputs

    def target_for(self, client: str | None) -> Target:
        """Return the target as calibrated for a client of this folder, or else for all clients."""
        stages = self.run.finished
        owners = (client, None) if client in self.clients else (None,)
        for stage in reversed(
            [] if self.description.predicts_classes else stages[stages.index(self.stage) :]
        ):
            for owner in owners:
                if stored := self.read_checkpoint(stage, owner).get("target"):
                    return target_from_plain(stored)
        return self.description.target

    @cached_property
    def stage(self) -> str:
        """The name of the last finished stage that produced a classifier."""
        require(
            self.run.finished,
            f"{self.run.path} has finished no stage. Go on with `fedbeat fit --run_dir`.",
        )
        if (stage := self.last_stage_with("classifier")) is None:
            raise UserError(f"{self.run.path} holds no classifier.")
        return stage

    def last_stage_with(self, product: Product) -> str | None:
        """Return the last finished stage, baselines aside, that stored a `product` network."""
        baselines = self.run.summary["yardsticks"]
        for stage in reversed(self.run.finished):
            if stage in baselines or self._product(stage) != product:
                continue
            owners = None, *self.clients[:1]
            if any(_has_network(self.read_checkpoint(stage, owner)) for owner in owners):
                return stage
        return None

    @cached_property
    def clients(self) -> list[str]:
        """The clients of this folder: all of them in a simulation, and only the site at a site."""
        return list(self.run.data["clients"])

    @cached_property
    def is_personal(self) -> bool:
        """Whether some or all of the weights differ from client to client."""
        return not _has_network(self.read_checkpoint(self.stage)) or bool(self._personal_patterns)

    def module_checkpoint(self, stage: str, client: str | None) -> dict[str, Any]:
        """Return the checkpoint of a stage's module, with the client's personal weights if any."""
        shared = self.read_checkpoint(stage)
        if not _has_network(shared):
            return self.read_checkpoint(stage, client)
        if client is None or not self._personal_patterns:
            return shared
        products = {name: self._product(name) for name in self.run.finished}
        stages = stages_to_search(products, stage, products[stage])
        states = [(PrivateState.of(self.run.path, name, client), FINAL) for name in stages]
        names = personal_names(shared["state_dict"], self._personal_patterns)
        return {**shared, "state_dict": with_personal(shared["state_dict"], names, states)}

    def _product(self, stage: str) -> Product:
        return self.run.details(stage)["hands_over"]

    @cached_property
    def _personal_patterns(self) -> list[str]:
        return self.run.config["trainer"]["personal"] or []

    def read_checkpoint(self, stage: str, client: str | None = None) -> dict[str, Any]:
        """Return the server's or a client's checkpoint of a stage, or {} if there is none."""
        path = self.run.checkpoint(stage, client)
        if not path.exists():
            return {}
        checkpoints.verify(path)
        return checkpoints.load(path)

    def owner(self, client: str | None) -> str | None:
        """Check a client's name. Return it if the client has its own network, and else None."""
        if client is None and not self.is_personal:
            return None
        require(
            not self.is_personal or self.run.data["role"] != "coordinator",
            "Each site has its own weights. Use that site's folder.",
        )
        if client is None and len(self.clients) == 1:
            client = self.clients[0]
        cause = f"There is no client '{client}'." if client else "Each client has its own network."
        require(
            client in self.clients,
            f"{cause} Choose one with --client: {format_list(self.clients)}.",
        )
        return client if self.is_personal else None

    def network(self, client: str | None = None) -> nn.Module:
        """Return the calibrated network, from prepared inputs to logits.

        The first C logits are those of the clients' classes. Public data may add further classes.
        """
        checkpoint = self.module_checkpoint(self.stage, self.owner(client))
        network = self._build_network(checkpoint)
        return Tempered(network, self.calibration["temperature"]) if self.calibration else network

    @cached_property
    def calibration(self) -> dict[str, float]:
        """The classifier's `temperature` and `doubt`, if a later stage has fitted them."""
        stages = self.run.finished
        values: dict[str, Tensor] = {}
        for stage in stages[stages.index(self.stage) :]:
            if self._product(stage) == "calibration":
                values |= self.read_checkpoint(stage)["state_dict"]
        return {name: float(value) for name, value in values.items()}

    def _build_network(self, checkpoint: Mapping[str, Any]) -> nn.Module:
        if (module := self._build_custom_module(checkpoint)) is not None:
            module.load_state_dict(checkpoint["state_dict"])
            return module.eval()
        network = instantiate(checkpoint["hyper_parameters"]["network"], nn.Module)
        weights = {
            name.removeprefix("network."): weight
            for name, weight in checkpoint["state_dict"].items()
            if name.startswith("network.")
        }
        network.load_state_dict(weights)
        return network.eval()

    def _build_custom_module(self, checkpoint: Mapping[str, Any]) -> nn.Module | None:
        """Return the user's own module if it overrides `forward`, and else None."""
        module = self.run.details(self.stage)["settings"].get("module")
        class_path = module.get("class_path") if isinstance(module, dict) else None
        if class_path is None or class_path.startswith("fedbeat."):
            return None
        try:
            blueprint = Blueprint(class_path, **checkpoint["hyper_parameters"])
        except UserError as error:
            if any(not name.startswith("network.") for name in checkpoint["state_dict"]):
                log.warning("%s Its network alone is used, without its other weights.", error)
            return None
        # This import is late because Lightning is slow to load, and most predictions need none.
        from fedbeat.modules.classifier import DEFAULT_OPTIMIZER, Classifier

        if getattr(blueprint.target, "forward", Classifier.forward) is Classifier.forward:
            return None
        blueprint.init_args.pop("optimizer", None)  # Its class need not be installed here.
        return instantiate(blueprint.with_arguments(optimizer=DEFAULT_OPTIMIZER), nn.Module)

    @torch.no_grad()
    def apply(self, function: Callable[..., Tensor], samples: Samples) -> Tensor:
        """Return `function(prepared inputs, *targets)` for all samples, [N, `width`]."""
        outputs = [
            function(self.description.prepare(inputs), *targets)
            for inputs, *targets in samples.batches(BATCH_SIZE)
        ]
        return resize_outputs(torch.cat(outputs), self.width).float()


def _has_network(checkpoint: Mapping[str, Any]) -> bool:
    return "network" in checkpoint.get("hyper_parameters", {})
