"""Naming the first few of many things in a message."""

from collections.abc import Callable, Collection
from itertools import islice
from typing import Any

MAX_LISTED = 10


def format_list(
    items: Collection[Any], describe: Callable[[Any], str] = str, limit: int = MAX_LISTED
) -> str:
    """Join the first few items with commas, and say how many more there are."""
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(describe, islice(items, limit))) + more
