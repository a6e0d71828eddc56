"""What secure sums cost: a simulation with them, beside the same one without, and a profile.

python -m benchmarks.secure [--clients 100 --network SmallCNN]
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from statistics import fmean
from typing import Any
from unittest.mock import patch

import fedbeat as fb
from fedbeat.federation.private import encoding, guard
from fedbeat.privacy import fixed_point, masks

PROFILED: dict[str, tuple[Any, str]] = {
    "agreeing on keys": (masks.Party, "agree"),
    "masks, with their keys": (masks.Party, "mask"),
    "masks, the streams alone": (masks, "apply_masks"),
    "checking and weighing replies": (encoding.SumEncoding, "encode"),
    "rounding to integers": (fixed_point.FixedPoint, "encode"),
    "hashing the question": (guard, "_hash_question"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="fashion_mnist")
    parser.add_argument("--network", default="ResNet18")
    parser.add_argument("--clients", type=int, default=10)
    parser.add_argument("--samples", type=int, default=100, help="Of each client.")
    parser.add_argument("--rounds", type=int, default=3, help="At least 3.")
    arguments = parser.parse_args()
    open_figures, _ = measure(arguments, None)
    secure_figures, profiles = measure(arguments, fb.Privacy(secure=True))
    for name, opened in open_figures.items():
        secure = secure_figures[name]
        print(f"{name}: {opened:,.4g} open, {secure:,.4g} secure, {secure / opened:.3f}×")
    for name in PROFILED:
        first, *later = (profile[name] for profile in profiles)
        print(f"CPU seconds for {name}: {first:.2f} in the first round, {fmean(later):.2f} later")


def measure(
    arguments: argparse.Namespace, privacy: fb.Privacy | None
) -> tuple[dict[str, float], list[Counter[str]]]:
    """Return a run's figures, and the profile of each round but the last, which also scores."""
    data = fb.FederatedData(
        arguments.source, clients=arguments.clients, samples_per_client=arguments.samples
    )
    method, clock = fb.FedAvg(fb.Plan(arguments.rounds, optimizer="Adam", lr=0.001)), Clock()
    trainer = fb.FederatedTrainer(
        "cpu", 1, threads=1, progress=False, evaluate_every=100, privacy=privacy, callbacks=clock
    )
    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        for name, (owner, attribute) in PROFILED.items():
            timed = clock.timed(name, getattr(owner, attribute))
            patches.enter_context(patch.object(owner, attribute, timed))
        run = trainer.fit(method, data, arguments.network, seed=1, run_dir=folder)
        row = run.metrics[1]
    first, *later = (profile["all"] for profile in clock.rounds[:-1])
    figures = {"CPU seconds, first round": first, "CPU seconds, later rounds": fmean(later)}
    return figures | {name: row[name] for name in ("bytes_up", "bytes_down")}, clock.rounds[:-1]


class Clock:
    """The processor's time for each round, in all and within the timed functions."""

    def __init__(self) -> None:
        self.rounds: list[Counter[str]] = []
        self._seconds: Any = Counter()

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            start = time.process_time()
            result = function(*arguments)
            self._seconds[name] += time.process_time() - start
            return result

        return run

    def on_stage_start(self, **_: object) -> None:
        self._seconds, self._round_start = Counter(), time.process_time()

    def on_round_end(self, row: object) -> None:
        self._seconds["all"] = time.process_time() - self._round_start
        self.rounds.append(self._seconds)
        self.on_stage_start()


if __name__ == "__main__":
    main()
