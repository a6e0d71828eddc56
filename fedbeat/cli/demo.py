"""`fedbeat demo`."""

import argparse
import sys
from pathlib import Path

from fedbeat.cli.experiment import Experiment
from fedbeat.cli.main import COMMANDS
from fedbeat.results.tables import cell, print_table

CONFIGS = {"FedAvg": "demo_fedavg", "FedBeat": "demo"}


def main(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"fedbeat {command}", description=COMMANDS[command][1])
    parser.add_argument("--run_dir", type=Path, default="runs/demo", help="Where the runs live.")
    parser.add_argument("--seed_everything", type=int, default=0, help="The seed.")
    given = parser.parse_args(arguments)
    rows = []
    for name, config in CONFIGS.items():
        print(name, file=sys.stderr)
        experiment = Experiment(["--config", config])
        run_dir = given.run_dir / f"{name.lower()}-{given.seed_everything}"
        run = experiment.trainer.fit(*experiment.parts, seed=given.seed_everything, run_dir=run_dir)
        rows.append([name, cell("accuracy", run.test_accuracy), f"{run.summary['seconds']:.0f}"])
    print_table(["method", "test accuracy", "seconds"], rows)
    print(f"One seed, with {run.summary['noise_rate']:.0%} of the training labels wrong.")
    print(f"The runs are in {given.run_dir}")
