"""Keeping a second process out of a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedbeat.errors import UserError

LOCK = ".lock"


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the folder against other processes. The lock ends with this one, however that ends."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / LOCK).acquire(timeout=0)
    except Timeout as error:
        raise UserError(f"Another process is writing the run {path}.") from error
    except OSError as error:
        raise UserError(f"Cannot use {path} as a run folder: {error.strerror}.") from error
    with lock:
        yield
