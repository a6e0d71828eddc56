"""One client's labels swapped at a time, on real data. See docs/results.md.

python -m benchmarks.swapped FOLDER [--min_rows 300] [--trees]  # train and test, with `client`

The two commonest labels are exchanged. Each run is set beside one without that client's rows.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import pandas as pd

import fedbeat as fb

TRAINER = fb.FederatedTrainer("cpu", 1, progress=False, evaluate_every=100)


def measure(train: pd.DataFrame, test: Path, method: fb.Auto, seed: int) -> tuple[str, float]:
    """Return the clients that a run outvotes, and its test AUROC."""
    with tempfile.TemporaryDirectory() as folder:
        train.to_csv(source := Path(folder, "train.csv"), index=False)
        data = fb.FederatedData(source, test)
        run = TRAINER.fit(method, data, seed=seed, run_dir=Path(folder, "run"))
        clients = run.summary["stages"]["blend"]["clients"]
        named = [name for name, figures in clients.items() if "outvoted" in figures]
        return " ".join(named) or "nobody", run.figure("auroc")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--min_rows", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trees", action="store_true")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    train = pd.read_csv(given.folder / "train.csv", dtype=str, keep_default_na=False)
    rest = given.folder / "test.csv", fb.Auto(trees=given.trees), given.seed
    first, second = train.label.value_counts().index[:2]
    swapped = train.label.replace({first: second, second: first})

    print("| Swapped | Rows | Named | AUROC | Without that client |\n|---|--:|---|--:|--:|")
    print("| nobody | | {} | {:.3f} | |".format(*measure(train, *rest)), flush=True)
    for client, rows in train.client.value_counts().items():
        if rows >= given.min_rows:
            is_other = train.client != client
            named, auroc = measure(train.assign(label=train.label.where(is_other, swapped)), *rest)
            _, without = measure(train[is_other], *rest)
            print(f"| {client} | {rows:,} | {named} | {auroc:.3f} | {without:.3f} |", flush=True)


if __name__ == "__main__":
    main()
