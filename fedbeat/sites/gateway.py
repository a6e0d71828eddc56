"""The coordinator's one exposed port. It passes the sites' routes on, and nothing else.

Flower's SuperLink serves sites and operators on one port, and asks operators for no credentials.
So it stays on the loopback, behind this.
"""

import asyncio
import socket
import ssl
import threading
import time
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from fedbeat.errors import UserError
from fedbeat.sites.address import Address
from fedbeat.sites.flower import KEY_HEADER
from fedbeat.sites.keys import CERTIFICATE, CERTIFICATE_KEY

ROUTES = (
    *("register-node", "activate-node", "deactivate-node", "unregister-node"),
    *("send-node-heartbeat", "pull-messages", "push-messages", "get-run", "get-fab"),
    *("push-object", "pull-object", "confirm-message-received"),
)
MOST_REQUEST_BYTES = 8 * 2**20  # Flower sends arrays in pieces of 5 MiB.
# A node that finds no message sleeps for 3 s. So its question is held until there may be one.
HOLD_SECONDS = 10
UNKNOWN_KEY = 418


class Gateway:
    """A reverse proxy for Flower's fleet routes.

    Args:
        keys: The registered public keys. Flower checks them; here a stranger is only told early.
        most_bytes: What a node may upload for one message that it is given.

    Attributes:
        upstream: The SuperLink, once it is up. Until then, nodes are told to try again.
        sent: Add one when there is a new message for some node.
        heard: Notified when a node sends a reply.
    """

    def __init__(self, keys: Iterable[bytes], most_bytes: int) -> None:
        self.upstream: httpx.AsyncClient | None = None
        self.sent, self.heard = 0, threading.Condition()
        self._keys = {b64encode(key).decode() for key in keys}
        self._most_bytes, self._uploaded = most_bytes, Counter[str]()

    def connect(self, address: str, authority: bytes | None) -> None:
        self.upstream = httpx.AsyncClient(
            base_url=f"{'https' if authority else 'http'}://{address}",
            verify=ssl.create_default_context(cadata=authority.decode()) if authority else False,
            timeout=60,
            trust_env=False,
        )

    @contextmanager
    def listening(self, address: Address, keys: Path | None) -> Iterator[None]:
        app = Starlette(
            routes=[Route(f"/v1/fleet/{r}", self._pass, methods=["POST"]) for r in ROUTES]
        )
        config = uvicorn.Config(
            app,
            ssl_certfile=keys and keys / CERTIFICATE,
            ssl_keyfile=keys and keys / CERTIFICATE_KEY,
            log_level="critical",
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=1,
        )
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            config.load()
            listener = socket.create_server((address.host, address.port), family=family)
        except OSError as error:
            raise UserError(f"Cannot listen on {address}: {error}") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.upstream, server.should_exit = None, True
            thread.join()

    async def _pass(self, request: Request) -> Response:
        key, route = request.headers.get(KEY_HEADER, ""), request.url.path.rpartition("/")[2]
        body = await _capped_body(request)
        if body is None or (
            self._uploaded[key] > self._most_bytes + MOST_REQUEST_BYTES and "push" in route
        ):
            return Response("Too large.", 413)
        if self._keys and key not in self._keys:
            return Response("This key is not registered.", UNKNOWN_KEY)
        headers = {
            n: v for n, v in request.headers.items() if n.startswith("flwr") or n == "content-type"
        }
        deadline = time.monotonic() + HOLD_SECONDS * (route == "pull-messages")
        while True:
            seen = self.sent
            try:
                if self.upstream is None:
                    return Response("Not up.", 503)
                reply = await self.upstream.post(
                    f"/v1/fleet/{route}", content=body, headers=headers
                )
            except httpx.TransportError:
                return Response("Not up.", 503)  # Flower tries again after this, but not after 500.
            if reply.content or not reply.is_success:
                break
            while self.sent == seen and self.upstream and time.monotonic() < deadline:
                await asyncio.sleep(0.02)
            if self.sent == seen or time.monotonic() > deadline or await request.is_disconnected():
                break
        if reply.is_success:
            self._note(key, route, len(body), bool(reply.content))
        passed = {
            n: v for n, v in reply.headers.items() if n.startswith("flwr") or n == "content-type"
        }
        return Response(reply.content, reply.status_code, passed)

    def _note(self, key: str, route: str, size: int, has_content: bool) -> None:
        if route == "pull-messages" and has_content:
            del self._uploaded[key]
        elif "push" in route:
            self._uploaded[key] += size
        if route == "push-messages":
            with self.heard:
                self.heard.notify_all()


async def _capped_body(request: Request) -> bytes | None:
    if int(request.headers.get("content-length", 0)) > MOST_REQUEST_BYTES:
        return None
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MOST_REQUEST_BYTES:
                return None
    except ClientDisconnect:
        return None
    return bytes(body)
