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
from fedbeat.privacy.exposure import who_learns_what
from fedbeat.sites.address import DEFAULT_ADDRESS, Address
from fedbeat.sites.coordinator import Coordinator
from fedbeat.sites.record import wrap
from fedbeat.sites.site import Site
from fedbeat.sites.transcript import Transcript
from fedbeat.sites.waiting import in_thread
from fedbeat.sites.wire import from_bytes, to_bytes

_ONE_SITE_AT_A_TIME = threading.Lock()


@dataclass(eq=False)
class LocalConnection:
    """Stands in for a `SiteConnection`, to a site in this process."""

    site: Site
    key_name: str = ""
    is_open: bool = True
    asked_at: float | None = None

    def tell(self, content: bytes) -> None:
        """Drop the notice: in one process, no site waits for another."""

    def ask(self, content: bytes) -> Future[bytes]:
        future = Future[bytes]()
        with _ONE_SITE_AT_A_TIME:
            future.set_result(to_bytes(self.site.answer(from_bytes(content))))
        return future


def dry_run(
    name: str,
    make_site: Callable[[Path, str], Site],
    trainer: StageTrainer,
    parts: tuple[Method, FederatedData, Blueprint | None],
    seed: int,
    real_site_count: int | None,
) -> str:
    """Return who could learn what, the content that would leave the site, and its messages.

    Args:
        make_site: Gets an empty folder and a name.
        real_site_count: How many sites the real run would have, if that is known.
    """
    site_count = trainer.privacy.min_sites if trainer.privacy else 1
    names = [name, *(f"{name}, copy {number}" for number in range(1, site_count))]
    with TemporaryDirectory() as folder, capture_warnings():  # Each copy would warn again.
        sites = [make_site(Path(folder, str(index)), names[index]) for index in range(site_count)]
        transcript = sites[0].record = Transcript(Path(folder, "0"), name, sites[0].population)
        coordinator = Coordinator(
            Address.parse(DEFAULT_ADDRESS),
            site_count,
            keys=None,
            timeout=60,
            max_reply_mb=2**20,
            listen=partial(connect_in_process, sites),
        )
        try:
            coordinator.serve(trainer, *parts, seed, Path(folder, "coordinator"))
        except UserError as error:
            site_error = sites[0].outcome
            if isinstance(site_error, UserError) and str(error) not in str(site_error):
                raise site_error from None  # A site keeps the cause of its own error to itself.
            raise
    known = {"rules": {"study": parts[1].schema}}
    exposure = map(wrap, who_learns_what(trainer.privacy, real_site_count, known))
    return "\n\n".join([*exposure, *transcript.paragraphs(), *transcript.list_messages()])


@contextmanager
def connect_in_process(sites: Sequence[Site], *listen_arguments: Any) -> Iterator[None]:
    """Stand in for `listen_for_sites`, and connect these sites in this process."""
    *_, greet = listen_arguments
    for site in sites:
        in_thread(partial(greet, LocalConnection(site)))
    yield
