"""`fedbeat inspect`."""

import argparse
from argparse import ArgumentError
from contextlib import suppress
from pathlib import Path

import torch
from jsonargparse import ArgumentParser

from fedbeat.cli.arguments import split_at_equals, stored_config_flags
from fedbeat.cli.command import COMMANDS
from fedbeat.data.description.anomalies import log_anomalies
from fedbeat.data.description.exchange import describe
from fedbeat.data.description.overview import column_table, overview
from fedbeat.data.options import FederatedData
from fedbeat.data.pipeline import load
from fedbeat.data.study.differences import check_clients
from fedbeat.data.study.drafting import draft_schema
from fedbeat.data.verdicts.history import History
from fedbeat.errors import require
from fedbeat.files import write_text
from fedbeat.overwriting import Outputs
from fedbeat.reports.terminal import print_table


def main(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"fedbeat {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("--write_schema", type=Path)
    parser.add_argument("--overwrite", action="store_true")
    args, arguments = parser.parse_known_args(arguments)
    outputs = Outputs(command, args.overwrite, option="--write_schema")
    if args.write_schema:
        outputs.require_replaceable(args.write_schema)
    if arguments and not arguments[0].startswith("-"):
        arguments = ["--data.source", *arguments]
    data, seed, device, history = _parse_data_flags(arguments) or _parse_fit_flags(arguments)
    population = load(data, seed, device=device, history=history)
    description = describe(population)
    log_anomalies(population, description)
    check_clients(data, population, may_stop=False)
    print(overview(population, description))
    if columns := column_table(population.source):
        print_table(["column", "type", "gaps", "values"], columns, is_prose=True)
    if path := args.write_schema:
        inputs = [file.resolve() for file in population.source.paths]
        require(
            path.resolve() not in inputs, f"{path} holds the data. Give another --write_schema."
        )
        text = draft_schema(data, population).as_yaml()
        with outputs.replacing(path):
            write_text(path, text)
        print(f"The schema is in {path}. Read and correct it, and give it as --data.schema.")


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
        description=f"{COMMANDS['inspect']} It takes a path, or the flags of `fit`. "
        "--write_schema FILE drafts the study's schema, and --overwrite lets it replace any file.",
    )
    config, data = experiment.config, experiment.parts[1]
    return (
        data,
        config.seed_everything,
        experiment.trainer.fabric.device,
        History.of(config.run_dir, config.from_run, init_from=config.init_from),
    )
