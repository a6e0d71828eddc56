"""Opening one connection to the coordinator, in which each end proves who it is."""

import math
import secrets
import socket
import ssl
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec
from websockets import InvalidStatus, Response, WebSocketException
from websockets.sync.client import ClientConnection, connect

from fedbeat.errors import UserError, require
from fedbeat.sites.address import Address, Protection
from fedbeat.sites.certificates import load_site_tls
from fedbeat.sites.connection import gate
from fedbeat.sites.connection.frames import CONNECTION_ID, PING_SECONDS, SILENT_LOGGER, limit_stalls
from fedbeat.sites.connection.proxy import Proxy, find_proxy
from fedbeat.sites.connection.user_token import UserToken
from fedbeat.sites.keys import load_site_key

SAME_USER_REMEDY = (
    "Run `serve` and `join` as one user on one machine, with no tunnel between them. If another "
    "user holds this port, choose another with --address. Otherwise give --keys to both ends."
)


class HttpRefusal(WebSocketException):
    """An HTTP answer other than a WebSocket. Unlike the library's error, it follows no redirect."""

    def __init__(self, response: Response) -> None:
        self.response = response


@dataclass(frozen=True)
class Route:
    """How a site reaches its coordinator, and what it proves itself with."""

    address: Address
    protection: Protection
    proxy: Proxy | None
    tls: ssl.SSLContext | None
    key: ec.EllipticCurvePrivateKey | None
    token: UserToken | None
    max_order_mb: float | None = None

    @classmethod
    def of(
        cls, address: Address, keys: Path | None, insecure: bool, max_order_mb: float | None = None
    ) -> "Route":
        """Read the keys, the token and the proxy setting, so that a mistake in them shows now."""
        require(max_order_mb is None or 0 < max_order_mb < 1e8, "--max_order_mb must be above 0.")
        protection = address.protection(keys is not None, insecure)
        return cls(
            address,
            protection,
            proxy=find_proxy(address, uses_tls=keys is not None),
            tls=load_site_tls(keys) if keys else None,
            key=load_site_key(keys) if keys else None,
            token=UserToken.load() if protection is Protection.TOKEN else None,
            max_order_mb=max_order_mb,
        )


@contextmanager
def dial(route: Route) -> Iterator[ClientConnection]:
    """Open a connection. Until both ends are proved, the site says nothing about itself."""
    challenge = None if route.protection is Protection.NONE else _fetch_challenge(route)
    with request_connection(route, challenge) as connection:
        if route.token:
            _require_same_user(connection, route.token, route.address)
        yield connection


def request_connection(
    route: Route, challenge: str | None = None
) -> AbstractContextManager[ClientConnection]:
    """Send one request for a WebSocket, with the answer to a challenge if there is one."""
    create_connection: Any = partial(_ProvingConnection, route, challenge)  # In place of a class.
    return connect(
        f"{'wss' if route.tls else 'ws'}://{route.address}{gate.PATH}",
        ssl=route.tls,
        proxy=route.proxy.url if route.proxy else None,
        create_connection=create_connection,
        user_agent_header="fedbeat",
        max_size=math.ceil(route.max_order_mb * 2**20) if route.max_order_mb else None,
        max_queue=None,  # A busy site must go on reading, or it would be taken for a frozen one.
        compression=None,
        ping_timeout=PING_SECONDS,
        logger=SILENT_LOGGER,
    )


def read_header(response: Response, name: str) -> str:
    """Return a header's first value, or an empty text."""
    return next(iter(response.headers.get_all(name)), "")


class _ProvingConnection(ClientConnection):
    """Answers the challenge once its socket is connected, since a token's proof names that."""

    def __init__(
        self,
        route: Route,
        challenge: str | None,
        sock: socket.socket,
        *arguments: Any,
        **options: Any,
    ) -> None:
        self._route, self._challenge = route, challenge
        limit_stalls(sock)
        super().__init__(sock, *arguments, **options)

    def handshake(self, additional_headers: Any = None, *arguments: Any, **options: Any) -> None:
        headers = {CONNECTION_ID: secrets.token_hex(16), **self._proof_headers()}
        try:
            super().handshake(headers, *arguments, **options)
        except InvalidStatus as refusal:
            raise HttpRefusal(refusal.response) from None

    def _proof_headers(self) -> dict[str, str]:
        challenge, route = self._challenge, self._route
        if challenge and route.key:
            return gate.key_proof_headers(challenge, route.key)
        if challenge and route.token:
            proof = route.token.prove("site", challenge, self.local_address, self.remote_address)
            return {gate.CHALLENGE: challenge, gate.PROOF: proof}
        return {}


def _fetch_challenge(route: Route) -> str:
    try:
        with request_connection(route):
            pass
    except HttpRefusal as refusal:
        challenge = read_header(refusal.response, gate.CHALLENGE)
        their_protection = read_header(refusal.response, gate.PROTECTION) or route.protection
        if challenge.isascii() and challenge.isalnum() and their_protection == route.protection:
            return challenge
        raise
    raise UserError(
        f"What listens at {route.address} lets anyone in, so this site tells it nothing. If it is "
        "your coordinator, install the same fedbeat at both ends, and give --keys or --insecure "
        "to both or to neither. If not, choose another port with --address."
    )


def _require_same_user(connection: ClientConnection, token: UserToken, address: Address) -> None:
    assert connection.request and connection.response
    challenge = connection.request.headers[gate.SITE_CHALLENGE]
    ends = connection.local_address, connection.remote_address
    received_proof = read_header(connection.response, gate.PROOF)
    require(
        gate.is_same_proof(received_proof, token.prove("coordinator", challenge, *ends)),
        f"What listens at {address} cannot prove that it is yours. {SAME_USER_REMEDY}",
    )
