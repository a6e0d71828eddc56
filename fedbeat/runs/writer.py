"""Writing a round's files while the next round trains."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Writer:
    """Runs one job at a time in the background. A job's error comes out of the next call.

    Attributes:
        waits: Whether `start` returns only once the job is done.
    """

    def __init__(self) -> None:
        self.waits = False
        self._thread = ThreadPoolExecutor(1, "fedbeat-writer")
        self._job: Future[None] | None = None

    def start(self, job: Callable[[], None]) -> None:
        self.wait()
        self._job = self._thread.submit(job)
        if self.waits:
            self.wait()

    def wait(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()
