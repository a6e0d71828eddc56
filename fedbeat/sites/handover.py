"""The end of a run: the coordinator sends each site the models and the overall metrics."""

from collections.abc import Iterator
from concurrent.futures import Future

from fedbeat.federation.message import Message
from fedbeat.runs import checkpoints
from fedbeat.runs.folder import RunFolder
from fedbeat.sites.connection.listener import NoReply, Refused, await_reply
from fedbeat.sites.roster import FAREWELL_SECONDS, Roster, send_orders


def hand_over(roster: Roster, folder: RunFolder, names: list[str], timeout: float) -> list[str]:
    """Send the results to these sites, and return the names of those that have stored them."""
    served: list[str] = []
    for _ in range(2):  # The first attempt may only show that a site has restarted.
        unserved = [name for name in names if name not in served]
        are_all_present = roster.wait_for(unserved, len(unserved), timeout)
        served += _send_results(roster, folder, unserved, timeout)
        if not are_all_present:
            break
    return served


def _send_results(roster: Roster, folder: RunFolder, names: list[str], timeout: float) -> list[str]:
    members = [member for member in map(roster.present.get, names) if member]
    for order in _result_orders(folder):
        if not members:
            break
        seconds = FAREWELL_SECONDS if order.scalars["verb"] == "finish" else timeout
        for member, reply in send_orders(dict.fromkeys(members, order)).items():
            if not _is_acknowledged(reply, seconds):
                members.remove(member)
                roster.drop(member)
    return [member.name for member in members]


def _result_orders(folder: RunFolder) -> Iterator[Message]:
    """Yield an order for each finished stage, and then `finish`. None has one site's metrics."""
    run = folder.run
    for stage in (name for name in run.finished if name in folder.stages):
        checkpoint = checkpoints.load(run.checkpoint(stage))
        scalars = {
            "verb": "result",
            "stage": stage,
            "arguments": checkpoint.get("hyper_parameters"),
            "target": checkpoint.get("target"),
            "details": {**run.details(stage), "clients": {}},
        }
        yield Message(checkpoint.get("state_dict", {}), scalars)
    summary = run.summary
    for metrics in summary["stages"].values():
        metrics["clients"] = {}
    rows = [
        {name: value for name, value in row.items() if not name.startswith("client/")}
        for row in run.metrics
    ]
    yield Message(scalars={"verb": "finish", "summary": summary, "metrics": rows})


def _is_acknowledged(reply: Future[bytes], seconds: float) -> bool:
    """Return whether the site sent an empty reply in time. Any other reply is an objection."""
    try:
        return not await_reply(reply, seconds).scalars
    except (NoReply, Refused):
        return False
