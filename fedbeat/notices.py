"""Rank fedbeat's warnings, and capture them instead of showing them.

A warning's text carries its rank, as in `log.warning(Serious("Client %s is left out."), name)`, so
the rank also survives in a source's notices.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler


class Serious(str):
    """The text of a warning that the model or its scores may be wrong, or that data is exposed."""


class Minor(str):
    """The text of a warning that needs no action: what it tells of is usual, or has passed."""


class GapCounts(Minor):
    """The text of a warning with exact counts of gaps. Reports are shared, and leave it out."""


def rank_warning(record: logging.LogRecord) -> int:
    """Return a key that sorts serious warnings first and minor ones last."""
    return isinstance(record.msg, Minor) - isinstance(record.msg, Serious)


@contextmanager
def capture_warnings() -> Iterator[list[str]]:
    """Silence fedbeat's log in a block. The yielded list then gets the warnings, by rank."""
    handler = BufferingHandler(capacity=10_000)
    handler.setLevel(logging.WARNING)
    logger = logging.getLogger("fedbeat")
    previous = logger.handlers, logger.propagate
    warnings: list[str] = []
    logger.handlers, logger.propagate = [handler], False
    try:
        yield warnings
    finally:
        logger.handlers, logger.propagate = previous
        for record in sorted(handler.buffer, key=rank_warning):
            rank = type(record.msg) if isinstance(record.msg, Serious | Minor) else str
            warnings.append(rank(record.getMessage()))
