"""Write CIFAR-10N as a set for `benchmarks.real`: 10,000 images through a frozen ResNet-18.

python -m benchmarks.real.cifar10n CIFAR10 CIFAR-10_human.pt FOLDER
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import fedbeat as fb
from fedbeat.data.pipeline import load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("human")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--key", default="worse_label")
    given = parser.parse_args()
    data = fb.FederatedData(
        given.source,
        samples_per_client=1000,
        holdout=0,
        noise=fb.Given(given.key, given.human),
        encoder="timm/resnet18.a1_in1k",
        image_size=64,
    )
    population = load(data, seed=1)
    assert population.test is not None
    given.folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("train", population.pooled), ("test", population.test)):
        np.savez(given.folder / name, x=part.inputs.take(part.rows), y=part.labels)
    true = population.source.y[population.pooled.rows]
    pd.DataFrame({"true_label": true}).to_csv(given.folder / "truth.csv", index_label="row")


if __name__ == "__main__":
    main()
