"""A site's end of the connection. It connects again whenever the coordinator has gone."""

import logging
import ssl
import time
from functools import partial
from http import HTTPStatus
from pathlib import Path

from websockets import InvalidStatus, WebSocketException
from websockets.sync.client import connect

from fedbeat.errors import UserError
from fedbeat.sites.address import Address
from fedbeat.sites.gate import CHALLENGE, PATH, proof
from fedbeat.sites.keys import AUTHORITY, site_key
from fedbeat.sites.link import PING_SECONDS, QUIET, send
from fedbeat.sites.site import Site
from fedbeat.sites.wire import Garbled, from_bytes, to_bytes

log = logging.getLogger(__name__)

RETRY_SECONDS, REMINDER_SECONDS = 0.3, 60
TLS_AT_ONE_END = "Give --keys to both ends, or to neither."


def attend(site: Site, address: Address, keys: Path | None) -> None:
    """Answer the coordinator until it ends the run."""
    log.info("Waiting for the coordinator at %s.", address)
    reminded = time.monotonic()
    while site.outcome is None:
        try:
            _answer(site, address, keys)
        except (WebSocketException, OSError) as error:
            _require_hope(error)
            if time.monotonic() - reminded > REMINDER_SECONDS:
                reminded = time.monotonic()
                log.info("No answer from the coordinator: %s. Trying again.", error)
            time.sleep(RETRY_SECONDS)
    if isinstance(site.outcome, UserError):
        raise site.outcome


def _answer(site: Site, address: Address, keys: Path | None) -> None:
    opening = partial(
        connect,
        f"{'wss' if keys else 'ws'}://{address}{PATH}",
        ssl=ssl.create_default_context(cafile=keys / AUTHORITY) if keys else None,
        proxy=None if address.is_loopback else True,
        max_size=None,
        compression=None,
        ping_timeout=PING_SECONDS,
        logger=QUIET,
    )
    headers = {}
    if keys:
        try:
            with opening():
                raise UserError("The coordinator asks for no key. Is it fedbeat's?")
        except InvalidStatus as refusal:
            if CHALLENGE not in refusal.response.headers:
                raise
            headers = proof(refusal.response.headers[CHALLENGE], site_key(keys))
    with opening(additional_headers=headers) as connection:
        while site.outcome is None:
            try:
                message = from_bytes(connection.recv(decode=False))
            except Garbled as error:
                raise UserError("The coordinator's messages cannot be read.") from error
            send(connection, to_bytes(site.answer(message)))


def _require_hope(error: Exception) -> None:
    """Stop where trying again is of no use."""
    status = error.response.status_code if isinstance(error, InvalidStatus) else None
    if status == HTTPStatus.FORBIDDEN:
        raise UserError("The coordinator has not registered this site's key.")
    if status == HTTPStatus.NOT_FOUND:
        raise UserError("What listens there is no coordinator of this version of fedbeat.")
    if isinstance(error, ssl.SSLCertVerificationError):
        raise UserError(
            f"The coordinator's certificate is refused: {error.verify_message}. It must be for "
            f"this address and from {AUTHORITY}, and this machine's date must be right."
        )
    if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
        raise UserError(f"There is no TLS at this address: {error.reason}. {TLS_AT_ONE_END}")
