"""`export --inputs columns` in ONNX Runtime: its distance from `predict`, and its time for a row.

    python -m benchmarks.export TABLE.csv ...

Both models are fitted on at most `--rows` rows of each table. The distance is
taken on up to 2,000 other rows, or on the same ones if there are no others, and for a number it is
relative to the largest prediction. Each time is the median over single rows, on one thread, with
the input already in the form that is fastest for that model.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor

import fedbeat as fb

CHECKED_ROWS, TIMED_ROWS, TURNS = 2000, 100, 7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--catboost_trees", type=int, default=1000, help="0 leaves CatBoost out.")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    for table in options.tables:
        with tempfile.TemporaryDirectory() as folder:
            figures = measure(table, Path(folder), options.rows, options.catboost_trees)
        print(f"{table}: {figures}", flush=True)


def measure(table: Path, folder: Path, rows: int, catboost_trees: int) -> str:
    """Fit and export a model in this folder, and return its figures."""
    cells = pd.read_csv(table, dtype=str, keep_default_na=False).sample(frac=1, random_state=0)
    train, new = cells[:rows], cells[-CHECKED_ROWS:].drop(columns="client", errors="ignore")
    train.to_csv(folder / "train.csv", index=False)
    new.to_csv(folder / "new.csv", index=False)
    trainer = fb.FederatedTrainer(devices=1, progress=False)
    run = trainer.fit(fb.Auto(), folder / "train.csv", run_dir=folder / "run")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    path = fb.export(run, folder / "model.onnx", inputs="columns")
    session = onnxruntime.InferenceSession(path, settings)
    types = {column.name: column.type for column in session.get_inputs()}
    strings = [name for name in types if types[name] == "tensor(string)"]
    numbers = [name for name in types if name not in strings]

    def features(frame: pd.DataFrame) -> pd.DataFrame:
        return frame[strings].join(
            frame[numbers].apply(pd.to_numeric, errors="coerce").astype(float)
        )

    feed = {name: column.to_numpy() for name, column in features(new).items()}
    names, predictor = [output.name for output in session.get_outputs()], fb.Predictor(run)
    exported = np.column_stack(session.run(None, feed))
    if names == ["probabilities"]:
        expected = predictor.probabilities(folder / "new.csv")
    else:
        expected = pd.DataFrame(predictor(folder / "new.csv"))[names].to_numpy()
    distance = np.abs(exported - expected).max() / max(1, np.abs(expected).max())
    timed = range(min(TIMED_ROWS, len(new)))
    feeds = [{name: column[row : row + 1] for name, column in feed.items()} for row in timed]
    contestants: dict[str, Callable[[int], object]] = {
        "the export": lambda row: session.run(None, feeds[row])
    }
    if catboost_trees and run.target in ("classes", "number"):
        kind = CatBoostClassifier if run.target == "classes" else CatBoostRegressor
        rival = kind(catboost_trees, thread_count=1, verbose=0, allow_writing_files=False)
        labels = train["label"] if run.target == "classes" else train["label"].astype(float)
        rival.fit(features(train), labels, cat_features=strings)
        lists = features(new)[: len(timed)].to_numpy(object).tolist()
        contestants["CatBoost"] = lambda row: rival.predict(lists[row], thread_count=1)
    # They take turns, so that both meet the same load on the machine.
    turns = [[microseconds(call, timed) for call in contestants.values()] for _ in range(TURNS)]
    pairs = zip(contestants, np.median(turns, 0), strict=True)
    times = ", ".join(f"{name} {median:.0f} µs" for name, median in pairs)
    return f"{len(types)} columns, off by {distance:.1e}, {times}"


def microseconds(predict: Callable[[int], object], rows: range) -> float:
    """Return the median time for one of these rows."""
    times = []
    for row in rows:
        began = time.perf_counter()
        predict(row)
        times.append(time.perf_counter() - began)
    return 1e6 * float(np.median(times))


if __name__ == "__main__":
    main()
