"""What a round of JointTransition costs beside one of FedAvg, and what 1,000 classes take.

python -m benchmarks.joint
"""

import resource
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

import fedbeat as fb

REPEATS = 3


def write_random(path: Path, shape: tuple[int, ...], classes: int) -> fb.FederatedData:
    x = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    np.savez(path, x=x, y=np.arange(len(x)) % classes)
    return fb.FederatedData(path, clients=2)


def middle_round(method: fb.Method, data: fb.FederatedData, network: str) -> tuple[float, float]:
    """Its seconds and bytes. Those of a first or last round would hold more than training."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = fb.FederatedTrainer(devices=1, threads=1, progress=False)
        row = trainer.fit(method, data, network, run_dir=folder).metrics[-2]
    return row["seconds"], row["bytes_down"] + row["bytes_up"]


def main() -> None:
    plan, brief = fb.Plan(rounds=3, optimizer="Adam"), fb.Plan(rounds=1, max_steps=1)
    methods = fb.JointTransition(brief, plan), fb.FedAvg(plan)
    with tempfile.TemporaryDirectory() as folder:
        many = write_random(Path(folder, "many.npz"), (10_000, 64), 1000)
        for method in (methods[0], fb.FedBeat(plan, threshold=0, estimate=plan, correct=plan)):
            middle_round(method, many, "MLP")
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            print(f"1,000 classes, peak after {type(method).__name__}: {peak:.1f} GiB")
        images = write_random(Path(folder, "images.npz"), (142, 16, 16, 3), 10)
        pairs = [
            [middle_round(each, images, "ResNet18") for each in methods] for _ in range(REPEATS)
        ]
    for index, name in enumerate(("time", "bytes")):
        ratios = [ours[index] / theirs[index] for ours, theirs in pairs]
        print(f"{name} ÷ FedAvg: {median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
