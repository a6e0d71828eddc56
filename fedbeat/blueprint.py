"""A class and its arguments, kept apart so that they can be stored, compared and built later."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from fedbeat.errors import UserError, require

T = TypeVar("T")

# The arguments of a network that are filled in from the data.
FROM_DATA = ("input_shape", "num_classes", "vocabulary_size", "pretrained")


class Blueprint:
    """How to build a network, an optimiser or a module. Calling it builds one.

    Args:
        target: A class, a function, or the dotted path of one. A bare name is looked up in
            `fedbeat`.
        init_args: Its keyword arguments.
    """

    def __init__(self, target: Callable[..., Any] | str, /, **init_args: Any) -> None:
        self.target = _resolve(target) if isinstance(target, str) else target
        self.init_args = init_args

    @classmethod
    def of(cls, value: "Buildable") -> "Blueprint":
        """Accept a name, a class, a `functools.partial` or `{class_path, init_args}`."""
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
            "instance: each run builds its own from the seed.",
        )
        return cls(value)

    def __call__(self, *args: Any, **more: Any) -> Any:
        return self.target(*args, **{**self.init_args, **more})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blueprint) and vars(self) == vars(other)

    def __repr__(self) -> str:
        arguments = "".join(f", {name}={value!r}" for name, value in self.init_args.items())
        return f"Blueprint({self.target.__name__}{arguments})"

    def given(self, **facts: Any) -> "Blueprint":
        """A copy that also passes those of the facts which the target takes and still lacks."""
        accepted = inspect.signature(self.target).parameters
        taken = {name: value for name, value in facts.items() if name in accepted}
        return Blueprint(self.target, **{**taken, **self.init_args})

    def with_defaults(self) -> "Blueprint":
        """A copy that spells out the plain defaults, as a resolved config does."""
        parameters = inspect.signature(self.target).parameters
        defaults = {
            name: each.default
            for name, each in parameters.items()
            if name not in FROM_DATA and isinstance(each.default, int | float | str | tuple | None)
        }
        return self.given(**defaults)


Buildable = Blueprint | Callable[..., Any] | Mapping[str, Any] | str


def built(value: T | Buildable, kind: type[T]) -> T:
    """The value itself if it is a `kind` already, else a `kind` built from it.

    Blueprints also come out of checkpoints, so the target is checked before it is called.
    """
    if isinstance(value, kind):
        return value
    blueprint = Blueprint.of(value)  # type: ignore[arg-type]
    target = blueprint.target
    product = target if isinstance(target, type) else inspect.signature(target).return_annotation
    require(
        isinstance(product, type) and issubclass(product, kind),
        f"{target.__name__} is neither a subclass of {kind.__name__} nor a function annotated "
        "to return one.",
    )
    return blueprint()


def _resolve(path: str) -> Callable[..., Any]:
    try:
        return pkgutil.resolve_name(path if "." in path else f"fedbeat.{path}")
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot find the class {path}: {error}. Give the name of one of fedbeat's classes, "
            "or a dotted path that Python can import."
        ) from error
