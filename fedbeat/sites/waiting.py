"""Waiting for other threads so that Ctrl-C still works.

On Windows, a thread that waits for a lock, an event or a future sees Ctrl-C only once that wait
has ended. So the main thread waits in short slices.
"""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
SLICE_SECONDS = 0.2


def wait_until_set(event: threading.Event) -> None:
    """Return once the event is set."""
    while not event.wait(SLICE_SECONDS):
        pass


def wait_until_done(future: Future[Any], seconds: float | None = None) -> None:
    """Return once the future is done, or after `seconds`. The future's error is not raised."""
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    while not future.done() and (seconds_left := deadline - time.monotonic()) > 0:
        with suppress(TimeoutError):
            future.exception(min(seconds_left, SLICE_SECONDS))


def call_interruptibly(work: Callable[[], T]) -> T:
    """Call a function that may block for long, and return its result or raise its error."""
    future = in_thread(work)
    wait_until_done(future)
    return future.result()


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Start the work in a thread which, unlike a pool's, never holds up the program's end."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
