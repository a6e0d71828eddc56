"""Runs `flower-superlink` or `flower-supernode` until the process that started it is gone."""

import os
import signal
import sys
import threading
import time
from importlib.metadata import entry_points

GRACE_SECONDS = 5


def _end_with_parent() -> None:
    os.read(0, 1)  # Returns when the parent's end of the pipe closes, however the parent ends.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(1, 2)
    os.kill(os.getpid(), signal.SIGTERM)  # A node then signs off, which frees its key at once.
    time.sleep(GRACE_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    sys.argv.pop(0)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    (program,) = entry_points(group="console_scripts", name=sys.argv[0])
    program.load()()
