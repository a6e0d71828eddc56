"""The command line, made ready for the parser."""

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

CONFIG = ("--config", "-c")
# Two methods may mean different things by one name: FedProx must not get FedBeat's `proximal` of 0.
START_AFRESH = ("--method", "--network")
CALLBACKS = "--trainer.callbacks"


def resolved(arguments: Sequence[str]) -> list[str]:
    """Find configs by name, and drop a method's or network's options when another is chosen."""
    flags: list[str] = []
    chosen: dict[str, list[str]] = {option: [] for option in START_AFRESH}
    for argument in _fold_callback_arguments(split(arguments)):
        flag = flags[-1] if flags else None
        if flag in CONFIG:
            argument = str(find_config(argument))
            config = parsed(Path(argument).read_bytes())
            if isinstance(config, dict) and is_old(config):
                argument = yaml.safe_dump(migrate_config(config), sort_keys=False)
            for option in START_AFRESH if isinstance(config, dict) else ():
                chosen[option] += (paths := _class_paths(config.get(option[2:])))
                if paths and _is_change(chosen[option]):
                    flags[-1:-1] = [f"{option}:discard", paths[0]]
        elif flag in START_AFRESH:
            chosen[flag] += _class_paths(parsed(argument))
            if _is_change(chosen[flag]):
                flags[-1] += ":discard"
        flags.append(argument)
    methods = chosen["--method"]  # The default method would hand its options on to the first.
    return ["--method:discard", methods[0], *flags] if methods else flags


def stored_method_name(arguments: Sequence[str]) -> str | None:
    """Return the method's class path in the run that the command resumes or builds on, if any."""
    options: dict[str, Any] = {}
    for flag, value in pairwise(split(arguments)):
        if flag in CONFIG and isinstance(config := parsed(find_config(value).read_bytes()), dict):
            options |= config
        elif flag in ("--run_dir", "--from_run"):
            options[flag.removeprefix("--")] = value
    folders = [str(options[name]) for name in ("run_dir", "from_run") if options.get(name)]
    with suppress(UserError):  # Whatever is wrong with the folder, `fit` will say.
        for run in begun_runs(*folders):
            return run.config["method"]["class_path"]
    return None


def split(arguments: Sequence[str]) -> Iterator[str]:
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
    position = None
    for argument in arguments:
        if not argument.startswith(f"{CALLBACKS}."):
            folded.append(argument)
            position = len(folded) if argument.rstrip("+") == CALLBACKS else position
            continue
        flag, equals, value = argument.partition("=")
        value = value if equals else next(arguments, "")
        require(position and position < len(folded), f"Give {CALLBACKS} CLASS_PATH before {flag}.")
        assert position is not None
        given = parsed(folded[position])
        *others, last = given if isinstance(given, list) and given else [given]
        last = last if isinstance(last, dict) else {"class_path": str(last)}
        name = flag.removeprefix(f"{CALLBACKS}.").removeprefix("init_args.")
        last["init_args"] = {**last.get("init_args", {}), name: parsed(value)}
        folded[position] = json.dumps([*others, last], default=str)
    return folded


def _is_change(paths: Sequence[str]) -> bool:
    return len({path.rpartition(".")[2] for path in paths[-2:]}) == 2


def parsed(text: str | bytes) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return None  # The parser will say what is wrong with it.


def _class_paths(choice: Any) -> list[str]:
    path = choice.get("class_path") if isinstance(choice, dict) else choice
    return [path] if isinstance(path, str) else []
