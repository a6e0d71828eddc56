"""Options as plain data: what a config file holds, and what two runs are compared by."""

import dataclasses
import inspect
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import fedbeat
from fedbeat.blueprint import Blueprint
from fedbeat.errors import UserError, require

# Options that say where something lies. They may change between two starts of one run.
PATH_OPTIONS = frozenset(
    {"source", "test", "public", "root", "path", "glove", "corrections", "init_from", "mapping"}
)
# The trainer's options that affect results. They may not change between two starts of one run.
RESULT_OPTIONS = (
    *("precision", "merge", "clip", "server_optimizer", "server_lr"),
    *("compress", "top_share", "personal", "steps", "privacy"),
)


class Choice:
    """An option with several kinds. A config names the kind by `class_path`."""


@dataclasses.dataclass(frozen=True)
class PythonObject:
    """An option that a config cannot rebuild. It stores a description, by which runs compare."""

    value: Any

    def __str__(self) -> str:
        words = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(self.value)).split()
        return f"<{' '.join(words)}>"


def plain(value: Any) -> Any:
    """Turn options into the dicts, lists and scalars that the command line reads back."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, PythonObject):
        return str(value)
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Blueprint):
        return {"class_path": class_path(value.target), "init_args": plain(value.init_args)}
    bases = {base.__name__ for base in type(value).__mro__}
    if hasattr(value, "train_dataloader") or bases & {"Dataset", "DataFrame", "Table"}:
        return f"<{type(value).__name__}>"  # Data is told apart by its fingerprint.
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__qualname__"):
        return class_path(value)
    arguments = plain(_constructor_arguments(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, Choice):
        ignored = {field.name for field in dataclasses.fields(value) if not field.compare}
        return {name: item for name, item in arguments.items() if name not in ignored}
    return {"class_path": class_path(type(value)), "init_args": arguments}


def class_path(target: Any) -> str:
    """Return a class's path. Fedbeat's have no module, so that stored runs outlive a moved file."""
    is_ours = target.__module__.startswith("fedbeat.")
    if is_ours and (isinstance(target, type) or target.__name__ in fedbeat.__all__):
        return f"fedbeat.{target.__name__}"
    return f"{target.__module__}.{target.__qualname__}"


def with_absolute_paths(config: Any, name: str = "") -> Any:
    """Return the same config, valid from any working directory."""
    if isinstance(config, dict) and name != "schema":  # Its keys are columns, and no options.
        is_by_client = name == "mapping"
        return {
            key: with_absolute_paths(value, name if is_by_client else key)
            for key, value in config.items()
        }
    if isinstance(config, list):
        return [with_absolute_paths(value) for value in config]
    if name in (*PATH_OPTIONS, "encoder") and isinstance(config, str) and config:
        path = Path(config).expanduser()
        may_be_a_name = name in ("source", "test", "public", "encoder")
        if path.exists() or not may_be_a_name:
            return str(path.absolute())
    return config


def paths_in(options: Mapping[str, Any]) -> dict[str, str]:
    """Return the options that say where something lies, by their dotted names."""
    paths: dict[str, str] = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            paths |= {f"{name}.{inner}": path for inner, path in paths_in(value).items()}
        elif name in (*PATH_OPTIONS, "encoder") and value:
            paths[name] = value
    return paths


def differences(stored: Any, current: Any, name: str = "") -> Iterator[str]:
    """Name each option that differs, as its flag spells it. Paths do not count."""
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        stored, current = dict(enumerate(stored)), dict(enumerate(current))
    if not (isinstance(stored, dict) and isinstance(current, dict)):
        if stored != current:
            yield f"{name}: was {_abbreviate(stored)}, now {_abbreviate(current)}"
    elif stored.get("class_path") != current.get("class_path"):
        yield f"{name}: was {_abbreviate(stored)}, now {_abbreviate(current)}"
    else:
        if set(stored.get("init_args", ())) < set(current.get("init_args", ())):
            stored = _fill_defaults(stored, current["init_args"])
        for key in stored | current:
            before, now = stored.get(key), current.get(key)
            if isinstance(before, str) and isinstance(now, str) and _are_paths(key, before, now):
                continue
            if key == "mapping" and before and now:
                continue
            flag = name if key == "init_args" else f"{name}.{key}".lstrip(".")
            yield from differences(before, now, flag)


def changed_option(difference: str) -> str:
    """Return the option's name from a line of `differences`."""
    return difference.partition(": was ")[0]


def _fill_defaults(stored: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return a class's options with the named ones that they leave out at their defaults."""
    try:
        defaults = plain(Blueprint(stored["class_path"]).with_defaults().init_args)
    except UserError:  # A class that was defined in a function cannot be found.
        return stored
    added = {name: value for name, value in defaults.items() if name in names}
    return {**stored, "init_args": added | stored.get("init_args", {})}


def _are_paths(key: str, *values: str) -> bool:
    return key in PATH_OPTIONS or (
        key == "encoder" and any(Path(value).is_absolute() for value in values)
    )


def _constructor_arguments(instance: object) -> dict[str, Any]:
    parameters = inspect.signature(type(instance)).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind not in _VARIADIC]
    missing = [name for name in names if not hasattr(instance, name)]
    require(
        not missing,
        f"{type(instance).__name__} must keep its arguments {missing} as attributes of the same "
        "name, as a dataclass does, so that the run can record them.",
    )
    return {name: getattr(instance, name) for name in names}


def _abbreviate(value: Any) -> Any:
    return value.get("class_path", value) if isinstance(value, dict) else value


_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
