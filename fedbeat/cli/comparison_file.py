"""A comparison file: a config that also lists methods, settings and seeds."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from fedbeat.cli.configs import find_config
from fedbeat.errors import UserError, require
from fedbeat.runs.run import require_known_format

Options = Mapping[str, Any]

COMPARISON_KEYS = ("methods", "settings", "grid", "seeds", "figures", "extends", "format_version")
FIT_KEYS = ("config", "method", "network", "data", "trainer")
TYPE_NAMES = {object: "values", int: "whole numbers", str: "names"}
MAX_GRID_POINTS = 1000


@dataclass(frozen=True)
class ComparisonFile:
    """The runs that a comparison file asks for.

    Args:
        flags: The arguments of `fit`, by the names of a method and a setting.
        method_grid_flags: By setting, the grid's `--method.X` flags. Not every method takes them.
    """

    flags: dict[tuple[str, str], list[str]]
    method_grid_flags: dict[str, list[str]]
    seeds: list[int]
    figures: list[str]

    @classmethod
    def read(cls, path: Path) -> "ComparisonFile":
        try:
            return cls._from_content(_load(path))
        except (UserError, yaml.YAMLError) as error:
            raise UserError(f"{path}: {error}") from error

    @classmethod
    def _from_content(cls, content: Options) -> "ComparisonFile":
        shared = {key: value for key, value in content.items() if key not in COMPARISON_KEYS}
        common = list(_to_flags(shared, COMPARISON_KEYS))
        require("methods" in content, "It lists no `methods`. For a single run, use `fedbeat fit`.")
        methods = content["methods"]
        if isinstance(methods, list):
            methods = {name: {"method": name} for name in _parse_list("methods", methods, str)}
        methods = _parse_mapping("methods", methods)
        settings = _parse_mapping("settings", content.get("settings", {"": None}))
        points = _expand_grid(content["grid"]) if "grid" in content else {"": {}}
        flags: dict[tuple[str, str], list[str]] = {}
        method_grid_flags = {}
        for (setting, options), (point, values) in product(settings.items(), points.items()):
            name = ", ".join(filter(None, (setting, point)))
            grid_flags = list(_to_flags(values))
            method_grid_flags[name] = [flag for flag in grid_flags if flag.startswith("--method.")]
            setting_flags = list(_to_flags(options))
            setting_flags += [flag for flag in grid_flags if flag not in method_grid_flags[name]]
            for method, method_options in methods.items():
                flags[method, name] = [*common, *_to_flags(method_options), *setting_flags]
        seeds = _parse_list("seeds", content.get("seeds", [1, 2, 3]), int)
        figures = _parse_list("figures", content["figures"], str) if "figures" in content else []
        return cls(flags, method_grid_flags, seeds, figures)


def _load(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Return the file's keys over those of the file that it extends, which `children` extend."""
    require(path.resolve() not in children, f"{path} extends itself.")
    content = yaml.load(path.read_bytes(), _UniqueKeyLoader)
    require(isinstance(content, dict), "Expected keys such as `methods` and `seeds`.")
    require_known_format({"format_version": 1, **content}, path)
    axes = (content.get(axis) for axis in ("methods", "settings"))
    entries = [entry for axis in axes if isinstance(axis, dict) for entry in axis.values()]
    for options, key in product([content, *entries], ("config", "extends")):
        if isinstance(options, dict):
            neighbour = path.parent / str(options.get(key))
            if neighbour.is_file():
                options[key] = str(neighbour.absolute())
    if "extends" not in content:
        return content
    parent = _load(find_config(str(content["extends"])), (*children, path.resolve()))
    return {key: value for key, value in parent.items() if key not in content} | content


class _UniqueKeyLoader(yaml.SafeLoader):
    """Refuses a repeated key. PyYAML would silently keep the last of two methods of one name."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            name = str(key.value)
            require(name not in seen, f"Line {key.start_mark.line + 1} repeats the key {name}.")
            seen.add(name)
        return node


def _parse_mapping(axis: str, content: Any) -> dict[str, Options]:
    require(content, f"`{axis}` is empty.")
    require(
        isinstance(content, dict)
        and all(isinstance(value, dict | None) for value in content.values()),
        f"`{axis}` must map names to options, such as `Mine: {{method: FedAvg}}`.",
    )
    return {str(name): options or {} for name, options in content.items()}


def _parse_list(axis: str, content: Any, kind: type = object) -> list[Any]:
    require(content not in (None, []), f"`{axis}` is empty.")
    require(
        isinstance(content, list) and all(isinstance(value, kind) for value in content),
        f"`{axis}` must be a list of {TYPE_NAMES[kind]}, not {content}.",
    )
    require(len(set(map(_format_value, content))) == len(content), f"`{axis}` lists a value twice.")
    return content


def _expand_grid(content: Any) -> dict[str, Options]:
    """Return every combination of the values, named like `rate 0.3, alpha 1`."""
    require(content and isinstance(content, dict), "`grid` must map options to lists of values.")
    axes = {str(key): _parse_list(f"grid: {key}", values) for key, values in content.items()}
    require(
        math.prod(map(len, axes.values())) <= MAX_GRID_POINTS,
        f"`grid` may have {MAX_GRID_POINTS:,} combinations at most.",
    )
    short_names = [key.rpartition(".")[2] for key in axes]
    names = short_names if len(set(short_names)) == len(axes) else list(axes)
    points: dict[str, Options] = {}
    for values in product(*axes.values()):
        labels = [
            f"{name} {_format_value(value)}" for name, value in zip(names, values, strict=True)
        ]
        points[", ".join(labels)] = dict(zip(axes, values, strict=True))
    return points


def _to_flags(options: Options, other_keys: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the options as flags. A `config` comes first, so that the others override it."""
    for key, value in sorted(options.items(), key=lambda item: item[0] != "config"):
        require(
            str(key).partition(".")[0] in FIT_KEYS,
            f"Unknown key `{key}`. Expected one of: {', '.join((*other_keys, *FIT_KEYS))}.",
        )
        yield f"--{key}={_format_value(value)}"


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
