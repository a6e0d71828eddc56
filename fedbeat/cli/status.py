"""`fedbeat status`."""

import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from fedbeat.cli import command as exit_status
from fedbeat.cli.command import make_parser
from fedbeat.sites.status import (
    FAILED,
    FINISHED,
    GONE,
    RUNNING,
    SILENT,
    STOPPED,
    Status,
    read_status,
)

HEADLINES = {
    RUNNING: "{party} is running since {since}, as process {pid} on {host}.",
    FINISHED: "{party} finished at {since}.",
    STOPPED: "{party} was stopped at {since}. The same command resumes the run.",
    FAILED: "{party} ended at {since} with an error: {error}",
    GONE: "{party} is gone, and was last seen at {since}. The same command resumes the run.",
    SILENT: "{party} has been silent since {since}: process {pid} on {host} is frozen or gone.",
}


def main(command: str, arguments: list[str]) -> None:
    parser = make_parser(command, epilog="The exit status is 1 unless it runs or has finished.")
    parser.add_argument("run", metavar="RUN", type=Path, help="The --run_dir of `serve` or `join`.")
    status = read_status(parser.parse_args(arguments).run)
    print(*describe_status(status), sep="\n")
    if status.state not in (RUNNING, FINISHED):
        sys.exit(exit_status.FAILED)


def describe_status(status: Status) -> Iterator[str]:
    """Yield the lines to print. Who is connected is known only while the party runs."""
    yield HEADLINES[status.state].format_map({**vars(status), "since": _format_time(status.since)})
    if status.state == FINISHED:
        return
    activity, presence = status.activity, status.activity.presence
    stage = activity.stage or "not begun"
    if activity.round:
        stage += f" (round {activity.round})"
    if status.state != RUNNING:
        yield f"Last stage: {stage}"
        return
    yield f"Stage: {stage}, since {_format_time(activity.stage_since)}"
    groups = {
        "Connected": presence.connected,
        "Away": presence.away,
        "Waiting for": presence.awaited,
    }
    for title, since_by_party in groups.items():
        if since_by_party:
            yield f"{title}:"
            width = max(map(len, since_by_party))
            for party, since in since_by_party.items():
                yield f"  {party:<{width}}  since {_format_time(since)}"


def _format_time(moment: float) -> str:
    elapsed = timedelta(seconds=max(0, round(time.time() - moment)))
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(moment))} ({elapsed} ago)"
