"""A site's end of the connection. It connects again whenever the coordinator has gone."""

import logging
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from websockets import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection

from fedbeat.errors import UserError
from fedbeat.federation.message import Message
from fedbeat.sites.attendance import NOTICE, log_new_wait, parse_notice
from fedbeat.sites.connection.diagnosis import diagnose
from fedbeat.sites.connection.dialing import Route, dial
from fedbeat.sites.connection.frames import Channel, MisplacedMessage, cut_off, is_too_big
from fedbeat.sites.site import Site
from fedbeat.sites.status import COORDINATOR, Activity, Presence
from fedbeat.sites.transport import unpack_task
from fedbeat.sites.waiting import call_interruptibly
from fedbeat.sites.wire import MISFIT_ERRORS, MalformedMessage, from_bytes, sanitize, to_bytes

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.3
SECONDS_TO_WAIT_FOR_SCHEMA = 30.0


def answer_coordinator(
    site: Site, route: Route, activity: Activity | None = None, data_error: UserError | None = None
) -> None:
    """Answer the coordinator until it ends the run, or until the link proves unable to work.

    Args:
        activity: Is kept up to date with the stage, and with who is connected and waited for.
        data_error: A fault in the site's data that the coordinator's schema may settle. It is
            raised if no coordinator is there soon.
    """
    activity = activity or Activity()
    activity.presence = _without_coordinator()
    through = f", through the proxy {route.proxy.address}" if route.proxy else ""
    log.info("Waiting for the coordinator at %s%s.", route.address, through)
    has_connected, logged_reasons = False, set[str]()
    deadline = time.monotonic() + SECONDS_TO_WAIT_FOR_SCHEMA
    while site.outcome is None:
        if data_error and not has_connected and time.monotonic() > deadline:
            raise UserError(
                f"{data_error}\nIf the study's schema settles this, give it as --data.schema, or "
                "join once the coordinator runs."
            )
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
                _answer_until_closed(site, connection, activity)
                activity.presence = _without_coordinator()
        if site.outcome is None:
            time.sleep(RETRY_SECONDS)
    if isinstance(site.outcome, UserError):
        raise site.outcome


def _answer_until_closed(site: Site, connection: ClientConnection, activity: Activity) -> None:
    channel = Channel(connection, "site")
    link = {COORDINATOR: time.time()}
    activity.presence = Presence(connected=link)
    try:
        while site.outcome is None:
            message = from_bytes(call_interruptibly(channel.receive))
            if message.scalars.get("verb") == NOTICE:
                presence = parse_notice(message)
                log_new_wait(activity.presence, presence)
                activity.presence = replace(presence, connected={**link, **presence.connected})
            else:
                reply = to_bytes(_carry_out(site, message, activity))
                call_interruptibly(partial(channel.send, reply))
    except MisplacedMessage:
        log.warning("A message is replayed or from another run. Connecting again.")
        cut_off(connection)
    except ConnectionClosed as closed:
        if is_too_big(closed):
            raise UserError("The coordinator sent more than --max_order_mb.") from closed
        if site.outcome is None:
            log.info("The connection to the coordinator was lost. Connecting again.")
    except MalformedMessage as error:
        raise UserError("The coordinator's messages cannot be read.") from error
    except KeyboardInterrupt:
        cut_off(connection)
        raise


def _carry_out(site: Site, order: Message, activity: Activity) -> Message:
    """Return the site's reply. An order that lacks what its verb needs ends the site."""
    verb = sanitize(order.scalars.get("verb"))
    try:
        if verb == "task":
            call, _ = unpack_task(order)
            activity.enter(sanitize(call.stage), call.round)
        return site.answer(order)
    except UserError:
        raise
    except MISFIT_ERRORS as error:
        reason = sanitize(repr(error))
        raise UserError(f"The coordinator's order `{verb}` is malformed: {reason}") from error


def _without_coordinator() -> Presence:
    return Presence(awaited={COORDINATOR: time.time()})
