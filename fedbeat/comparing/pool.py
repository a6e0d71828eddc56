"""Processes that each train one run at a time, on a GPU or on some cores of their own."""

import os
import traceback
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from pathlib import Path

import loky
import torch

from fedbeat.comparing.schedule import Schedule
from fedbeat.comparing.trial import Trial
from fedbeat.errors import UserError
from fedbeat.federation.transport.devices import cores
from fedbeat.federation.transport.watchdog import follow
from fedbeat.notices import collected


@dataclass(frozen=True)
class Outcome:
    """How a trial ended: the warnings that it gave, and its error if it failed."""

    warnings: list[str] = field(default_factory=list)
    error: str | None = None


def run_all(
    schedule: Schedule, workers: int | None, on_gpus: bool
) -> Iterator[tuple[Trial, Outcome]]:
    """Run the waiting trials, and yield each as it ends. By default all cores or GPUs work."""
    gpus = _visible_gpus() if on_gpus else []
    count = min(workers or len(gpus) or cores(), len(schedule.waiting))
    if count <= 1:
        while taken := schedule.take():
            yield taken[0], _attempt(*taken)
            schedule.running.clear()
        return
    places = [{"CUDA_VISIBLE_DEVICES": gpus[i % len(gpus)]} if gpus else {} for i in range(count)]
    threads = max(1, cores() // count)
    slots = [_Slot({**place, "OMP_NUM_THREADS": str(threads)}) for place in places]
    busy: dict[Future[Outcome], tuple[_Slot, Trial]] = {}
    try:
        while schedule.waiting or busy:
            for slot in set(slots) - {slot for slot, _ in busy.values()}:
                if taken := schedule.take():
                    busy[slot.submit(*taken)] = slot, taken[0]
            # A shared stage may end, and free a waiting trial, while no whole run does.
            for future in wait(busy, timeout=1, return_when=FIRST_COMPLETED).done:
                slot, trial = busy.pop(future)
                schedule.running.remove(trial)
                yield trial, slot.outcome(future)
    finally:
        for slot in slots:
            slot.close()


class _Slot:
    """One worker process. If it is killed, its trial fails and another takes its place."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._executor: loky.ProcessPoolExecutor | None = None

    def submit(self, trial: Trial, donor: Path | None) -> Future[Outcome]:
        self._executor = self._executor or loky.ProcessPoolExecutor(
            1, initializer=follow, initargs=(os.getpid(),), env=self._environment
        )
        return self._executor.submit(_attempt, trial, donor)

    def outcome(self, future: Future[Outcome]) -> Outcome:
        try:
            return future.result()
        except loky.BrokenProcessPool:
            self.close()
            return Outcome(error="Its process died. If memory ran out, use fewer --workers.")

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(kill_workers=True)
            self._executor = None


def _attempt(trial: Trial, donor: Path | None) -> Outcome:
    error = None
    with collected() as warnings:
        try:
            trial.run(donor)
        except UserError as mistake:
            error = str(mistake)
        except Exception:  # A user's method may fail in any way, and the others must go on.
            error = traceback.format_exc()
    return Outcome(warnings, error)


def _visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",") if listed else [str(i) for i in range(torch.cuda.device_count())]
