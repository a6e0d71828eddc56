"""What a program can see of the installed fedbeat, as a set of lines. A release may only add."""

import argparse
import inspect
from contextlib import suppress
from unittest.mock import patch

import jsonargparse

import fedbeat as fb
from fedbeat.cli.configs import SHIPPED
from fedbeat.cli.main import COMMANDS, main


def surface():
    return {*names(), *flags(), *configs()}


def names():
    public = {name: getattr(fb, name) for name in fb.__all__}
    public |= {f"plots.{name}": getattr(fb.plots, name) for name in fb.plots.__all__}
    for name, thing in public.items():
        yield f"name {name}"
        if callable(thing):
            yield f"path {thing.__module__}.{thing.__name__}"
            yield from arguments(name, thing)
        if isinstance(thing, type):
            yield from members(name, thing)


def members(name, kind):
    """Those that fedbeat defines, and not what a class inherits from torch or Lightning."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("fedbeat")]
    for member in {each for base in ours for each in vars(base)}:
        if member == "__call__" or not member.startswith("_"):
            yield f"member {name}.{member}"
            if inspect.isfunction(method := getattr(kind, member, None)) or inspect.ismethod(
                method
            ):
                yield from arguments(f"{name}.{member}", method)


def arguments(name, function):
    """Each argument, its position if it has one, and whether it may be left out."""
    with suppress(ValueError):  # An exception has no signature.
        for position, each in enumerate(inspect.signature(function).parameters.values()):
            yield f"argument {name}({each.name})"
            if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
                yield f"position {name}({each.name}) {position}"
            if each.default is each.empty and each.kind not in (
                each.VAR_POSITIONAL,
                each.VAR_KEYWORD,
            ):
                yield f"required {name}({each.name})"


def flags():
    """From each command's parser, since its help need not list them all."""
    for command in COMMANDS:
        found = []

        def note(parser, *_, found=found):
            found.extend(parser._option_string_actions)

        with (
            patch.object(argparse.ArgumentParser, "print_help", note),
            patch.object(jsonargparse.ArgumentParser, "print_help", note, create=True),
            suppress(SystemExit),
        ):
            main([command, "--help"])
        yield f"command {command}"
        if command not in STAGE_COMMANDS:
            yield from (f"flag {command} {flag}" for flag in found)


# They take the flags of `fit`.
STAGE_COMMANDS = {
    *("inspect", "warmup", "extract", "estimate", "correct"),
    *("public", "private", "collaborate", "control", "pooled"),
}


def configs():
    for path in SHIPPED.rglob("*.yaml"):
        yield f"config {path.relative_to(SHIPPED).with_suffix('').as_posix()}"
