"""The proxy that a site's environment names. No message may show its user or password."""

from contextlib import suppress
from dataclasses import dataclass, field

from websockets import InvalidProxy
from websockets.proxy import get_proxy, parse_proxy
from websockets.uri import parse_uri

from fedbeat.errors import UserError, require
from fedbeat.sites.address import Address
from fedbeat.sites.connection.proxy_settings import normalize_proxy_url

PROXY_FORM = "HTTPS_PROXY=http://USER:PASSWORD@HOST:PORT"


@dataclass(frozen=True)
class Proxy:
    """A proxy that websockets accepts. Only `url` holds the credentials."""

    url: str = field(repr=False)
    address: Address
    has_credentials: bool


def find_proxy(address: Address, uses_tls: bool) -> Proxy | None:
    """Return the proxy for this coordinator, if any. The loopback is always reached directly."""
    if address.is_loopback:
        return None
    setting = get_proxy(parse_uri(f"{'wss' if uses_tls else 'ws'}://{address}"))
    if setting is None:
        return None
    proxy = _parse(normalize_proxy_url(setting))
    if proxy is None:
        raise UserError(
            "The proxy's address cannot be read. It is not shown, since it may hold a password. "
            f"Set it as {PROXY_FORM}, with or without USER:PASSWORD@. A SOCKS proxy starts with "
            "socks5h:// in place of http://."
        )
    # websockets stalls on TLS inside TLS.
    require(
        not (uses_tls and proxy.url.startswith("https://")),
        f"The proxy {proxy.address} is given with https://, which does not work with --keys. "
        f"Give its plain port, as in {PROXY_FORM}. The link through it is still encrypted.",
    )
    return proxy


def _parse(url: str) -> Proxy | None:
    """Return None for a wrong URL, because the library's errors quote the password."""
    with suppress(InvalidProxy, ValueError):
        parsed = parse_proxy(url)
        return Proxy(url, Address(parsed.host, parsed.port), parsed.username is not None)
    return None
