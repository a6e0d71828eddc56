"""Output that never ends a command, whatever its encoding and whether or not anyone reads it."""

import errno
import io
import logging
import sys
from typing import Any


def prepare_output() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if not isinstance(stream, io.TextIOWrapper):
            continue
        stream.reconfigure(errors="backslashreplace")
        if stream is getattr(sys, f"__{name}__") and not stream.isatty():
            pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(pipe, stream.encoding, stream.errors, None, True))
    logger = logging.getLogger("fedbeat")
    logger.handlers = [_Log()]
    logger.setLevel(logging.INFO)


class _Pipe(io.FileIO):
    """Drops what is written once its reader has gone, as after `| head`."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows gives the second.
                raise
            return len(content)


class _Log(logging.Handler):
    """Looks up standard error at each record, since the progress display redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)
