"""Rewriting the flags of `fit` before LightningCLI parses them."""

import argparse
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from fedbeat.cli.configs import find_config
from fedbeat.errors import UserError, require
from fedbeat.runs.migration import is_old, migrate_config
from fedbeat.runs.run import begun_runs

CONFIG_FLAGS = ("--config", "-c")
CALLBACKS_FLAG = "--trainer.callbacks"


def prepare_arguments(arguments: Sequence[str]) -> list[str]:
    """Find configs by name, and drop a method's or network's options when another is chosen.

    Two methods may mean different things by one option: FedProx must not get FedBeat's `proximal`
    of 0. The parser drops the earlier options at `--method:discard` or `--network:discard`.
    """
    prepared: list[str] = []
    class_paths: dict[str, list[str]] = {"--method": [], "--network": []}  # All choices so far.
    for argument in _fold_callback_arguments(split_at_equals(arguments)):
        flag = prepared[-1] if prepared else None
        if flag in CONFIG_FLAGS:
            argument = str(find_config(argument))
            config = _parse_yaml(Path(argument).read_bytes())
            if isinstance(config, dict):
                if is_old(config):
                    argument = yaml.safe_dump(migrate_config(config), sort_keys=False)
                for class_flag, choices in class_paths.items():
                    if _add_choice(choices, config.get(class_flag.removeprefix("--"))):
                        prepared[-1:] = [f"{class_flag}:discard", choices[-1], flag]
        elif flag in class_paths and _add_choice(class_paths[flag], _parse_yaml(argument)):
            prepared[-1] += ":discard"
        prepared.append(argument)
    methods = class_paths["--method"]  # The default method would hand its options on to the first.
    return ["--method:discard", methods[0], *prepared] if methods else prepared


def stored_config_flags(arguments: list[str]) -> list[str]:
    """Return `--config` with the config of the run that the command builds on, or no flags.

    That is the run which the command names, if it names neither data nor a config. An update by
    `--init_from` builds on the earlier run's config even with other data.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(*CONFIG_FLAGS, dest="has_config", action="store_true")
    parser.add_argument("--data.source", "--data", dest="has_data", action="store_true")
    for flag in ("--run_dir", "--from_run", "--init_from"):
        parser.add_argument(flag, nargs="?")
    args, _ = parser.parse_known_args(list(split_at_equals(arguments)))
    if args.has_config:
        run_dir = None
    elif args.has_data:
        run_dir = args.init_from
    elif args.run_dir and Path(args.run_dir, "config.yaml").exists():
        run_dir = args.run_dir
    else:
        run_dir = args.from_run or args.init_from
    return config_flags_of_run(run_dir) if run_dir else []


def config_flags_of_run(run_dir: str) -> list[str]:
    path = Path(run_dir, "config.yaml")
    require(path.is_file(), f"{run_dir} is not a run folder: it has no config.yaml.")
    return ["--config", str(path)]


def stored_method_name(arguments: Sequence[str]) -> str | None:
    """Return the method's class path in the run that the command resumes or builds on, if any."""
    options: dict[str, Any] = {}
    for flag, value in pairwise(split_at_equals(arguments)):
        if flag in CONFIG_FLAGS:
            config = _parse_yaml(find_config(value).read_bytes())
            options |= config if isinstance(config, dict) else {}
        elif flag in ("--run_dir", "--from_run"):
            options[flag.removeprefix("--")] = value
    folders = [str(options[name]) for name in ("run_dir", "from_run") if options.get(name)]
    with suppress(UserError):  # Whatever is wrong with the folder, `fit` will say.
        for run in begun_runs(*folders):
            return run.config["method"]["class_path"]
    return None


def stated_option(arguments: Sequence[str], name: str, stored_default: Any = None) -> Any:
    """Return the last value that a flag or a config gives an option, or None if none does.

    The parser cannot tell an option that was left out from one that was set to its default.
    A run's stored config spells out every default, so `stored_default` there states nothing.
    """
    stated = None
    for flag, text in pairwise(split_at_equals(arguments)):
        is_stored = False
        if flag in CONFIG_FLAGS:
            value, rest = _parse_yaml(find_config(text).read_bytes()), name
            is_stored = isinstance(value, dict) and "format_version" in value
        elif f"--{name}.".startswith(f"{flag}."):
            rest = f"--{name}".removeprefix(flag).lstrip(".")
            value = _parse_yaml(text) if rest else text
        else:
            continue
        for key in filter(None, rest.split(".")):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None and not (is_stored and value == stored_default):
            stated = value
    return stated


def split_at_equals(arguments: Sequence[str]) -> Iterator[str]:
    """Write `--flag=value` as two arguments, unless the value would then look like a flag."""
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        is_pair = flag.startswith("--") and equals and not value.startswith("-")
        yield from (flag, value) if is_pair else (argument,)


def _fold_callback_arguments(arguments: Iterator[str]) -> list[str]:
    """Move each `--trainer.callbacks.NAME VALUE` into the last callback that was given.

    The parser does this for loggers itself, but callbacks have no base class for it to go by.
    """
    folded: list[str] = []
    position = 0  # In `folded`, that of the value of the last `--trainer.callbacks`.
    for argument in arguments:
        if not argument.startswith(f"{CALLBACKS_FLAG}."):
            folded.append(argument)
            if argument.rstrip("+") == CALLBACKS_FLAG:
                position = len(folded)
            continue
        flag, equals, value = argument.partition("=")
        value = value if equals else next(arguments, "")
        require(0 < position < len(folded), f"Give {CALLBACKS_FLAG} CLASS_PATH before {flag}.")
        callbacks = _parse_yaml(folded[position])
        *others, last = callbacks if isinstance(callbacks, list) and callbacks else [callbacks]
        last = last if isinstance(last, dict) else {"class_path": str(last)}
        name = flag.removeprefix(f"{CALLBACKS_FLAG}.").removeprefix("init_args.")
        last["init_args"] = {**last.get("init_args", {}), name: _parse_yaml(value)}
        folded[position] = json.dumps([*others, last], default=str)
    return folded


def _add_choice(class_paths: list[str], choice: Any) -> bool:
    """Append the class that a flag's value names, if any. Return whether it replaces another."""
    path = choice.get("class_path") if isinstance(choice, dict) else choice
    if not isinstance(path, str):
        return False
    class_paths.append(path)
    return len({path.rpartition(".")[2] for path in class_paths[-2:]}) == 2


def _parse_yaml(text: str | bytes) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return None  # The parser will say what is wrong with the text.
