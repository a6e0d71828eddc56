"""What secure sums cost: a simulation with them, beside the same one without.

python -m benchmarks.secure [--clients 100 --network SmallCNN]
"""

import argparse
import tempfile
import time
from statistics import fmean

import fedbeat as fb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="fashion_mnist")
    parser.add_argument("--network", default="ResNet18")
    parser.add_argument("--clients", type=int, default=10)
    parser.add_argument("--samples", type=int, default=100, help="Of each client.")
    parser.add_argument("--rounds", type=int, default=2)
    given = parser.parse_args()
    data = fb.FederatedData(
        given.source, clients=given.clients, samples_per_client=given.samples, test_samples=500
    )
    method, found = fb.FedAvg(fb.Plan(given.rounds, optimizer="Adam", lr=0.001)), []
    for privacy in (None, fb.Privacy(secure=True)):
        trainer = fb.FederatedTrainer(
            "cpu",
            1,
            threads=1,
            progress=False,
            evaluate_every=100,
            privacy=privacy,
            callbacks=(clock := Clock()),
        )
        with tempfile.TemporaryDirectory() as folder:
            run = trainer.fit(method, data, given.network, seed=1, run_dir=folder)
            row = run.metrics[0]
            found.append(
                [fmean(clock.rounds[:-1]), row["bytes_up"], row["bytes_down"], run.test_accuracy]
            )
    for name, opened, secure in zip(
        ("CPU seconds", "bytes up", "bytes down", "accuracy"), *found, strict=True
    ):
        print(f"{name}: {opened:,.4g} open, {secure:,.4g} secure, {secure / opened:.3f}×")


class Clock:
    """The processor's time for each round. The last round also scores the test data."""

    def on_stage_start(self, **_: object) -> None:
        self.rounds, self._last = list[float](), time.process_time()

    def on_round_end(self, row: object) -> None:
        self.rounds.append((now := time.process_time()) - self._last)
        self._last = now


if __name__ == "__main__":
    main()
