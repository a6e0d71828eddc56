"""`fedbeat inspect`."""

from argparse import ArgumentError
from contextlib import suppress

import torch
from jsonargparse import ArgumentParser

from fedbeat.cli.arguments import split_at_equals, stored_config_flags
from fedbeat.cli.command import COMMANDS
from fedbeat.data.description.anomalies import log_anomalies
from fedbeat.data.description.exchange import describe
from fedbeat.data.description.overview import column_table, overview
from fedbeat.data.options import FederatedData
from fedbeat.data.pipeline import load
from fedbeat.data.verdicts.history import History
from fedbeat.reports.terminal import print_table


def main(command: str, arguments: list[str]) -> None:
    if arguments and not arguments[0].startswith("-"):
        arguments = ["--data.source", *arguments]
    data, seed, device, history = _parse_data_flags(arguments) or _parse_fit_flags(arguments)
    population = load(data, seed, device=device, history=history)
    description = describe(population)
    log_anomalies(population, description)
    print(overview(population, description))
    if columns := column_table(population.source):
        print_table(["column", "type", "gaps", "values"], columns, is_prose=True)


def _parse_data_flags(arguments: list[str]) -> tuple[FederatedData, int, None, None] | None:
    """Parse without importing Lightning. Return None unless all are valid flags under `--data`."""
    flags = [argument for argument in split_at_equals(arguments) if argument.startswith("-")]
    if not all(flag.startswith("--data.") and not flag.endswith("help") for flag in flags):
        return None
    parser = ArgumentParser(exit_on_error=False, allow_abbrev=False)
    parser.add_class_arguments(FederatedData, "data")
    with suppress(ArgumentError, ValueError, TypeError):
        return parser.instantiate(parser.parse_args(arguments)).data, 0, None, None
    return None


def _parse_fit_flags(arguments: list[str]) -> tuple[FederatedData, int, torch.device, History]:
    from fedbeat.cli.experiment import Experiment

    experiment = Experiment(
        [*stored_config_flags(arguments), *arguments],
        prog="fedbeat inspect",
        description=f"{COMMANDS['inspect']} It takes a path, or the flags of `fit`.",
    )
    config, data = experiment.config, experiment.parts[1]
    return (
        data,
        config.seed_everything,
        experiment.trainer.fabric.device,
        History.of(config.run_dir, config.from_run, init_from=config.init_from),
    )
