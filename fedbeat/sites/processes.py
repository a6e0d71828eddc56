"""Starting and stopping Flower's programs, on free ports of the loopback."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from fedbeat.sites.child import GRACE_SECONDS

LOOPBACK = "127.0.0.1"


class Program:
    """`flower-superlink` or `flower-supernode`, with its output in `<folder>/<name>.log`.

    Attributes:
        address: Where its runtime routes listen.
        spoke: Set at each line of its output, and at its end.
        last_lines: The end of that output.
    """

    def __init__(self, name: str, arguments: Sequence[object], folder: Path) -> None:
        with socket.create_server((LOOPBACK, 0)) as probe:
            self._port = probe.getsockname()[1]
        self.address, self.log = f"{LOOPBACK}:{self._port}", folder / f"{name}.log"
        self.spoke, self.last_lines = threading.Event(), deque[str](maxlen=30)
        own = ["--isolation", "process", "--host", LOOPBACK, "--port", self._port]
        folder.mkdir(parents=True, exist_ok=True)
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                Path(__file__).with_name("child.py"),
                name,
                *map(str, [*own, *arguments]),
            ],
            env={**os.environ, "FLWR_HOME": str(folder.absolute()), "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # So that it outlives a kill of ours long enough to sign off.
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        try:
            self._process.wait(2 * GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()

    @property
    def is_running(self) -> bool:
        return self._reader.is_alive()

    def wait_until_listening(self) -> bool:
        """False if it ended first."""
        while self.is_running:
            with socket.socket() as probe:
                if probe.connect_ex((LOOPBACK, self._port)) == 0:
                    return True
            time.sleep(0.1)
        return False

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self.log.open("ab", buffering=0) as log:
            for line in self._process.stdout:
                log.write(line)
                self.last_lines.append(line.decode(errors="replace").rstrip())
                self.spoke.set()
        self.spoke.set()
