"""A short `--help` for the training commands, with the long lists behind flags of their own."""

import argparse
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

LINE_WIDTH, HELP_INDENT = 100, 30
# What most people need, in the order in which they need it.
COMMON_OPTIONS = {
    "Data": (
        *("data.source", "data.test", "data.label_column", "data.client_column", "data.ignore"),
        *("data.encoder", "data.corrections"),
    ),
    "Simulation": ("data.clients", "data.split", "data.noise"),
    "Training": ("method", "network", "trainer.accelerator"),
    "Privacy": ("trainer.privacy",),
    "The run": ("run_dir", "init_from", "from_run", "config", "seed_everything"),
}
FURTHER_FLAGS = {
    "--method.help NAME": "A method's options, such as FedBeat's.",
    "--network.help NAME": "A network's options.",
    "--data.help": "Every option for the data.",
    "--trainer.help": "Every option of the trainer: devices, logging and aggregation.",
    "--print_config": "Print all options as YAML, and run nothing.",
}


def short_help(parser: argparse.ArgumentParser, overrides: Mapping[str, str]) -> str:
    """Return the help for the common options. `overrides` replace some options' texts."""
    texts = {**_help_by_option(parser), **overrides}
    sections = {
        title: {f"--{name}": texts[name] for name in names}
        for title, names in COMMON_OPTIONS.items()
    }
    sections["More"] = FURTHER_FLAGS
    blocks = [f"{title}\n{_format_flags(flags)}" for title, flags in sections.items()]
    return "\n\n".join([f"usage: {parser.prog} [options]\n\n{parser.description}", *blocks]) + "\n"


class GroupHelp(argparse.Action):
    """`--data.help` prints every option under `--data`."""

    def __init__(self, option_strings: Sequence[str], **_: Any) -> None:
        super().__init__(option_strings, argparse.SUPPRESS, nargs=0, default=argparse.SUPPRESS)

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        group = self.option_strings[0].removeprefix("--").removesuffix("help")
        texts = _help_by_option(parser)
        print(_format_flags({f"--{name}": texts[name] for name in texts if name.startswith(group)}))
        raise SystemExit(0)


def _help_by_option(parser: argparse.ArgumentParser) -> dict[str, str]:
    texts = {}
    for action in parser._actions:
        if isinstance(action.help, str) and action.help != argparse.SUPPRESS:
            is_plain = isinstance(action.default, int | float | str)
            texts[action.dest] = action.help.replace("%%", "%")
            if is_plain and action.default != argparse.SUPPRESS:
                texts[action.dest] += f" [{action.default}]"
    return texts


def _format_flags(flags: Mapping[str, str]) -> str:
    return "\n".join(
        textwrap.fill(
            " ".join(text.split()),
            LINE_WIDTH,
            initial_indent=f"  {flag} ".ljust(HELP_INDENT),
            subsequent_indent=" " * HELP_INDENT,
        )
        for flag, text in flags.items()
    )
