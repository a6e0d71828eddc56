"""The command line, made ready for the parser."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from fedbeat.cli.configs import find_config
from fedbeat.errors import require

CONFIG = ("--config", "-c")
# Two methods may mean different things by one name: FedProx must not get FedBeat's `proximal` of 0.
START_AFRESH = ("--method", "--network")


def resolved(arguments: Sequence[str]) -> list[str]:
    """Find configs by name, and drop a method's or network's options when another is chosen."""
    flags: list[str] = []
    chosen: dict[str, list[str]] = {option: [] for option in START_AFRESH}
    for argument in split(arguments):
        require(
            not argument.startswith("--trainer.callbacks."),
            f"There is no flag {argument}. Give a callback with its arguments: "
            "--trainer.callbacks '{class_path: my.Callback, init_args: {name: value}}'",
        )
        flag = flags[-1] if flags else None
        if flag in CONFIG:
            argument = str(find_config(argument))
            config = parsed(Path(argument).read_bytes())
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


def split(arguments: Sequence[str]) -> Iterator[str]:
    """Write `--flag=value` as two arguments, unless the value would then look like a flag."""
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        is_pair = flag.startswith("--") and equals and not value.startswith("-")
        yield from (flag, value) if is_pair else (argument,)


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
