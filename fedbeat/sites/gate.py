"""Who may open a connection: with keys, only a site that signs a challenge with its own."""

import secrets
import threading
from collections import deque
from collections.abc import Mapping
from http import HTTPStatus

from cryptography.hazmat.primitives.asymmetric import ec
from websockets import Request, Response
from websockets.sync.server import ServerConnection

from fedbeat.sites.keys import has_signed, signed

PATH = "/fedbeat"
CHALLENGE, PROOF = "Fedbeat-Challenge", "Fedbeat-Proof"
OPEN_CHALLENGES = 10_000


class Gate:
    """Answers a first request with a challenge, and lets in a second that has signed it.

    That happens before any message is read, so a stranger cannot make the coordinator hold one.
    A challenge serves once, and no clock is involved.
    """

    def __init__(self, keys: Mapping[str, ec.EllipticCurvePublicKey]) -> None:
        self._keys, self._lock = keys, threading.Lock()
        self._open = deque[str](maxlen=OPEN_CHALLENGES)

    def __call__(self, connection: ServerConnection, request: Request) -> Response | None:
        """None lets the connection in, with its key's name as `username`."""
        connection.username = ""
        if request.path != PATH:
            return connection.respond(HTTPStatus.NOT_FOUND, "Not found.")
        if not self._keys:
            return None
        challenge = request.headers.get(CHALLENGE, "")
        with self._lock:
            if challenge not in self._open:
                self._open.append(challenge := secrets.token_hex(32))
                response = connection.respond(HTTPStatus.UNAUTHORIZED, "Sign the challenge.")
                response.headers[CHALLENGE] = challenge
                return response
            self._open.remove(challenge)
        for name, key in self._keys.items():
            if has_signed(key, _to_sign(challenge), request.headers.get(PROOF, "")):
                connection.username = name
                return None
        return connection.respond(HTTPStatus.FORBIDDEN, "This key is not registered.")


def proof(challenge: str, key: ec.EllipticCurvePrivateKey) -> dict[str, str]:
    """The headers of a site's second request."""
    return {CHALLENGE: challenge, PROOF: signed(key, _to_sign(challenge))}


def _to_sign(challenge: str) -> bytes:
    """The prefix keeps this signature from serving any other purpose."""
    return b"fedbeat connection " + challenge.encode()
