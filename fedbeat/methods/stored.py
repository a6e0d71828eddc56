"""A method, from the plain form in which a run's config holds it."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser, set_parsing_settings
from jsonargparse.typing import register_type

from fedbeat.blueprint import Blueprint
from fedbeat.errors import UserError
from fedbeat.federation.stage import Method
from fedbeat.settings import plain


@cache
def register_blueprint_type() -> None:
    """Let jsonargparse read a `Blueprint`, and leave it unbuilt."""
    set_parsing_settings(instantiate_subclass_spec_in_any=False)
    register_type(Blueprint, serializer=plain, deserializer=Blueprint.of)


def build_stored_method(options: Mapping[str, Any]) -> Method:
    """Build a method from its `class_path` and `init_args`."""
    register_blueprint_type()
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(Method, "method")
    try:
        return parser.instantiate(parser.parse_object({"method": options})).method
    except ArgumentError as error:
        raise UserError(
            f"Cannot build the run's method {options['class_path']}: {error}"
        ) from error
