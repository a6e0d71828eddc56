"""Adding up what clients send."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any


def sum_nested(answers: Iterable[Mapping[str, Any] | None]) -> dict[str, Any]:
    """Add up nested dicts of numbers and lists, whose keys may differ. None adds nothing."""
    return reduce(_add, answers, {})


def _add(total: Any, more: Any) -> Any:
    """Return the sum. The total's dicts are changed in place, so it takes the time of `more`."""
    if isinstance(more, int):  # Most are, and the test for a Mapping is slow.
        return more if total is None else total + more
    if isinstance(more, Mapping):
        total = total or {}
        for key, value in more.items():
            total[key] = _add(total.get(key), value)
        return total
    if total is None or more is None:
        return more if total is None else total
    if isinstance(more, list):
        return [_add(*pair) for pair in zip(total, more, strict=True)]
    return total + more
