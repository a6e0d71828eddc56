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

OWN_KEYS = ("methods", "settings", "grid", "seeds", "figures", "extends", "format_version")
SHARED_KEYS = ("config", "method", "network", "data", "trainer")
KINDS = {object: "values", int: "whole numbers", str: "names"}
MOST_SETTINGS = 1000


@dataclass(frozen=True)
class ComparisonFile:
    """`flags` holds the arguments of `fit` for each method and setting, by their names.

    `swept` holds, by setting, the grid's flags for methods' options, which not all methods have.
    """

    flags: dict[tuple[str, str], list[str]]
    swept: dict[str, list[str]]
    seeds: list[int]
    figures: list[str]

    @classmethod
    def read(cls, path: Path) -> "ComparisonFile":
        try:
            return cls._of(_content(path))
        except (UserError, yaml.YAMLError) as error:
            raise UserError(f"{path}: {error}") from error

    @classmethod
    def _of(cls, content: Options) -> "ComparisonFile":
        shared = {key: value for key, value in content.items() if key not in OWN_KEYS}
        common = list(_flags(shared, OWN_KEYS))
        require("methods" in content, "It lists no `methods`. For a single run, use `fedbeat fit`.")
        methods = content["methods"]
        if isinstance(methods, list):
            methods = {name: {"method": name} for name in _listed("methods", methods, str)}
        methods = _named("methods", methods)
        settings = _named("settings", content.get("settings", {"": None}))
        points = _grid(content["grid"]) if "grid" in content else {"": {}}
        flags, swept = dict[tuple[str, str], list[str]](), {}
        for (setting, options), (point, values) in product(settings.items(), points.items()):
            name, grid = ", ".join(filter(None, (setting, point))), list(_flags(values))
            swept[name] = [flag for flag in grid if flag.startswith("--method.")]
            rest = [*_flags(options), *(flag for flag in grid if flag not in swept[name])]
            flags |= {
                (method, name): [*common, *_flags(own), *rest] for method, own in methods.items()
            }
        seeds = _listed("seeds", content.get("seeds", [1, 2, 3]), int)
        figures = _listed("figures", content["figures"], str) if "figures" in content else []
        return cls(flags, swept, seeds, figures)


def _content(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The file's keys over those of the file that it extends."""
    require(path.resolve() not in children, f"{path} extends itself.")
    content = yaml.load(path.read_bytes(), _EachKeyOnce)
    require(isinstance(content, dict), "Expected keys such as `methods` and `seeds`.")
    require_known_format({"format_version": 1, **content}, path)
    axes = (content.get(axis) for axis in ("methods", "settings"))
    entries = [each for axis in axes if isinstance(axis, dict) for each in axis.values()]
    for options, key in product([content, *entries], ("config", "extends")):
        if isinstance(options, dict) and (beside := path.parent / str(options.get(key))).is_file():
            options[key] = str(beside.absolute())
    if "extends" not in content:
        return content
    parent = _content(find_config(str(content["extends"])), (*children, path.resolve()))
    return {key: each for key, each in parent.items() if key not in content} | content


class _EachKeyOnce(yaml.SafeLoader):
    """PyYAML would keep the last of two methods of one name, and say nothing."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            name = str(key.value)
            require(name not in seen, f"Line {key.start_mark.line + 1} repeats the key {name}.")
            seen.add(name)
        return node


def _named(axis: str, content: Any) -> dict[str, Options]:
    require(content, f"`{axis}` is empty.")
    require(
        isinstance(content, dict) and all(isinstance(v, dict | None) for v in content.values()),
        f"`{axis}` must map names to options, such as `Mine: {{method: FedAvg}}`.",
    )
    return {str(name): options or {} for name, options in content.items()}


def _listed(axis: str, content: Any, kind: type = object) -> list[Any]:
    require(content not in (None, []), f"`{axis}` is empty.")
    require(
        isinstance(content, list) and all(isinstance(each, kind) for each in content),
        f"`{axis}` must be a list of {KINDS[kind]}, not {content}.",
    )
    require(len(set(map(_text, content))) == len(content), f"`{axis}` lists a value twice.")
    return content


def _grid(content: Any) -> dict[str, Options]:
    """Every combination of the values, named like `rate 0.3, alpha 1`."""
    require(content and isinstance(content, dict), "`grid` must map options to lists of values.")
    axes = {str(key): _listed(f"grid: {key}", values) for key, values in content.items()}
    require(
        math.prod(map(len, axes.values())) <= MOST_SETTINGS,
        f"`grid` may have {MOST_SETTINGS:,} combinations at most.",
    )
    short = [key.rpartition(".")[2] for key in axes]
    names = short if len(set(short)) == len(short) else list(axes)
    return {
        ", ".join(
            f"{name} {_text(value)}" for name, value in zip(names, values, strict=True)
        ): dict(zip(axes, values, strict=True))
        for values in product(*axes.values())
    }


def _flags(options: Options, others: tuple[str, ...] = ()) -> Iterator[str]:
    """The options as flags. A `config` comes first, so that the others override it."""
    for key, value in sorted(options.items(), key=lambda item: item[0] != "config"):
        require(
            str(key).partition(".")[0] in SHARED_KEYS,
            f"Unknown key `{key}`. Expected one of: {', '.join((*others, *SHARED_KEYS))}.",
        )
        yield f"--{key}={_text(value)}"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
