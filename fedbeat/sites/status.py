"""What a party is doing, in a file that `fedbeat status` reads. This module imports no torch."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from fedbeat.errors import UserError, require
from fedbeat.files import write_json

STATUS_FILE = ".status.json"
POLL_SECONDS = 0.5
# A party writes the file at least this often, and counts as silent once it has missed several.
HEARTBEAT_SECONDS, SILENCE_SECONDS = 5, 30
RUNNING, FINISHED, STOPPED, FAILED = "running", "finished", "stopped", "failed"
GONE, SILENT = "gone", "silent"
COORDINATOR = "the coordinator"


@dataclass(frozen=True)
class Presence:
    """Who takes part. Each mapping gives a party's name the Unix time since which that holds.

    Args:
        awaited: The parties that hold the run up: away, or connected and owing a reply.
    """

    connected: Mapping[str, float] = field(default_factory=dict)
    away: Mapping[str, float] = field(default_factory=dict)
    awaited: Mapping[str, float] = field(default_factory=dict)

    def describe_wait(self) -> str:
        """Return a sentence that says whom the run waits for, or an empty text."""
        names = [f"{name}'s reply" if name in self.connected else name for name in self.awaited]
        return f"The run is waiting for {', '.join(names)}." if names else ""


@dataclass
class Activity:
    """A party's present state, which its main thread changes. `stage` is empty before the start."""

    stage: str = ""
    round: int = 0
    stage_since: float = field(default_factory=time.time)
    presence: Presence = field(default_factory=Presence)

    def enter(self, stage: str, round: int = 0) -> None:
        if stage != self.stage:
            self.stage_since = time.time()
        self.stage, self.round = stage, round


@dataclass(frozen=True)
class Status:
    """The content of the file. `since` is when the state began, and `time` when it was written."""

    party: str
    state: str
    since: float
    time: float
    host: str
    pid: int
    activity: Activity
    error: str = ""


@contextmanager
def publish_status(
    run_dir: Path, party: str, activity: Activity, refresh: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Keep the file up to date from a thread, and at last record how the block has ended.

    Args:
        refresh: Is called in that thread before each look at the activity.
    """
    now = time.time()
    status = Status(party, RUNNING, now, now, socket.gethostname(), os.getpid(), activity)
    has_ended = threading.Event()

    def write(**changes: Any) -> None:
        content = asdict(replace(status, time=time.time(), **changes))
        with suppress(UserError):  # A reader on Windows can block one write. The run goes on.
            write_json(run_dir / STATUS_FILE, content, private=True)  # An error may quote data.

    def keep_writing() -> None:
        written, written_at = None, 0.0
        while not has_ended.wait(POLL_SECONDS):
            refresh()
            current = replace(activity)
            if current != written or time.monotonic() > written_at + HEARTBEAT_SECONDS:
                write(activity=current)
                written, written_at = current, time.monotonic()

    run_dir = run_dir.absolute()
    write()
    writer = threading.Thread(target=keep_writing, daemon=True)
    writer.start()
    state, error_text = STOPPED, ""
    try:
        yield
        state = FINISHED
    except Exception as error:
        state, error_text = FAILED, str(error) if isinstance(error, UserError) else repr(error)
        raise
    finally:
        has_ended.set()
        writer.join()
        write(state=state, since=time.time(), error=error_text)


def read_status(run_dir: Path) -> Status:
    """Return the stored status, as gone or silent if its process no longer keeps it up."""
    path = run_dir / STATUS_FILE
    require(path.exists(), f"{run_dir} has no status. Give the --run_dir of a `serve` or a `join`.")
    try:
        content = json.loads(path.read_bytes())
        presence = Presence(**content["activity"].pop("presence"))
        activity = Activity(**content.pop("activity"), presence=presence)
        status = Status(**content, activity=activity)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged. `serve` or `join` writes it anew.") from error
    if status.state != RUNNING:
        return status
    if status.host == socket.gethostname() and not _is_alive(status.pid):
        return replace(status, state=GONE, since=status.time)
    if time.time() > status.time + SILENCE_SECONDS:
        return replace(status, state=SILENT, since=status.time)
    return status


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
