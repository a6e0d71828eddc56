"""Why a connection could not be opened, and whether waiting can help."""

import socket
import ssl
from dataclasses import replace
from http import HTTPStatus
from http.client import responses

from websockets import (
    InvalidMessage,
    InvalidProxyMessage,
    InvalidProxyStatus,
    ProxyError,
    Response,
    WebSocketException,
)

from fedbeat.errors import UserError, require
from fedbeat.sites.address import Protection
from fedbeat.sites.certificates import AUTHORITY_FILE
from fedbeat.sites.connection.dialing import (
    SAME_USER_REMEDY,
    HttpRefusal,
    Route,
    read_header,
    request_connection,
)
from fedbeat.sites.connection.gate import PROTECTION
from fedbeat.sites.connection.proxy import PROXY_FORM, Proxy
from fedbeat.sites.wire import sanitize

# What a proxy answers while the coordinator is not up, or while it is busy itself.
TRANSIENT_STATUSES = {408, 429, 502, 503, 504}
# The same in SOCKS5 (RFC 1928: failure, unreachable, refused, TTL expired) and SOCKS4 (failed).
TRANSIENT_SOCKS_CODES = {1, 3, 4, 5, 6, 91}
HTTPS_PORT = 443
SAME_FLAGS = "Give --keys or --insecure to both ends, or to neither."
BYPASS = "If the coordinator can be reached without the proxy, add its host to NO_PROXY."


def diagnose(error: Exception, route: Route, has_connected: bool) -> str:
    """Return the reason for a transient failure. Raise `UserError` for a permanent one.

    Args:
        has_connected: Whether this route has worked before, so that its names and ports are right.
    """
    if isinstance(error, HttpRefusal):
        return _diagnose_refusal(error.response, route)
    if route.proxy and isinstance(error, ProxyError):
        return _diagnose_proxy(error, route, route.proxy, has_connected)
    if _is_hang_up(error):
        _require_same_encryption(route)
        return "the connection was closed without an answer"
    if isinstance(error, ssl.SSLError) and route.tls:
        raise UserError(_describe_tls_error(error, route))
    if isinstance(error, WebSocketException):
        raise UserError(f"What listens at {route.address} is no coordinator. Check --address.")
    reason = sanitize(getattr(error, "strerror", None) or error)
    if not has_connected:
        _require_known_hosts(error, reason, route)
    return reason


def _diagnose_refusal(response: Response, route: Route) -> str:
    """Judge an HTTP answer from the coordinator, or from a reverse proxy in front of it."""
    status, their_protection = response.status_code, read_header(response, PROTECTION)
    answer = f"{route.address} answers {_describe_status(status)}"
    if status in TRANSIENT_STATUSES:
        return answer
    require(
        their_protection,
        f"{answer}. That comes from a reverse proxy or another server, and not from a coordinator. "
        "Check --address, and ask the server's administrator to let this site reach /fedbeat.",
    )
    require(
        their_protection == route.protection,
        f"The coordinator at {route.address} is protected by {sanitize(their_protection)}, "
        f"and this site by {route.protection}. {SAME_FLAGS}",
    )
    if status == HTTPStatus.UNAUTHORIZED:  # The coordinator restarted after it gave the challenge.
        return "the coordinator did not get the answer to its challenge"
    if status == HTTPStatus.FORBIDDEN and route.protection is Protection.KEYS:
        raise UserError(
            "The coordinator has not registered this site's key. It needs the public key as "
            "sites/NAME.pub in its --keys folder, and then a restart."
        )
    if status == HTTPStatus.FORBIDDEN and route.protection is Protection.TOKEN:
        raise UserError(f"The coordinator at {route.address} is not yours. {SAME_USER_REMEDY}")
    raise UserError(
        f"{answer}, since a reverse proxy has changed the request. The proxy must keep the path "
        "/fedbeat, use HTTP/1.1, and pass on the headers Upgrade and Connection."
    )


def _diagnose_proxy(error: ProxyError, route: Route, proxy: Proxy, has_connected: bool) -> str:
    """Judge the answer of the site's own proxy to the request for a tunnel."""
    name, cause = f"proxy {proxy.address}", error.__cause__
    if isinstance(error, InvalidProxyMessage):
        require(
            isinstance(cause, EOFError | OSError),
            f"The {name} does not speak HTTP. A SOCKS proxy's address starts with socks5h://.",
        )
        return f"the {name} closed the connection"
    if not isinstance(error, InvalidProxyStatus):  # The cause is an error of python-socks.
        # `ssh -D` hangs up, where other SOCKS proxies answer that the port is closed.
        has_hung_up = "closed" in str(cause)
        require(
            has_hung_up or getattr(cause, "error_code", None) in TRANSIENT_SOCKS_CODES,
            f"The SOCKS {name} refuses: {cause}. Check its address, user and password. {BYPASS}",
        )
        return f"the SOCKS {name} says: {cause}"
    status = error.response.status_code
    answer = f"{name} answers {_describe_status(status)}"
    if status in TRANSIENT_STATUSES:
        require(
            has_connected or "ERR_DNS_FAIL" not in read_header(error.response, "X-Squid-Error"),
            f"The {name} does not know the host {route.address.host}. Check --address. {BYPASS}",
        )
        return f"the {answer}"
    if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        fault = "refuses the" if proxy.has_credentials else "needs a"
        raise UserError(
            f"The {answer}: it {fault} user and password. Give them as {PROXY_FORM}. They are "
            "sent by Basic authentication, and not by NTLM or Kerberos."
        )
    remedy = "Ask its administrator to allow CONNECT to that address."
    if route.address.port != HTTPS_PORT:
        remedy += (
            f" Most proxies, such as Squid, allow only port {HTTPS_PORT} by default, so it also "
            f"helps to move the coordinator there: --address HOST:{HTTPS_PORT} at both ends."
        )
    raise UserError(f"The {answer} to a tunnel to {route.address}. {remedy} {BYPASS}")


def _is_hang_up(error: Exception) -> bool:
    cause = error.__cause__ if isinstance(error, InvalidMessage) else error
    hang_ups = EOFError | ssl.SSLEOFError | ssl.SSLZeroReturnError | ConnectionResetError
    return isinstance(cause, hang_ups | ConnectionAbortedError | BrokenPipeError)


def _require_same_encryption(route: Route) -> None:
    """Try the other way, since TLS at one end only looks like a coordinator that is restarting."""
    trusting_nobody = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        with request_connection(replace(route, tls=None if route.tls else trusting_nobody)):
            is_mismatch = True
    except ssl.SSLCertVerificationError:
        is_mismatch = True
    except HttpRefusal as refusal:
        is_mismatch = bool(read_header(refusal.response, PROTECTION))
    except (WebSocketException, OSError):
        is_mismatch = False
    their_tls, our_flag = ("no TLS", "--keys") if route.tls else ("TLS", "no --keys")
    require(
        not is_mismatch,
        f"{route.address} uses {their_tls}, and this site has {our_flag}. {SAME_FLAGS}",
    )


def _describe_tls_error(error: ssl.SSLError, route: Route) -> str:
    if not isinstance(error, ssl.SSLCertVerificationError):
        return f"TLS with {route.address} fails: {error.reason}. Check --address. {SAME_FLAGS}"
    text = (
        f"The coordinator's certificate is refused: {error.verify_message.rstrip('.')}. It must be "
        f"for this address and from {AUTHORITY_FILE}, and this machine's date must be right."
    )
    if route.proxy:
        text += f" If the proxy {route.proxy.address} inspects TLS, have it exempt this address."
    return text


def _require_known_hosts(error: Exception, reason: str, route: Route) -> None:
    """Refuse an unknown host, or a proxy that is not there. The coordinator alone may be late."""
    is_unknown_host = isinstance(error, OSError) and error.errno == socket.EAI_NONAME
    if route.proxy:
        is_absent = isinstance(error.__cause__ or error, ConnectionRefusedError | ssl.SSLError)
        require(
            not (is_unknown_host or is_absent),
            f"Cannot reach {route.address} through the proxy {route.proxy.address}: {reason}. "
            f"Check HTTPS_PROXY. {BYPASS}",
        )
    require(
        not is_unknown_host,
        f"The host {route.address.host} is unknown. Check --address. If this network reaches "
        "others only through a proxy, set HTTPS_PROXY.",
    )


def _describe_status(status: int) -> str:
    """Use the standard phrase, since the server's own might quote the request's credentials."""
    return f"HTTP {status} {responses.get(status, '')}".strip()
