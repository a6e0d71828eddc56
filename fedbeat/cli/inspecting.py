"""`fedbeat inspect`."""

from argparse import ArgumentError
from contextlib import suppress

import torch
from jsonargparse import ArgumentParser

from fedbeat.cli.arguments import split
from fedbeat.cli.main import COMMANDS
from fedbeat.data.description.accounts import describe
from fedbeat.data.description.oddities import announce_oddities
from fedbeat.data.description.overview import column_table, overview
from fedbeat.data.options import FederatedData
from fedbeat.data.pipeline import load
from fedbeat.data.verdicts.history import History
from fedbeat.reports.terminal import print_table


def main(command: str, arguments: list[str]) -> None:
    if arguments and not arguments[0].startswith("-"):
        arguments = ["--data.source", *arguments]
    data, seed, device, history = _data_alone(arguments) or _as_for_fit(arguments)
    population = load(data, seed, device=device, history=history)
    description = describe(population)
    announce_oddities(population, description)
    print(overview(population, description))
    if columns := column_table(population.source):
        print_table(["column", "type", "gaps", "values"], columns, is_prose=True)


def _data_alone(arguments: list[str]) -> tuple[FederatedData, int, None, None] | None:
    """If all flags are sound ones under `--data`. That saves importing Lightning for its parser."""
    flags = [each for each in split(arguments) if each.startswith("-")]
    if not all(each.startswith("--data.") and not each.endswith("help") for each in flags):
        return None
    parser = ArgumentParser(exit_on_error=False, allow_abbrev=False)
    parser.add_class_arguments(FederatedData, "data")
    with suppress(ArgumentError, ValueError, TypeError):
        return parser.instantiate(parser.parse_args(arguments)).data, 0, None, None
    return None


def _as_for_fit(arguments: list[str]) -> tuple[FederatedData, int, torch.device, History]:
    from fedbeat.cli.experiment import Experiment
    from fedbeat.cli.training import stored_config

    experiment = Experiment(
        [*stored_config(arguments), *arguments],
        prog="fedbeat inspect",
        description=f"{COMMANDS['inspect'][1]} It takes a path, or the flags of `fit`.",
    )
    config, data = experiment.config, experiment.parts[1]
    return (
        data,
        config.seed_everything,
        experiment.trainer.fabric.device,
        History.of(config.run_dir, config.from_run, init_from=config.init_from),
    )
