"""A dry run: the whole run in one process, in which copies of a site stand in for the others."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedbeat.blueprint import Blueprint
from fedbeat.data.options import FederatedData
from fedbeat.errors import UserError
from fedbeat.federation.stage import Method
from fedbeat.federation.trainer import StageTrainer
from fedbeat.notices import capture_warnings
from fedbeat.sites.address import DEFAULT_ADDRESS, Address
from fedbeat.sites.coordinator import Coordinator
from fedbeat.sites.site import Site
from fedbeat.sites.waiting import in_thread
from fedbeat.sites.wire import from_bytes, to_bytes

_ONE_AT_A_TIME = threading.Lock()
SECONDS, MOST_MB = 60, 2**20


@dataclass(eq=False)
class StandIn:
    """A `Node` with no connection."""

    site: Site
    key_name: str = ""
    is_open: bool = True

    def ask(self, content: bytes) -> Future[bytes]:
        future = Future[bytes]()
        with _ONE_AT_A_TIME:
            future.set_result(to_bytes(self.site.answer(from_bytes(content))))
        return future


def rehearsed(
    name: str,
    site_in: Callable[[Path, str], Site],
    trainer: StageTrainer,
    parts: tuple[Method, FederatedData, Blueprint | None],
    seed: int,
) -> str:
    """The record that the site would have. `site_in` makes one of that name in an empty folder."""
    others = trainer.privacy.min_sites - 1 if trainer.privacy else 0
    names = [name, *(f"{name}, copy {number + 1}" for number in range(others))]
    with TemporaryDirectory() as folder, capture_warnings():  # Each copy would say all again.
        sites = [site_in(Path(folder, str(at)), each) for at, each in enumerate(names)]
        address, listen = Address.parse(DEFAULT_ADDRESS), partial(greeting, sites)
        coordinator = Coordinator(address, len(sites), None, SECONDS, MOST_MB, listen)
        try:
            coordinator.serve(trainer, *parts, seed, Path(folder, "coordinator"))
        except UserError as error:  # The site's own error says more.
            outcome = sites[0].outcome
            is_own = isinstance(outcome, UserError) and str(error) not in str(outcome)
            raise outcome if is_own else error from None  # type: ignore[misc]
        return sites[0].record.path.read_text("utf-8")


@contextmanager
def greeting(sites: Sequence[Site], *arguments: Any) -> Iterator[None]:
    """In place of `listening`, whose last argument greets a node."""
    for site in sites:
        in_thread(partial(arguments[-1], StandIn(site)))
    yield
