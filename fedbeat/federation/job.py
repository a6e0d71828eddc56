"""A run with its data loaded and its stages laid out, before anything is written."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedbeat.blueprint import Blueprint, Buildable
from fedbeat.data.description import Description
from fedbeat.data.description.exchange import describe
from fedbeat.data.options import FederatedData
from fedbeat.data.population import Population
from fedbeat.errors import UserError, require
from fedbeat.federation.client.hooks import check_before_training
from fedbeat.federation.private.coverage import require_covered_data, require_whole_cohort
from fedbeat.federation.private.simulated import describe_simulation, run_key
from fedbeat.federation.stage import Method, Stage, require_private_stages
from fedbeat.federation.warm_start import require_same_target
from fedbeat.privacy.agreement import PrivacyAgreement
from fedbeat.privacy.options import Privacy
from fedbeat.runs.migration import earlier_defaults_in
from fedbeat.runs.run import FORMAT_VERSION, begun_runs
from fedbeat.settings import plain

# The fields of a schema that are measured on the training rows, and how privately that was done.
MEASURED_FIELDS = (
    *("shape", "columns", "withheld", "mean", "deviation", "linear_range", "common_tokens"),
    *("hides_rare_names", "has_fixed_cohort"),
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """Everything that a trainer needs to play a run."""

    seed: int
    config: dict[str, Any]
    population: Population
    description: Description
    stages: Sequence[Stage[Any]]

    @classmethod
    def prepare(
        cls,
        method: Method,
        data: FederatedData,
        network: Buildable | None,
        seed: int,
        trainer: dict[str, Any],
        population: Population,
        description: Description | None = None,
        init_from: str | Path | None = None,
        run_dir: Path | None = None,
        from_run: str | Path | None = None,
    ) -> "Job":
        """Describe the data and lay out the stages. `trainer` holds the options to record.

        A noised description is kept in `run_dir`, so that a run which resumes gets the same one.
        """
        blueprint = None if network is None else Blueprint.of(network).with_defaults()
        config = config_of(method, data, blueprint, seed, trainer, init_from)
        description = description or _describe_data(method, data, config, population, run_dir)
        description = with_stored_schema(description, run_dir, from_run)
        description = replace(description, rules=population.rules)
        description = method.reading(description, blueprint)
        require_same_target(init_from, description)
        stages = stages_of(method, description, blueprint, is_update=bool(init_from))
        return cls(seed, config, population.as_described(description), description, stages)

    @property
    def terms(self) -> PrivacyAgreement | None:
        """The privacy options and the cohort, or None if the run is not private."""
        privacy = Privacy.of(self.config["trainer"].get("privacy"))
        return PrivacyAgreement(privacy, list(self.description.sizes)) if privacy else None

    def facts(self) -> dict[str, Any]:
        """Return the content of `data.json`."""
        return {
            "role": "simulation",
            "fingerprint": self.population.fingerprint,
            "description": plain(self.description),
            **self.population.profile(),
        }


def _describe_data(
    method: Method,
    data: FederatedData,
    config: dict[str, Any],
    population: Population,
    run_dir: Path | None,
) -> Description:
    """Play the exchange that opens a simulation. A resumed run under ε keeps its description."""
    privacy = Privacy.of(config["trainer"].get("privacy"))
    if not privacy:
        return describe(population)
    require_whole_cohort(privacy, method, data)
    if privacy.epsilon:
        require_private_stages(method)
        require_covered_data(data, population)
        for stored_run in begun_runs(run_dir):  # Its releases were planned for its description.
            stored = Description.from_plain(stored_run.data["description"])
            is_same_privacy = Privacy.of(stored_run.config["trainer"]["privacy"]) == privacy
            with suppress(UserError):  # The data lacks a column or has another class.
                fingerprint = population.as_described(stored).fingerprint
                if is_same_privacy and stored_run.data["fingerprint"] == fingerprint:
                    return stored.with_encoder_at(data.encoder)
    terms, run = PrivacyAgreement(privacy, list(population.clients)), run_key(config, population)
    with TemporaryDirectory() as scratch:
        folder = run_dir if run_dir and privacy.epsilon else Path(scratch)
        return describe_simulation(population, terms, folder, run)


def with_stored_schema(description: Description, *run_dirs: str | Path | None) -> Description:
    """Return the description with the schema of the first of these runs that the data can serve.

    That run's weights are for those inputs. If its data was another, its fingerprint will differ.
    """
    for run in begun_runs(*run_dirs):
        stored = Description.from_plain(run.data["description"])
        if stored.columns:
            is_alike = {column.name for column in stored.columns} <= description.columns_read
        else:
            is_alike = not description.columns and list(stored.shape) == list(description.shape)
        if is_alike and stored.kind == description.kind:
            measured = {name: getattr(stored, name) for name in MEASURED_FIELDS}
            has_same_names = list(stored.classes) == list(description.classes)
            if has_same_names and stored.target.kind == description.target.kind:
                measured["outcome"] = stored.outcome  # A number's scale, or the grid of times.
            return replace(description, **measured)
    return description


def with_settled_options(method: Method, run_dir: str | Path | None) -> Method:
    """Return the method as it goes on in a folder where a run may have begun.

    An option that is left open keeps the default that an earlier release gave that run.
    """
    for run in begun_runs(run_dir):
        for name, value in earlier_defaults_in(run.config).items():
            if getattr(method, name, value) is None and is_dataclass(method):
                method = replace(method, **{name: value})
                log.info("%s began with method.%s %s, and keeps that.", run.path, name, value)
    return method


def stages_of(
    method: Method, description: Description, network: Blueprint | None, is_update: bool
) -> list[Stage[Any]]:
    """Return the method's stages: for ε, for an update of an earlier run, or the usual ones."""
    require(
        description.predicts_classes or not method.needs_classes,
        f"{type(method).__name__} needs one class for each row, but the target is "
        f"`{description.target.kind}`. Use --method Auto, or FedAvg for a network. If the labels "
        "are meant as classes, give --data.target classes.",
    )
    if description.hides_sizes:
        name, reason = type(method).__name__, method.simulation_only
        require(not reason, f"{name} cannot run under --trainer.privacy: {reason}")
    if description.has_epsilon:
        require_private_stages(method)
        return method.private_stages(description, network)
    stages = (method.for_update() if is_update else method).stages(description, network)
    modules = [getattr(stage, "module", None) for stage in stages]
    for target in dict.fromkeys(each.target for each in modules if isinstance(each, Blueprint)):
        check_before_training(target, description)
    return stages


def config_of(
    method: Method,
    data: FederatedData,
    network: Blueprint | None,
    seed: int,
    trainer: dict[str, Any],
    init_from: str | Path | None = None,
) -> dict[str, Any]:
    """Return the content of `config.yaml`. The network must have its defaults filled in."""
    options = plain(
        {"method": method, "network": network, "data": data.as_plain(), "trainer": trainer}
    )
    earlier = {"init_from": str(init_from)} if init_from else {}
    return {"format_version": FORMAT_VERSION, "seed_everything": seed, **earlier, **options}
