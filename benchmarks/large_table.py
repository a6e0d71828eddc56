"""The default `fit` on 300,000 rows, beside scikit-learn's boosting on the pooled rows.

    python -m benchmarks.large_table

The rival grows 1,000 trees on one thread. Its time is taken where its test loss first reaches
ours or, if it never does, at its last tree. fedbeat runs first, so the peak of memory is its own.
"""

import argparse
import logging
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss
from threadpoolctl import threadpool_limits

import fedbeat as fb
from benchmarks.real.contestants import measured_fit

TEST_ROWS, RIVAL_TREES = 30_000, 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    x, y = make_classification(
        options.rows + TEST_ROWS,
        n_features=30,
        n_informative=15,
        n_clusters_per_class=6,
        random_state=options.seed,
    )
    test_x, train_x = np.split(x.astype(np.float32), [TEST_ROWS])
    test_y, train_y = np.split(y, [TEST_ROWS])

    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "train"), x=train_x, y=train_y)
        data = fb.FederatedData(Path(folder, "train.npz"), clients=5)
        run, costs = measured_fit(fb.Auto(), data, options.seed, Path(folder, "run"))
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        loss = log_loss(test_y, fb.Predictor(run).probabilities(test_x))
    print(
        f"fedbeat: log loss {loss:.4f}, {costs['seconds']:.0f} s, {megabytes:.0f} MB at the peak, "
        f"{costs['round_trips']} round trips, {costs['megabytes_up']:.0f} MB up"
    )

    rival = HistGradientBoostingClassifier(max_iter=RIVAL_TREES, early_stopping=False)
    with threadpool_limits(1):
        began = time.process_time()
        rival.fit(train_x, train_y)
        seconds = time.process_time() - began
        losses = [log_loss(test_y, staged) for staged in rival.staged_predict_proba(test_x)]
    trees = next((count for count, each in enumerate(losses, 1) if each <= loss), RIVAL_TREES)
    rival_seconds = seconds * trees / RIVAL_TREES
    print(f"scikit-learn: log loss {losses[-1]:.4f} and {seconds:.0f} s with all trees")
    print(f"With {trees} trees it has {losses[trees - 1]:.4f}, after {rival_seconds:.0f} s")
    print(f"Ratio of time: {costs['seconds'] / rival_seconds:.2f}")


if __name__ == "__main__":
    main()
