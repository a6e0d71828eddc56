"""A class with its arguments, which can be stored and compared before anything is built."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from fedbeat.errors import UserError, require

T = TypeVar("T")

# The arguments of a network that are filled in from the data.
ARGUMENTS_FROM_DATA = ("input_shape", "num_classes", "vocabulary_size", "pretrained")


class Blueprint:
    """A recipe for a network, an optimiser or a module. Calling the blueprint builds the object.

    Args:
        target: A class, a function, or the dotted path of one. A bare name is looked up in
            `fedbeat`.
        init_args: The keyword arguments of `target`.
    """

    def __init__(self, target: Callable[..., Any] | str, /, **init_args: Any) -> None:
        self.target = _import_target(target) if isinstance(target, str) else target
        self.init_args = init_args

    @classmethod
    def of(cls, value: "Buildable") -> "Blueprint":
        """Convert a name, a class, a `functools.partial` or `{class_path, init_args}`."""
        if isinstance(value, Blueprint):
            return value
        if isinstance(value, partial):
            return cls(value.func, **value.keywords)
        if isinstance(value, Mapping):
            require(
                "class_path" in value and set(value) <= {"class_path", "init_args"},
                f"Expected the keys class_path and init_args, not {sorted(value)}.",
            )
            return cls(value["class_path"], **value.get("init_args", {}))
        require(
            isinstance(value, str) or hasattr(value, "__qualname__"),
            f"Pass the class {type(value).__name__} or a functools.partial of it, not an "
            "instance: each run builds a new instance from its seed.",
        )
        return cls(value)

    def __call__(self, *args: Any, **overrides: Any) -> Any:
        return self.target(*args, **{**self.init_args, **overrides})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blueprint) and vars(self) == vars(other)

    def __repr__(self) -> str:
        arguments = "".join(f", {name}={value!r}" for name, value in self.init_args.items())
        return f"Blueprint({self.target.__name__}{arguments})"

    def with_arguments(self, **arguments: Any) -> "Blueprint":
        """Return a copy with more arguments.

        An argument is ignored if the target does not take it, or if the blueprint has it already.
        """
        parameters = inspect.signature(self.target).parameters
        accepted = {name: value for name, value in arguments.items() if name in parameters}
        return Blueprint(self.target, **{**accepted, **self.init_args})

    def with_defaults(self) -> "Blueprint":
        """Return a copy that lists the target's default arguments, where YAML can hold them."""
        parameters = inspect.signature(self.target).parameters
        defaults = {
            name: parameter.default
            for name, parameter in parameters.items()
            if name not in ARGUMENTS_FROM_DATA
            and isinstance(parameter.default, int | float | str | tuple | None)
        }
        return self.with_arguments(**defaults)


Buildable = Blueprint | Callable[..., Any] | Mapping[str, Any] | str


def instantiate(value: T | Buildable, kind: type[T]) -> T:
    """Return the value if it is an instance of `kind`, and otherwise build one from the value.

    Blueprints also come out of checkpoints, so the target is checked before it is called.
    """
    if isinstance(value, kind):
        return value
    blueprint = Blueprint.of(value)  # type: ignore[arg-type]
    target = blueprint.target
    result_type = (
        target if isinstance(target, type) else inspect.signature(target).return_annotation
    )
    require(
        isinstance(result_type, type) and issubclass(result_type, kind),
        f"{target.__name__} is neither a subclass of {kind.__name__} nor a function annotated "
        "to return one.",
    )
    return blueprint()


def _import_target(path: str) -> Callable[..., Any]:
    try:
        return pkgutil.resolve_name(path if "." in path else f"fedbeat.{path}")
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot find the class {path}: {error}. Give the name of one of fedbeat's classes, "
            "or a dotted path that Python can import."
        ) from error
