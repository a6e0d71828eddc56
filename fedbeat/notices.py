"""Capture fedbeat's log messages instead of showing them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler


@contextmanager
def capture_warnings() -> Iterator[list[str]]:
    """Silence fedbeat's log in a block. The yielded list gets the warnings when the block ends."""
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
        warnings += (record.getMessage() for record in handler.buffer)
