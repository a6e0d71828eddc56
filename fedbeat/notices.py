"""Keeping what fedbeat logs, in place of showing it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler


@contextmanager
def collected() -> Iterator[list[str]]:
    """Once the block has ended, the list holds its warnings."""
    logger, kept = logging.getLogger("fedbeat"), BufferingHandler(capacity=10_000)
    kept.setLevel(logging.WARNING)
    before, warnings = (logger.handlers, logger.propagate), list[str]()
    logger.handlers, logger.propagate = [kept], False
    try:
        yield warnings
    finally:
        logger.handlers, logger.propagate = before
        warnings += (record.getMessage() for record in kept.buffer)
