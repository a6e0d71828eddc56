"""Adding up what clients send."""

from collections.abc import Mapping
from typing import Any


def added(total: Any, more: Any) -> Any:
    """The sum of two numbers or tensors, or of two lists or dicts of them. None is nothing."""
    if total is None or more is None:
        return more if total is None else total
    if isinstance(more, Mapping):
        return {key: added(total.get(key), more.get(key)) for key in {**total, **more}}
    if isinstance(more, list):
        return [added(*pair) for pair in zip(total, more, strict=True)]
    return total + more
