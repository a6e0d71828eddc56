"""The server of a real federation. It holds no private data."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.options import FederatedData
from fedbeat.data.pipeline import load_test
from fedbeat.data.rules import ReadingRules
from fedbeat.errors import UserError, require, require_at_least
from fedbeat.federation.aggregation.options import Aggregation
from fedbeat.federation.exchanges import Federation
from fedbeat.federation.job import Job, config_of, stages_of, with_settled_options
from fedbeat.federation.launching import create_federation, launch, run_stages
from fedbeat.federation.private.coverage import (
    require_every_reply,
    require_whole_cohort,
    restrict_for_privacy,
)
from fedbeat.federation.protocol import TooFewReplies
from fedbeat.federation.stage import Method, require_private_stages
from fedbeat.federation.trainer import StageTrainer
from fedbeat.federation.transport.devices import torch_threads
from fedbeat.federation.warm_start import require_earlier_run, require_same_target
from fedbeat.notices import Serious
from fedbeat.runs.compatibility import require_same_run
from fedbeat.runs.folder import RunFolder
from fedbeat.runs.lock import locked
from fedbeat.runs.revisions import apply_revisions, revisions_of
from fedbeat.runs.run import Run
from fedbeat.settings import plain
from fedbeat.sites.address import Address
from fedbeat.sites.admission import AGREEMENT_FILE, Admission
from fedbeat.sites.connection.listener import listen_for_sites
from fedbeat.sites.handover import hand_over
from fedbeat.sites.keys import load_public_keys
from fedbeat.sites.roster import dismiss
from fedbeat.sites.status import publish_status
from fedbeat.sites.transport import SiteTransport

log = logging.getLogger(__name__)

# The coordinator's `data.source`, which is never read.
SOURCE_AT_SITES = "<sites>"
SIMULATION_OPTIONS = ("noise", "split", "samples_per_client", "test_share", "public_share")


@dataclass(frozen=True)
class Coordinator:
    """Runs a method between sites. `fedbeat serve --help` explains the fields."""

    address: Address
    sites: int
    keys: Path | None
    timeout: float
    max_reply_mb: float
    listen: Callable[..., AbstractContextManager[None]] = listen_for_sites

    def __post_init__(self) -> None:
        require_at_least("--sites", self.sites, 1)
        require(0 < self.timeout < 1e8, f"--timeout must be above 0, not {self.timeout}.")
        require(0 < self.max_reply_mb < 1e8, "--max_reply_mb must be above 0.")

    def serve(
        self,
        trainer: StageTrainer,
        method: Method,
        data: FederatedData,
        network: Blueprint | None,
        seed: int,
        run_dir: Path,
        init_from: str | None = None,
    ) -> Run:
        """Run every stage that is not finished yet, and hand the model to the sites."""
        method = with_settled_options(method, run_dir)
        data = self._check_options(trainer, method, method.data_options(data), init_from)
        require_earlier_run(init_from, run_dir)
        network = network and network.with_defaults()
        config = config_of(method, data, network, seed, trainer.recorded, init_from)
        has_agreement = (run_dir / AGREEMENT_FILE).exists()
        require(
            has_agreement or not (run_dir / "data.json").exists(),
            f"{run_dir} holds a run of another kind. Give a new --run_dir.",
        )
        is_new_run = not (has_agreement and any(run_dir.glob("*/*.ckpt")))
        admission = Admission(_config_for_sites(config, trainer), data, self.sites, is_new_run)
        roster, max_bytes = admission.roster, int(self.max_reply_mb * 2**20)
        make_job = partial(_make_job, method, data, network, config, trainer)

        board = roster.board
        board.expect(list(load_public_keys(self.keys)) if self.keys else [], self.sites)
        if not is_new_run:
            admission.restore(run_dir)  # Before any site is greeted, which tells it the run's id.

        with (
            locked(run_dir),
            publish_status(run_dir, "The coordinator", board.activity, board.refresh),
            self.listen(self.address, self.keys, max_bytes, roster.greet),
        ):
            log.info("Waiting at %s for %d sites.", self.address, self.sites)
            if is_new_run:
                admission.negotiate(check=make_job)
            job = make_job(admission.agreement)
            names = list(admission.agreement["sites"])
            board.expect(names, self.sites)
            folder = RunFolder(run_dir, config, _data_facts(job, names), job.stages)
            apply_revisions(run_dir)
            if revision := require_same_run(folder, may_revise=True):
                apply_revisions(run_dir, revision)
            admission.announce(revisions_of(run_dir))
            admission.commit(run_dir)

            tester = launch(trainer, job, run_dir)[0] if job.population.test else None
            if not folder.is_complete():
                roster.wait_for(names, len(names), self.timeout)
                folder.open(None, [], {"labels": None, "is_bound": method.is_bound})
                transport = SiteTransport(roster, names, tester, self.timeout)
                transport.keyed_connections = admission.keyed_connections
                with torch_threads(trainer.devices.layout(1)[1]):
                    _train(trainer, job, folder, transport)

            board.activity.enter("(handover)")
            served = admission.agreement["served"]
            unserved = [name for name in names if name not in served]
            served += hand_over(roster, folder, unserved, self.timeout)
            admission.commit(run_dir)
        if missed := [name for name in names if name not in served]:
            log.warning(
                Serious("To give %s the model, serve and join once more."), " and ".join(missed)
            )
        return Run(run_dir)

    def _check_options(
        self, trainer: StageTrainer, method: Method, data: FederatedData, init_from: str | None
    ) -> FederatedData:
        """Refuse what cannot run between sites, and return the data options that apply there."""
        require(
            not method.simulation_only,
            f"{type(method).__name__} cannot run between sites: {method.simulation_only}",
        )
        require(trainer.min_replies <= self.sites, "--trainer.min_replies is more than --sites.")
        privacy = trainer.privacy
        data = restrict_for_privacy(_without_simulation(data), privacy, {"init_from": init_from})
        if privacy:
            privacy.require_sites(self.sites)
            require_whole_cohort(privacy, method, data)
            require_every_reply(privacy, trainer.min_replies, self.sites)
            privacy.warn_of_two_sites(self.sites)
            if privacy.epsilon:
                require_private_stages(method)
        return data


def _train(trainer: StageTrainer, job: Job, folder: RunFolder, transport: SiteTransport) -> None:
    """Run the stages. An error dismisses the sites, unless resuming needs only an absent site."""

    @contextmanager
    def open_federation(notify: Callable[..., None]) -> Iterator[Federation]:
        federation = create_federation(trainer, job, folder, transport, notify)
        yield replace(federation, attendance=transport)

    stages = [stage for stage in job.stages if stage.is_wanted]
    try:
        run_stages(trainer, folder, stages, open_federation)
    except UserError as error:
        if not (isinstance(error, TooFewReplies) and transport.absent_clients()):
            members = transport.roster.present.copy().values()  # Other threads change the dict.
            dismiss([member.connection for member in members], f"The coordinator stopped: {error}")
        raise


def _config_for_sites(config: dict[str, Any], trainer: StageTrainer) -> dict[str, Any]:
    """Leave out the steps that act on the server alone: a site need not have or trust them."""
    steps = Aggregation.of(trainer).steps_with("on_client")
    return {**config, "trainer": {**config["trainer"], "steps": plain(steps)}}


def _without_simulation(data: FederatedData) -> FederatedData:
    """Reset the options of a simulation, so that a config which was tuned there serves as it is."""
    if ignored := [name for name in SIMULATION_OPTIONS if getattr(data, name)]:
        log.info("Only a simulation uses data.%s.", ", data.".join(ignored))
    defaults = FederatedData(SOURCE_AT_SITES)
    names = (*SIMULATION_OPTIONS, "source", "clients", "availability", "corrections")
    return replace(data, **{name: getattr(defaults, name) for name in names})


def _make_job(
    method: Method,
    data: FederatedData,
    network: Blueprint | None,
    config: dict[str, Any],
    trainer: StageTrainer,
    agreement: dict[str, Any],
) -> Job:
    seed = config["seed_everything"]
    description = Description.from_plain(agreement["description"]).with_encoder_at(data.encoder)
    description = replace(description, rules=ReadingRules.of(data, description.rules))
    description = method.reading(description, network)
    require_same_target(config.get("init_from"), description)
    stages = stages_of(method, description, network, is_update="init_from" in config)
    population = load_test(data, description, seed, trainer.fabric.device)
    return Job(seed, config, population, description, stages)


def _data_facts(job: Job, site_names: list[str]) -> dict[str, Any]:
    """Return the content of `data.json`, without class counts, which stay at the sites."""
    unknown = {"class_counts": None, "noise_rate": None}
    return {
        "role": "coordinator",
        "fingerprint": {"data.test": job.population.fingerprint["data.test"]},
        "description": plain(job.description),
        **unknown,
        "clients": dict.fromkeys(site_names, unknown),
    }
