"""A site that has been briefed: it runs the stages' tasks, and stores their results."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from fedbeat.federation.job import Job
from fedbeat.federation.message import Message
from fedbeat.federation.protocol import FAILURE, USER_ERROR, Call
from fedbeat.federation.stage import Stage
from fedbeat.federation.tracking.progress import ProgressDisplay
from fedbeat.federation.transport.worker import Worker
from fedbeat.methods.stages.personal import Alone
from fedbeat.runs.revisions import may_get_more_rounds
from fedbeat.sites.consent import object_unless
from fedbeat.sites.site_folder import SiteFolder
from fedbeat.sites.terms import require_trusted
from fedbeat.sites.transport import unpack_task

log = logging.getLogger(__name__)


@dataclass
class SiteWorker:
    """Wraps the `Worker` of a simulation. `allowed` is as for `require_trusted`."""

    job: Job
    worker: Worker
    folder: SiteFolder
    allowed: Collection[str]
    display: ProgressDisplay | None = None

    def run_task(self, order: Message) -> Message:
        call, message = unpack_task(order)
        for task in (call.task, call.before):
            object_unless(not task.startswith("_"), f"{task} is no task.")
        stage = self._find_stage(call.stage)
        if self.display and stage.is_wanted:
            self.display.stages = [stage for stage in self.job.stages if stage.is_wanted]
            self.display.show(stage.name, rounds_done=max(call.round - 1, 0))
        self._catch_up(stage.needs or ())
        reply = self.worker.answer(call, self.folder.name, message)
        if error := reply.scalars.get(FAILURE) or reply.scalars.get(USER_ERROR):
            log.warning("%s failed:\n%s", call.task, error)  # It may quote the data, so stays here.
            return Message(scalars={FAILURE: "its own output has the error."})
        return reply

    def store_result(self, order: Message) -> None:
        """Store a finished stage's model and metrics, as the coordinator has sent them."""
        stage = self._find_stage(order.scalars["stage"])
        self._catch_up([stage.name])
        arguments, allowed = order.scalars["arguments"], set(self.allowed)
        if encoder := self.job.description.encoder:
            # A fine-tuned network names its encoder, which may lie in another folder here.
            network_arguments = (arguments or {}).get("network", {}).get("init_args", {})
            if "pretrained" in network_arguments:
                network_arguments["pretrained"] = encoder.arguments
            allowed.add(encoder.name)
        require_trusted(arguments, allowed)
        details = {**order.scalars["details"], "settings": stage.settings()}
        may_go_on = may_get_more_rounds(details["settings"], self.job.description.has_epsilon)
        last_round = stage.rounds if may_go_on else None
        checkpoint = {"state_dict": order.tensors, "hyper_parameters": arguments}
        checkpoint["target"] = order.scalars.get("target")
        self.folder.save_stage(stage.name, checkpoint, details, last_round)

    def finish(self, order: Message) -> None:
        self.folder.finish(order.scalars["summary"], order.scalars["metrics"], self.job)

    def _find_stage(self, name: str) -> Stage[Any]:
        stages = {stage.name: stage for stage in self.job.stages}
        object_unless(name in stages, "The method has no such stage here.")
        return stages[name]

    def _catch_up(self, finished_stages: Collection[str]) -> None:
        """Carry this site's own network through any of these stages that the site was away for."""
        for stage in map(self._find_stage, finished_stages):
            if isinstance(stage, Alone) and not self.folder.has_state_in(stage.name):
                self._catch_up(stage.needs)
                call = Call(stage.name, "hand_over", stage.rounds + 1, 1)
                self.worker.answer(call, self.folder.name, Message())
