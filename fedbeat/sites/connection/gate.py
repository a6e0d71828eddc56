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
from fedbeat.sites.connection.user_token import UserToken
from fedbeat.sites.keys import sign, verify

PATH = "/fedbeat"
CHALLENGE, PROOF = "Fedbeat-Challenge", "Fedbeat-Proof"
# Every answer of a coordinator has this header, which tells it from a proxy's answer.
PROTECTION = "Fedbeat-Protection"
# The fresh random value of a WebSocket request is the site's challenge to the coordinator.
SITE_CHALLENGE = "Sec-WebSocket-Key"
MAX_OPEN_CHALLENGES = 10_000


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
        self._protection = protection
        self._keys = keys
        self._lock = threading.Lock()
        self._token = UserToken.load() if protection is Protection.TOKEN else None
        self._open_challenges = deque[str](maxlen=MAX_OPEN_CHALLENGES)

    def check_request(self, connection: ServerConnection, request: Request) -> Response | None:
        """Return a refusal, or None to let the site in, with its key's name as `username`."""
        connection.username = ""
        if request.path != PATH:
            return connection.respond(HTTPStatus.NOT_FOUND, "Not found.")
        if self._protection is Protection.NONE:
            return None
        challenge = request.headers.get(CHALLENGE, "")
        received_proof = request.headers.get(PROOF, "")
        with self._lock:
            if challenge not in self._open_challenges:
                challenge = secrets.token_hex(32)
                self._open_challenges.append(challenge)
                response = connection.respond(HTTPStatus.UNAUTHORIZED, "Sign the challenge.")
                response.headers[CHALLENGE] = challenge
                return response
            self._open_challenges.remove(challenge)
        if self._token:
            ends = connection.remote_address, connection.local_address
            if is_same_proof(received_proof, self._token.prove("site", challenge, *ends)):
                return None
        for name, key in self._keys.items():
            if verify(key, _challenge_statement(challenge), received_proof):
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


def key_proof_headers(challenge: str, key: ec.EllipticCurvePrivateKey) -> dict[str, str]:
    """Return the headers of the second request of a site with a key."""
    return {CHALLENGE: challenge, PROOF: sign(key, _challenge_statement(challenge))}


def is_same_proof(received: str, expected: str) -> bool:
    """Compare in constant time. The received text may hold any character."""
    return received.isascii() and hmac.compare_digest(received, expected)


def _challenge_statement(challenge: str) -> bytes:
    """Return the bytes to sign. The prefix keeps the signature from serving another purpose."""
    return b"fedbeat connection " + challenge.encode()
