"""Run the benchmarks in turn, and print Markdown tables of medians and of ratios."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from statistics import median

from benchmarks.measuring import Measurement, Setup, measure
from benchmarks.tables import print_table, ratio
from benchmarks.workloads import WORKLOADS, Workload

CORES = len(os.sched_getaffinity(0))
# The other loops hold nothing out, and so score nothing.
NO_HOLDOUT = {"holdout": 0}
ONE_WORKER = Setup("ours", 1, NO_HOLDOUT)
ON_CPU = {
    "bare loop": Setup("bare", 1),
    "fedbeat, default": Setup("ours", CORES),
    "fedbeat, no holdout": Setup("ours", CORES, NO_HOLDOUT),
    "fedbeat, no holdout, one worker": ONE_WORKER,
    "pfl, a process a core": Setup("with_pfl", 1, torchrun=CORES),
    "pfl, one process": Setup("with_pfl", CORES),
    "Flower, an actor a core": Setup("with_flower", 1),
    "Flower, one actor": Setup("with_flower", CORES),
}
RESIDENT = {**NO_HOLDOUT, "data_on_device": True}
GRAPHS = {**RESIDENT, "compile": {"mode": "reduce-overhead"}, "precision": "bf16-mixed"}
ON_GPU = {
    "bare loop": Setup("bare", 1),
    "fedbeat, default": Setup("ours", 1),
    "fedbeat, no holdout": ONE_WORKER,
    "fedbeat, and data on the device": Setup("ours", 1, RESIDENT),
    "fedbeat, and CUDA graphs in bf16": Setup("ours", 1, GRAPHS),
    "fedbeat, and five workers": Setup("ours", 1, {**GRAPHS, "workers_per_device": 5}),
}


def speed(workload: Workload, repeats: int, only: Sequence[str]) -> None:
    setups = ON_GPU if workload.device == "cuda" else ON_CPU
    chosen = {name: setup for name, setup in setups.items() if name.startswith(tuple(only))}
    results = _interleaved({name: (setup, workload) for name, setup in chosen.items()}, repeats)
    bases = [name for name in ("bare loop", "fedbeat, no holdout") if name in results]
    header = ["Round, s", *(f"÷ {base}" for base in bases), "Start-up, s", "Memory, MB", "Accuracy"]
    rows = {
        name: [
            f"{median(each.round for each in own):.3f}",
            *(ratio(own, results[base], attrgetter("round")) for base in bases),
            f"{median(each.start for each in own):.1f}",
            f"{median(each.memory for each in own):.0f}",
            f"{median(each.accuracy for each in own):.1%}",
        ]
        for name, own in results.items()
    }
    print_table(header, rows)


def growth(repeats: int) -> None:
    base = Workload("SmallCNN", clients=20, samples=100, cohort=20, rounds=3, test_samples=100)
    larger = {
        "10× the clients, same data": replace(base, clients=200, samples=10, cohort=200),
        "10× the rounds": replace(base, rounds=30),
        "10× the samples": replace(base, samples=1000),
    }
    cases = {name: (ONE_WORKER, each) for name, each in {"base": base, **larger}.items()}
    results = _interleaved(cases, repeats)
    figures = attrgetter("round"), attrgetter("above_imports")
    rows = {name: [ratio(results[name], results["base"], f) for f in figures] for name in larger}
    print_table(["A round's time", "Memory above the imports"], rows)


def commands(repeats: int, fitted_file: Path | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        fedbeat, run = [sys.executable, "-m", "fedbeat"], f"{folder}/run"
        _seconds([*fedbeat, "fit", "--config", "demo", "--run_dir", run])
        table, fitted = f"{folder}/table.csv", f"{folder}/fitted"
        Path(table).write_text("\n".join(["x,label", *(f"{n / 7},{n // 50}" for n in range(100))]))
        _seconds([*fedbeat, "fit", "--data.source", table, "--run_dir", fitted])
        timed = {
            "import lightning": [sys.executable, "-c", "import lightning"],
            "fedbeat --help": [*fedbeat, "--help"],
            "fedbeat configs": [*fedbeat, "configs"],
            "Run(path).summary": [sys.executable, "-c", f"import fedbeat; fedbeat.Run({run!r}).summary"],  # noqa: E501
            "fedbeat inspect": [*fedbeat, "inspect", table],
            "fedbeat predict": [*fedbeat, "predict", fitted, "--input", table, "--output", f"{folder}/p.csv"],  # noqa: E501
            "fedbeat report": [*fedbeat, "report", run, "--output", f"{folder}/report.html"],
        }  # fmt: skip
        if fitted_file:  # With no --run_dir, each turn starts afresh.
            timed["fedbeat fit"] = [*fedbeat, "fit", "--data.source", str(fitted_file.resolve())]
        turns = [
            {name: _seconds(each, folder) for name, each in timed.items()} for _ in range(repeats)
        ]
    times = {name: [turn[name] for turn in turns] for name in timed}
    rows = {
        f"`{name}`": [f"{median(own):.2f}", ratio(own, times["import lightning"], float)]
        for name, own in times.items()
    }
    print_table(["Seconds", "÷ `import lightning`"], rows)


def _interleaved(
    cases: Mapping[str, tuple[Setup, Workload]], repeats: int
) -> dict[str, list[Measurement]]:
    results: dict[str, list[Measurement]] = {name: [] for name in cases}
    with tempfile.TemporaryDirectory() as folder:
        for repeat in range(repeats):
            for name, (setup, workload) in list(cases.items())[:: -1 if repeat % 2 else 1]:
                workload.write(Path(folder))
                results[name].append(measure(setup, workload, Path(folder)))
                print(name, results[name][-1], file=sys.stderr)
    return results


def _seconds(command: Sequence[str], folder: str | None = None) -> float:
    began = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    usual = ["silo", "device", "mlp", "linear", "paper", "growth", "commands"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*usual, "gpu"], default=usual)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="Beginnings of loops' names.")
    parser.add_argument("--source", help="Other images of ten classes, by name or folder.")
    parser.add_argument("--fit", type=Path, help="Data for `commands` to time a whole fit on.")
    given = parser.parse_args()
    for part in given.parts:
        print(f"### {part}\n")
        if workload := WORKLOADS.get(part):
            workload = replace(workload, source=given.source or workload.source)
            speed(workload, given.repeats, given.only)
        elif part == "growth":
            growth(given.repeats)
        else:
            commands(given.repeats, given.fit)


if __name__ == "__main__":
    main()
