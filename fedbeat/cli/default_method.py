"""The method of a command that names none."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Any

from fedbeat.cli.arguments import CONFIG, parsed, split
from fedbeat.cli.configs import find_config
from fedbeat.errors import UserError
from fedbeat.federation.aggregation.options import Aggregation
from fedbeat.methods.joint_transition import JointTransition
from fedbeat.runs.run import Run


def default_method(arguments: Sequence[str]) -> str:
    """Auto, unless the command builds on a run of JointTransition or has options that need it."""
    options = dict(_options(arguments))
    own = {f"method.{each.name}" for each in fields(JointTransition)}
    for_weights = (
        value not in (each.default, None, [])
        for each in fields(Aggregation)
        for name, value in options.items()
        if name.split(".")[:2] == ["trainer", each.name]
    )
    stored = (_method_of(options.get(name)) for name in ("run_dir", "from_run"))
    is_needed = any(for_weights) or any(".".join(n.split(".")[:2]) in own for n in options)
    return "JointTransition" if is_needed or "JointTransition" in stored else "Auto"


def _options(arguments: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """All that flags and configs set, by dotted names."""
    for flag, value in pairwise(split(arguments)):
        if flag in CONFIG:
            yield from _flattened(parsed(find_config(value).read_bytes()))
        elif flag in ("--run_dir", "--from_run"):
            yield flag[2:], value
        elif flag.startswith("--"):
            yield from _flattened({flag[2:].rstrip("+"): parsed(value)})


def _flattened(content: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(content, dict):
        yield name.replace(".init_args", "").lstrip("."), content
        return
    for key, value in content.items():
        yield from _flattened(value, f"{name}.{key}")


def _method_of(run_dir: object) -> str | None:
    with suppress(UserError):  # Whatever is wrong with the folder, `fit` will say.
        if run_dir and any(Path(str(run_dir)).glob("*/*.ckpt")):
            return Run(str(run_dir)).summary["method"]
    return None
