"""Ending a worker process with its parent, so that no orphan holds a run's lock."""

import os
import signal
import threading
import time

import psutil


def exit_with_parent(parent: int) -> None:
    """Leave Ctrl-C to the parent process, and exit once that has gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        # Windows keeps reporting the id of a parent that has died.
        while os.getppid() == parent and psutil.pid_exists(parent):
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
