"""The server of a real federation. It holds no private data."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.federated import FederatedData
from fedbeat.data.loading import load_test
from fedbeat.errors import UserError, require, require_at_least
from fedbeat.federation import checkpoints
from fedbeat.federation.devices import torch_threads
from fedbeat.federation.folder import RunFolder, locked
from fedbeat.federation.job import Job, config_of
from fedbeat.federation.message import Message
from fedbeat.federation.server import Federation
from fedbeat.federation.stage import Method
from fedbeat.federation.trainer import FederatedTrainer
from fedbeat.results.run import Run
from fedbeat.settings import plain
from fedbeat.sites.address import Address
from fedbeat.sites.admission import FILE, Admission
from fedbeat.sites.link import Link, opened
from fedbeat.sites.roster import FAREWELL_SECONDS, Roster
from fedbeat.sites.terms import SIMULATED
from fedbeat.sites.transport import Sites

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

    def __post_init__(self) -> None:
        require_at_least("--sites", self.sites, 1)
        require(0 < self.timeout < 1e8, f"--timeout must be above 0, not {self.timeout}.")
        require(0 < self.max_reply_mb < 1e8, "--max_reply_mb must be above 0.")

    def serve(
        self,
        trainer: FederatedTrainer,
        method: Method,
        data: FederatedData,
        network: Blueprint | None,
        seed: int,
        path: Path,
    ) -> Run:
        """Run every stage that is not finished yet, and hand the model to the sites."""
        name = type(method).__name__
        require(
            not method.simulation_only, f"{name} cannot run between sites: {method.simulation_only}"
        )
        require(trainer.min_replies <= self.sites, "--trainer.min_replies is more than --sites.")
        data = _without_simulation(data)
        config = config_of(method, data, network, seed, trainer.recorded)
        resumed = (path / FILE).exists() and any(path.glob("*/*.ckpt"))
        require(
            (path / FILE).exists() or not (path / "data.json").exists(),
            f"{path} holds a run of another kind. Give a new --run_dir.",
        )
        with ExitStack() as stack:
            stack.enter_context(locked(path))
            most_bytes = int(self.max_reply_mb * 2**20)
            link = stack.enter_context(opened(self.address, self.keys, path / "flower", most_bytes))
            log.info("Waiting at %s for %d sites.", self.address, self.sites)
            admission = Admission(link, config, data, self.sites)
            roster = stack.enter_context(closing(admission.roster))
            admission.restore(path) if resumed else admission.gather()
            try:
                job = _job(method, data, network, config, admission.record)
                folder = RunFolder(path, config, _facts(job, admission.record), job.stages)
                folder.check()
            except UserError as error:
                if not resumed:
                    admission.dismiss(error)
                raise
            admission.open(path)
            folder.open(None, [], {"labels": None, "is_bound": method.is_bound})
            names = list(job.description.sizes)
            tester = trainer.worker(job, path)[0] if job.population.test else None
            sites = Sites(link, roster, names, tester, self.timeout, trainer.min_replies)

            @contextmanager
            def lead(notify: Callable[..., None]) -> Iterator[Federation]:
                federation = trainer.federation(job, folder, sites, notify)
                with torch_threads(trainer.devices.layout(1)[1]):
                    yield replace(federation, is_connected=sites.is_connected)

            if not (folder.run.summary["finished"] and admission.record.get("handed_over")):
                roster.wait_for(names, len(names), self.timeout)
                trainer.conduct(folder, [s for s in job.stages if s.is_wanted], lead)
                roster.wait_for(names, len(names), self.timeout)
                admission.record["handed_over"] = self._hand_over(link, roster, folder.run, names)
                admission.open(path)
        return folder.run

    def _hand_over(self, link: Link, roster: Roster, run: Run, names: list[str]) -> bool:
        """Send each site the finished stages. False if some site is still without them."""
        members = dict(roster.present)
        for stage in run.finished:
            saved = checkpoints.load(run.checkpoint(stage))
            scalars = {"verb": "result", "stage": stage, "arguments": saved.get("hyper_parameters")}
            details = {**run.details(stage), "clients": {}}
            message = Message(saved.get("state_dict", {}), {**scalars, "details": details})
            replies = link.ask({each.node: message for each in members.values()}, self.timeout)
            members = {n: m for n, m in members.items() if _is_taken(replies[m.node])}
        summary = run.summary
        for figures in summary["stages"].values():
            figures["clients"] = {}
        rows = [
            {k: v for k, v in row.items() if not k.startswith("client/")} for row in run.metrics
        ]
        message = Message(scalars={"verb": "finish", "summary": summary, "metrics": rows})
        replies = link.ask({each.node: message for each in members.values()}, FAREWELL_SECONDS)
        missed = [n for n in names if n not in members or not _is_taken(replies[members[n].node])]
        if missed:
            log.warning("To give %s the model, serve and join once more.", " and ".join(missed))
        return not missed


def _is_taken(future: Any) -> bool:
    return future.exception() is None and not future.result().scalars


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
    record: dict[str, Any],
) -> Job:
    description = Description.from_plain(record["description"]).with_encoder_at(data.encoder)
    seed = config["seed_everything"]
    stages = method.stages(description, network and network.with_defaults())
    return Job(seed, config, load_test(data, description, seed), description, stages)


def _facts(job: Job, record: dict[str, Any]) -> dict[str, Any]:
    """The content of `data.json`. The sites' class counts never come here."""
    unknown = {"class_counts": None, "noise_rate": None}
    return {
        "fingerprint": {"data.test": job.population.fingerprint["data.test"]},
        "description": plain(job.description),
        **unknown,
        "clients": dict.fromkeys(record["sites"], unknown),
    }
