"""A pool of processes that each train one run at a time, on one GPU or a share of the cores."""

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
from fedbeat.federation.transport.watchdog import exit_with_parent
from fedbeat.notices import capture_warnings


@dataclass(frozen=True)
class Outcome:
    """How a trial ended: the warnings that it logged, and its error if it failed."""

    warnings: list[str] = field(default_factory=list)
    error: str | None = None


def run_trials(
    schedule: Schedule, workers: int | None, on_gpus: bool
) -> Iterator[tuple[Trial, Outcome]]:
    """Run the waiting trials, and yield each trial as it ends.

    By default there is one worker for each GPU, or else for each core.
    """
    gpus = _visible_gpus() if on_gpus else []
    num_workers = min(workers or len(gpus) or cores(), len(schedule.waiting))
    if num_workers <= 1:
        while started := schedule.start_next():
            trial, from_run = started
            yield trial, _run_trial(trial, from_run)
            schedule.running.clear()
        return
    slots = []
    for index in range(num_workers):
        environment = {"OMP_NUM_THREADS": str(max(1, cores() // num_workers))}
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
        slots.append(_Slot(environment))
    busy: dict[Future[Outcome], tuple[_Slot, Trial]] = {}
    try:
        while schedule.waiting or busy:
            idle_slots = set(slots) - {slot for slot, _ in busy.values()}
            for slot in idle_slots:
                if started := schedule.start_next():
                    trial, from_run = started
                    busy[slot.submit(trial, from_run)] = slot, trial
            # Wake every second: a shared stage may end, and free a trial, before any run ends.
            for future in wait(busy, timeout=1, return_when=FIRST_COMPLETED).done:
                slot, trial = busy.pop(future)
                schedule.running.remove(trial)
                yield trial, slot.outcome(future)
    finally:
        for slot in slots:
            slot.close()


class _Slot:
    """One worker process. If it is killed, its trial fails, and the next gets a new process."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._executor: loky.ProcessPoolExecutor | None = None

    def submit(self, trial: Trial, from_run: Path | None) -> Future[Outcome]:
        self._executor = self._executor or loky.ProcessPoolExecutor(
            1, initializer=exit_with_parent, initargs=(os.getpid(),), env=self._environment
        )
        return self._executor.submit(_run_trial, trial, from_run)

    def outcome(self, future: Future[Outcome]) -> Outcome:
        try:
            return future.result()
        except loky.BrokenProcessPool:
            self.close()
            return Outcome(error="The run's process died. If memory ran out, use fewer --workers.")

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(kill_workers=True)
            self._executor = None


def _run_trial(trial: Trial, from_run: Path | None) -> Outcome:
    """Run a trial, and return its warnings and its error instead of showing or raising them."""
    error = None
    with capture_warnings() as warnings:
        try:
            trial.run(from_run)
        except UserError as mistake:
            error = str(mistake)
        except Exception:  # A user's method may fail in any way, and the other runs must go on.
            error = traceback.format_exc()
    return Outcome(warnings, error)


def _visible_gpus() -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",") if visible else [str(i) for i in range(torch.cuda.device_count())]
