"""`fit`, the commands for single stages, and `test`."""

import argparse
import shlex
from pathlib import Path

from fedbeat.cli.arguments import split
from fedbeat.cli.experiment import Experiment
from fedbeat.cli.main import COMMANDS, STAGES
from fedbeat.cli.updating import print_update
from fedbeat.errors import require
from fedbeat.federation.trainer import new_run_dir
from fedbeat.inference.trained import Trained
from fedbeat.reports.terminal import TEST_METRICS, print_metric_rows, print_metrics, print_run
from fedbeat.review.scoring import scored_at_site
from fedbeat.runs.run import Run


def main(command: str, arguments: list[str]) -> None:
    if command == "test":
        _test(arguments)
    else:
        _fit(command, arguments)


def _fit(command: str, arguments: list[str]) -> None:
    experiment = Experiment(
        [*stored_config(arguments), *arguments],
        method=STAGES[command][0] if command in STAGES else None,
        prog=f"fedbeat {command}",
        description=COMMANDS[command][1],
    )
    method, data, network = experiment.parts
    config, again = experiment.config, ["fedbeat", command, *arguments]
    if config.run_dir is None:
        config.run_dir = str(new_run_dir(method))
        again += ["--run_dir", config.run_dir]
    try:
        run = experiment.trainer.fit(
            method,
            data,
            network,
            seed=config.seed_everything,
            run_dir=config.run_dir,
            from_run=config.from_run,
            stage=None if command == "fit" else command,
            init_from=config.init_from,
        )
    except KeyboardInterrupt:
        how = f"Every finished round is kept. To go on:\n  {shlex.join(again)}"
        raise KeyboardInterrupt(how) from None
    if experiment.trainer.fabric.is_global_zero:
        print_run(run)
        if config.init_from:
            print_update(run.path, config.init_from)


def stored_config(arguments: list[str]) -> list[str]:
    """A command that names a run, and neither data nor a config, builds on that run's config.

    An update builds on that of the earlier run, even with other data.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", "-c", dest="has_config", action="store_true")
    parser.add_argument("--data.source", "--data", dest="has_data", action="store_true")
    for name in ("--run_dir", "--from_run", "--init_from"):
        parser.add_argument(name, nargs="?")
    given, _ = parser.parse_known_args(list(split(arguments)))
    is_stored = given.run_dir and (Path(given.run_dir) / "config.yaml").exists()
    if given.has_config or given.has_data:
        base = None if given.has_config else given.init_from
    else:
        base = given.run_dir if is_stored else given.from_run or given.init_from
    return _config_of(base) if base else []


def _config_of(run_dir: str) -> list[str]:
    path = Path(run_dir) / "config.yaml"
    require(path.is_file(), f"{run_dir} is not a run folder: it has no config.yaml.")
    return ["--config", str(path)]


def _test(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="fedbeat test",
        description=COMMANDS["test"][1],
        epilog="Flags of `fit` may follow, such as --data.test PATH or --trainer.accelerator cpu.",
        allow_abbrev=False,
    )
    parser.add_argument("run", metavar="RUN", help="The run's folder.")
    parser.add_argument("--stage", help="Score this stage's model, not the one handed over.")
    given, overrides = parser.parse_known_args(arguments)
    experiment = Experiment([*_config_of(given.run), *overrides])
    if (run := Run(given.run)).data["role"] == "site":
        require(not given.stage, "A site scores the model that was handed over. Leave out --stage.")
        data = experiment.parts[1]
        print("On the test data:" if data.test else "On the site's held-out rows:")
        print_metric_rows("model", scored_at_site(Trained(run), data).clients, TEST_METRICS)
        return
    figures = experiment.trainer.test(*experiment.parts, run_dir=given.run, stage=given.stage)
    if experiment.trainer.fabric.is_global_zero:
        print_metrics(figures.overall, figures.clients)
