"""Starting a coordinator and its sites on the loopback, and waiting for them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

SECONDS = 1200


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_together(folder: str | Path, *commands: str) -> None:
    """Each is a command of fedbeat's."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent)}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "fedbeat", *command.split()],
            cwd=folder,
            env=environment,
            stdout=subprocess.DEVNULL,
        )
        for command in commands
    ]
    try:
        if any(each.wait(SECONDS) for each in processes):
            sys.exit("A run failed.")
    finally:
        for each in processes:
            each.kill()
