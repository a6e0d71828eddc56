"""Commands in processes that are forked from one which has imported torch already.

Importing takes most of a party's time. The tests of the guide start the real program instead.
"""

import multiprocessing
import os
import signal
import sys

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "torchvision", "lightning", "sklearn.datasets"])


class Fork:
    """Runs a command of fedbeat's in a session of its own. It is used like a `Popen`."""

    def __init__(self, *arguments):
        reader, writer = CONTEXT.Pipe(duplex=False)
        self._process = CONTEXT.Process(target=_run, args=(writer, dict(os.environ), arguments))
        with reader, writer:
            self._process.start()
            self.stdout = os.fdopen(os.dup(reader.fileno()))
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.returncode

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)


def _run(output, environment, arguments):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", buffering=1) for descriptor in (1, 2))
    from fedbeat.cli.main import main
    from fedbeat.federation.tracking import progress

    progress.FIRST_PAUSE = 0  # Tests wait for the line of a certain round.
    main(list(map(str, arguments)))
