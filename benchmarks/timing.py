"""Timing pieces of work in turn, each time in a new process."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from operator import attrgetter
from statistics import median

# Does what is not to be timed, such as importing, and returns the work.
Contestant = Callable[[], Callable[[], object]]

cpu, clock = attrgetter("cpu"), attrgetter("clock")


@dataclass(frozen=True)
class Seconds:
    """On the processor, with any workers', and on the clock."""

    cpu: float
    clock: float


def in_turns(contestants: Sequence[Contestant], repeats: int) -> list[Sequence[Seconds]]:
    """Each contestant's times."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        turns = [[fresh.submit(_timed, c).result() for c in contestants] for _ in range(repeats)]
    return list(zip(*turns, strict=True))


def typical(times: Sequence[Seconds], kind: Callable[[Seconds], float]) -> str:
    return f"{median(map(kind, times)):.1f}"


def _timed(contestant: Contestant) -> Seconds:
    work = contestant()
    used, began = sum(os.times()[:4]), time.perf_counter()
    work()
    return Seconds(sum(os.times()[:4]) - used, time.perf_counter() - began)
