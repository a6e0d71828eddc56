"""The coordinator's line to the nodes: a SuperLink behind the gateway."""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import httpx

from fedbeat.errors import UserError, require
from fedbeat.federation.message import Message
from fedbeat.sites import keys as key_files
from fedbeat.sites.address import Address
from fedbeat.sites.flower import Grid, ObjectPullError
from fedbeat.sites.gateway import Gateway
from fedbeat.sites.processes import LOOPBACK, Program
from fedbeat.sites.wire import Garbled, from_records, to_records

T = TypeVar("T")


class Silence(Exception):
    """A node gave no reply in time. The text is the rest of a sentence about it."""


class Refused(Exception):
    """A node's reply is not taken. The text is the rest of a sentence about it."""


@dataclass(frozen=True)
class Link:
    grid: Grid
    gateway: Gateway
    most_bytes: int

    def ask(self, messages: Mapping[int, Message], seconds: float) -> dict[int, Future[Message]]:
        """Send each node its message. A reply is tied to that message, and counts for no other."""
        contents = {id(each): each for each in messages.values()}
        records = {key: to_records(each) for key, each in contents.items()}
        deadline = time.monotonic() + seconds
        try:
            ids = self.grid.push({n: records[id(each)] for n, each in messages.items()}, seconds)
        except httpx.HTTPError as error:
            raise _lost(error) from error
        self.gateway.sent += 1
        return {node: in_thread(partial(self._reply, sent, deadline)) for node, sent in ids.items()}

    def _reply(self, sent: str, deadline: float) -> Message:
        too_large = Refused(f"sent more than --max_reply_mb, {self.most_bytes / 2**20:g}.")
        try:
            while sent and (left := deadline - time.monotonic()) > 0:
                if (reply := self.grid.pull(sent, self.most_bytes, left)) is None:
                    with self.gateway.heard:
                        self.gateway.heard.wait(min(left, 0.5))
                    continue
                if reply.has_error():
                    break
                message = from_records(reply.content)
                if message.nbytes > self.most_bytes:
                    raise too_large
                return message
        except OverflowError:
            raise too_large from None
        except ObjectPullError:
            pass
        except httpx.TransportError as error:
            raise _lost(error) from error
        except (Garbled, ValueError, KeyError, TypeError, httpx.HTTPStatusError) as error:
            raise Refused("sent a reply that cannot be read.") from error
        raise Silence("is gone, or did not reply in time.")


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Unlike a pool's, this thread never holds up the end of the program."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextmanager
def opened(address: Address, keys: Path | None, folder: Path, most_bytes: int) -> Iterator[Link]:
    """Listen at the address. With `keys`, by TLS, and for registered sites alone."""
    registered = key_files.registered_keys(keys) if keys else {}
    gateway = Gateway(registered.values(), most_bytes)
    with ExitStack() as stack:
        stack.enter_context(gateway.listening(address, keys))
        authority, flags = None, ["--insecure"]
        if keys:  # Flower checks keys only over TLS, so the inner hop gets a certificate too.
            inner = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            authority = key_files.make_certificate(inner, [LOOPBACK])
            flags = [
                "--enable-supernode-auth",
                f"--ssl-ca-certfile={inner / key_files.AUTHORITY}",
                f"--ssl-certfile={inner / key_files.CERTIFICATE}",
                f"--ssl-keyfile={inner / key_files.CERTIFICATE_KEY}",
            ]
        superlink = stack.enter_context(Program("flower-superlink", flags, folder))
        require(superlink.wait_until_listening(), f"Flower did not start. See {superlink.log}.")
        grid = stack.enter_context(closing(Grid(superlink.address, authority, registered)))
        gateway.connect(superlink.address, authority)
        yield Link(grid, gateway, most_bytes)


def _lost(error: Exception) -> UserError:
    return UserError(f"Flower's SuperLink failed: {error}. The same command again resumes.")
