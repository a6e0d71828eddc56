"""A site's end of the connection. It connects again whenever the coordinator has gone."""

import logging
import time
from contextlib import ExitStack
from functools import partial

from websockets import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection

from fedbeat.errors import UserError
from fedbeat.sites.connection.diagnosis import diagnose
from fedbeat.sites.connection.dialing import Route, dial
from fedbeat.sites.connection.frames import cut_off, send
from fedbeat.sites.site import Site
from fedbeat.sites.waiting import call_interruptibly
from fedbeat.sites.wire import MalformedMessage, from_bytes, to_bytes

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.3


def answer_coordinator(site: Site, route: Route) -> None:
    """Answer the coordinator until it ends the run, or until the link proves unable to work."""
    through = f", through the proxy {route.proxy.address}" if route.proxy else ""
    log.info("Waiting for the coordinator at %s%s.", route.address, through)
    has_connected, logged_reasons = False, set[str]()
    while site.outcome is None:
        with ExitStack() as stack:
            try:
                connection = stack.enter_context(dial(route))
            except (WebSocketException, OSError) as error:
                reason = diagnose(error, route, has_connected)
                if reason not in logged_reasons:
                    logged_reasons.add(reason)
                    log.info("No coordinator yet: %s. Trying until there is one.", reason)
            else:
                has_connected = True
                logged_reasons.clear()
                _answer_until_closed(site, connection)
        if site.outcome is None:
            time.sleep(RETRY_SECONDS)
    if isinstance(site.outcome, UserError):
        raise site.outcome


def _answer_until_closed(site: Site, connection: ClientConnection) -> None:
    try:
        while site.outcome is None:
            content = call_interruptibly(partial(connection.recv, decode=False))
            reply = to_bytes(site.answer(from_bytes(content)))
            call_interruptibly(partial(send, connection, reply))
    except ConnectionClosed:
        if site.outcome is None:
            log.info("The connection to the coordinator was lost. Connecting again.")
    except MalformedMessage as error:
        raise UserError("The coordinator's messages cannot be read.") from error
    except KeyboardInterrupt:
        cut_off(connection)
        raise
