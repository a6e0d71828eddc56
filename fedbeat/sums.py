"""Adding up what clients send."""

from collections.abc import Iterable, Mapping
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


def sum_of_counts(answers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Add up nested dicts of counts, in a time that grows only with their sizes."""
    total: dict[str, Any] = {}
    for counts in answers:
        _add_onto(total, counts)
    return total


def _add_onto(total: dict[str, Any], counts: Mapping[str, Any]) -> None:
    for key, count in counts.items():
        if isinstance(count, Mapping):
            _add_onto(total.setdefault(key, {}), count)
        else:
            total[key] = total.get(key, 0) + count
