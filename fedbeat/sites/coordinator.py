"""The server of a real federation. It holds no private data."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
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
from fedbeat.federation.earlier import require_earlier_run
from fedbeat.federation.exchanges import Federation
from fedbeat.federation.job import Job, config_of, stages_of
from fedbeat.federation.launching import create_federation, launch, run_stages
from fedbeat.federation.message import Message
from fedbeat.federation.private.coverage import (
    as_covered,
    require_every_reply,
    require_whole_cohort,
)
from fedbeat.federation.protocol import TooFewReplies
from fedbeat.federation.stage import Method, require_private_stages
from fedbeat.federation.trainer import StageTrainer
from fedbeat.federation.transport.devices import torch_threads
from fedbeat.runs import checkpoints
from fedbeat.runs.folder import RunFolder
from fedbeat.runs.lock import locked
from fedbeat.runs.run import Run
from fedbeat.runs.sameness import require_same_run
from fedbeat.settings import plain
from fedbeat.sites.address import Address
from fedbeat.sites.admission import FILE, Admission
from fedbeat.sites.link import Refused, Silence, awaited, listening
from fedbeat.sites.roster import FAREWELL_SECONDS, dismiss
from fedbeat.sites.terms import SIMULATED
from fedbeat.sites.transport import Sites
from fedbeat.sites.wire import to_bytes

log = logging.getLogger(__name__)

AT_SITES = "<sites>"


@dataclass(frozen=True)
class Coordinator:
    """Where to listen, and how much to put up with. See `fedbeat serve --help`."""

    address: Address
    sites: int
    keys: Path | None
    timeout: float
    max_reply_mb: float
    listen: Callable[..., AbstractContextManager[None]] = listening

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
        path: Path,
        init_from: str | None = None,
    ) -> Run:
        """Run every stage that is not finished yet, and hand the model to the sites."""
        name = type(method).__name__
        require(
            not method.simulation_only, f"{name} cannot run between sites: {method.simulation_only}"
        )
        require(trainer.min_replies <= self.sites, "--trainer.min_replies is more than --sites.")
        privacy = trainer.privacy
        data = _without_simulation(data)
        data = as_covered(data, privacy, {"init_from": init_from})
        if privacy:
            privacy.require_sites(self.sites)
            require_whole_cohort(privacy, method, data)
            require_every_reply(privacy, trainer.min_replies, self.sites)
            if privacy.epsilon:
                require_private_stages(method)
        require_earlier_run(init_from, path)
        network = network and network.with_defaults()
        config = config_of(method, data, network, seed, trainer.recorded, init_from)
        resumed = (path / FILE).exists() and any(path.glob("*/*.ckpt"))
        require(
            (path / FILE).exists() or not (path / "data.json").exists(),
            f"{path} holds a run of another kind. Give a new --run_dir.",
        )
        with ExitStack() as stack:
            stack.enter_context(locked(path))
            most_bytes = int(self.max_reply_mb * 2**20)
            admission = Admission(_for_sites(config, trainer), data, self.sites, not resumed)
            roster = admission.roster
            stack.enter_context(self.listen(self.address, self.keys, most_bytes, roster.greet))
            log.info("Waiting at %s for %d sites.", self.address, self.sites)
            prepare = partial(_job, method, data, network, config, trainer)
            admission.restore(path) if resumed else admission.gather(prepare)
            job, names = prepare(admission.record), list(admission.record["sites"])
            folder = RunFolder(path, config, _facts(job, admission.record), job.stages)
            require_same_run(folder)
            admission.open(path)
            tester = launch(trainer, job, path)[0] if job.population.test else None
            sites = Sites(roster, names, tester, self.timeout)
            if not folder.is_complete():
                roster.wait_for(names, len(names), self.timeout)
                folder.open(None, [], {"labels": None, "is_bound": method.is_bound})
                with torch_threads(trainer.devices.layout(1)[1]):
                    _train(trainer, job, folder, sites)
            served = admission.record["served"]
            for _ in range(2):  # A site may turn out to have restarted.
                rest = [name for name in names if name not in served]
                all_came = roster.wait_for(rest, len(rest), self.timeout)
                served += _hand_over(sites, folder, rest)
                if not all_came:
                    break
            admission.open(path)
        if missed := [name for name in names if name not in served]:
            log.warning("To give %s the model, serve and join once more.", " and ".join(missed))
        return Run(path)


def _train(trainer: StageTrainer, job: Job, folder: RunFolder, sites: Sites) -> None:
    """Run the stages. An error sends the sites away, unless resuming needs only an absent one."""
    wanted = [stage for stage in job.stages if stage.is_wanted]
    try:
        run_stages(trainer, folder, wanted, partial(_lead, trainer, job, folder, sites))
    except UserError as error:
        if not (isinstance(error, TooFewReplies) and sites.absent_clients()):
            nodes = [member.node for member in dict(sites.roster.present).values()]
            dismiss(nodes, f"The coordinator stopped: {error}")
        raise


@contextmanager
def _lead(
    trainer: StageTrainer,
    job: Job,
    folder: RunFolder,
    sites: Sites,
    notify: Callable[..., None],
) -> Iterator[Federation]:
    federation = create_federation(trainer, job, folder, sites, notify)
    yield replace(federation, attendance=sites)


def _hand_over(sites: Sites, folder: RunFolder, names: list[str]) -> list[str]:
    """Send the finished stages to those of these sites that are there. Returns who has them."""
    members = [member for name in names if (member := sites.roster.present.get(name))]
    for message in _results(folder):
        if not members:
            break
        seconds = FAREWELL_SECONDS if "summary" in message.scalars else sites.seconds
        content = to_bytes(message)
        replies = {member: member.node.ask(content) for member in members}
        for member in [each for each in members if not _is_taken(replies[each], seconds)]:
            members.remove(member)
            sites.roster.drop(member)
    return [member.name for member in members]


def _results(folder: RunFolder) -> Iterator[Message]:
    """The models and the metrics over all sites, without any single site's."""
    run = folder.run
    for stage in (name for name in run.finished if name in folder.stages):
        saved = checkpoints.load(run.checkpoint(stage))
        scalars = {"verb": "result", "stage": stage, "arguments": saved.get("hyper_parameters")}
        details = {**run.details(stage), "clients": {}}
        yield Message(saved.get("state_dict", {}), {**scalars, "details": details})
    summary = run.summary
    for metrics in summary["stages"].values():
        metrics["clients"] = {}
    rows = [{k: v for k, v in row.items() if not k.startswith("client/")} for row in run.metrics]
    yield Message(scalars={"verb": "finish", "summary": summary, "metrics": rows})


def _is_taken(reply: Future[bytes], seconds: float) -> bool:
    try:
        return not awaited(reply, seconds).scalars
    except (Silence, Refused):
        return False


def _for_sites(config: dict[str, Any], trainer: StageTrainer) -> dict[str, Any]:
    """A site need not have, or trust, a step that acts on the server alone."""
    steps = Aggregation.of(trainer).steps_with("on_client")
    return {**config, "trainer": {**config["trainer"], "steps": plain(steps)}}


def _without_simulation(data: FederatedData) -> FederatedData:
    """So that a config which was tuned in simulation serves as it is."""
    given = [name for name in SIMULATED if getattr(data, name)]
    if given:
        log.info("Only a simulation uses data.%s.", ", data.".join(given))
    blank = FederatedData(AT_SITES)
    own = (*SIMULATED, "source", "clients", "availability", "corrections")
    return replace(data, **{name: getattr(blank, name) for name in own})


def _job(
    method: Method,
    data: FederatedData,
    network: Blueprint | None,
    config: dict[str, Any],
    trainer: StageTrainer,
    record: dict[str, Any],
) -> Job:
    description = Description.from_plain(record["description"]).with_encoder_at(data.encoder)
    description = replace(description, rules=ReadingRules.of(data, description.rules))
    description, seed = method.reading(description, network), config["seed_everything"]
    stages = stages_of(method, description, network, is_update="init_from" in config)
    population = load_test(data, description, seed, trainer.fabric.device)
    return Job(seed, config, population, description, stages)


def _facts(job: Job, record: dict[str, Any]) -> dict[str, Any]:
    """The content of `data.json`. The sites' class counts never come here."""
    unknown = {"class_counts": None, "noise_rate": None}
    return {
        "role": "coordinator",
        "fingerprint": {"data.test": job.population.fingerprint["data.test"]},
        "description": plain(job.description),
        **unknown,
        "clients": dict.fromkeys(record["sites"], unknown),
    }
