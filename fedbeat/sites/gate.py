"""Who may open a connection: a site with a registered key, the same user, or anyone."""

import hmac
import secrets
import threading
from collections import deque
from collections.abc import Mapping
from http import HTTPStatus

from cryptography.hazmat.primitives.asymmetric import ec
from websockets import Request, Response
from websockets.sync.server import ServerConnection

from fedbeat.sites.address import Protection
from fedbeat.sites.keys import has_signed, signed
from fedbeat.sites.user_token import UserToken

PATH = "/fedbeat"
CHALLENGE, PROOF = "Fedbeat-Challenge", "Fedbeat-Proof"
# Every answer of a coordinator has this header, which tells it from a proxy's answer.
PROTECTION = "Fedbeat-Protection"
# The fresh random value of a WebSocket request is the site's challenge to the coordinator.
SITE_CHALLENGE = "Sec-WebSocket-Key"
OPEN_CHALLENGES = 10_000


class Gate:
    """Answers a first request with a challenge, and lets in a second that has signed it.

    That happens before any message is read, so a stranger cannot make the coordinator hold one.
    A challenge serves once, and no clock is involved.

    Args:
        keys: The sites' public keys by name, under `Protection.KEYS`.
    """

    def __init__(
        self, protection: Protection, keys: Mapping[str, ec.EllipticCurvePublicKey]
    ) -> None:
        self._protection, self._keys, self._lock = protection, keys, threading.Lock()
        self._token = UserToken.load() if protection is Protection.TOKEN else None
        self._open = deque[str](maxlen=OPEN_CHALLENGES)

    def check_request(self, connection: ServerConnection, request: Request) -> Response | None:
        """Return a refusal, or None to let the site in, with its key's name as `username`."""
        connection.username = ""
        if request.path != PATH:
            return connection.respond(HTTPStatus.NOT_FOUND, "Not found.")
        if self._protection is Protection.NONE:
            return None
        challenge, given_proof = request.headers.get(CHALLENGE, ""), request.headers.get(PROOF, "")
        with self._lock:
            if challenge not in self._open:
                challenge = secrets.token_hex(32)
                self._open.append(challenge)
                response = connection.respond(HTTPStatus.UNAUTHORIZED, "Sign the challenge.")
                response.headers[CHALLENGE] = challenge
                return response
            self._open.remove(challenge)
        if self._token:
            ends = connection.remote_address, connection.local_address
            if is_same_proof(given_proof, self._token.prove("site", challenge, *ends)):
                return None
        for name, key in self._keys.items():
            if has_signed(key, _to_sign(challenge), given_proof):
                connection.username = name
                return None
        return connection.respond(HTTPStatus.FORBIDDEN, "The proof is refused.")

    def mark_response(
        self, connection: ServerConnection, request: Request, response: Response
    ) -> None:
        """Name the protection and, to a site that has proved the token, prove it in turn."""
        response.headers[PROTECTION] = self._protection.value
        if self._token and response.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
            ends = connection.remote_address, connection.local_address
            challenge = request.headers[SITE_CHALLENGE]
            response.headers[PROOF] = self._token.prove("coordinator", challenge, *ends)


def proof(challenge: str, key: ec.EllipticCurvePrivateKey) -> dict[str, str]:
    """Return the headers of the second request of a site with a key."""
    return {CHALLENGE: challenge, PROOF: signed(key, _to_sign(challenge))}


def is_same_proof(given: str, expected: str) -> bool:
    """Compare in constant time. The given text may hold any character."""
    return given.isascii() and hmac.compare_digest(given, expected)


def _to_sign(challenge: str) -> bytes:
    """The prefix keeps this signature from serving any other purpose."""
    return b"fedbeat connection " + challenge.encode()
