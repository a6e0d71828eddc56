"""Output that never ends a command, whatever its encoding and whether or not anyone reads it."""

import errno
import io
import logging
import re
import sys
import textwrap
from typing import Any

from fedbeat.notices import Minor, rank_warning

# All control codes but the tab and the line feed.
CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
MAX_WARNINGS_REPEATED, MAX_WARNING_LENGTH = 3, 300
# The first warning of each kind that the command has shown, but for the minor ones.
_warnings: dict[str, logging.LogRecord] = {}


def prepare_output() -> None:
    """Escape what cannot be encoded, survive a closed pipe, and log to standard error."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if not isinstance(stream, io.TextIOWrapper):
            continue
        stream.reconfigure(errors="backslashreplace")
        if stream is getattr(sys, f"__{name}__") and not stream.isatty():
            pipe = io.BufferedWriter(_TolerantPipe(stream.fileno(), "w", closefd=False))
            text = io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)
            setattr(sys, name, text)
    logger = logging.getLogger("fedbeat")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
    _warnings.clear()


def summarize_warnings() -> list[str]:
    """Return a line for each of the command's most serious warnings, and one for the rest."""
    ranked = sorted(_warnings.values(), key=rank_warning)
    lines = [
        textwrap.shorten(_printable(record), MAX_WARNING_LENGTH, placeholder=" ... (see above)")
        for record in ranked[:MAX_WARNINGS_REPEATED]
    ]
    if len(ranked) > len(lines):
        lines.append("More warnings are above.")
    return lines


def _printable(record: logging.LogRecord) -> str:
    return CONTROL_CODES.sub(" ", record.getMessage())


class _TolerantPipe(io.FileIO):
    """Drops what is written once its reader has gone, as after `| head`."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows gives the second.
                raise
            return len(content)


class _StderrHandler(logging.Handler):
    """Looks up standard error at each record, since the progress display redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        if prefix and not isinstance(record.msg, Minor):
            # Warnings that differ only in their numbers, such as the round, are of one kind.
            _warnings.setdefault(re.sub(r"\b\d+\b", "", record.getMessage()), record)
        # One write, so that the lines of two threads cannot run into each other.
        print(f"{prefix}{_printable(record)}\n", end="", file=sys.stderr)
