"""A site's part in secure sums: a mask in common with each other site, which cancels in the total.

offer   The site makes a new X25519 key, and signs its public half with the run's id and terms.
agree   It is sent every site's offer, and derives a secret with each other site.
masked  For each sum, it adds or subtracts one AES-CTR stream per secret. This step repeats.

Keys last until a sum fails or any party connects anew, and then all sites make new ones.
The masks cancel only if every site of the run has answered the same question. So the replies of
fewer sites tell nothing, and there is no way to recover a total without one. All cryptography is
`cryptography`'s, and no secret leaves memory.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any, Protocol

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedbeat.privacy.agreement import PrivacyAgreement
from fedbeat.privacy.fixed_point import FixedPoint
from fedbeat.privacy.options import Withheld

OFFER, AGREE, MASKED = STEPS = "offer", "agree", "masked"
# The name of a zero among each site's summands. Its total is zero only if the masks have cancelled.
CHECK = "(check)"
AES_KEY_BYTES = 16
# Masks are made in pieces of this size, which stay in the processor's cache.
PIECE_BYTES = 2**18

# A public `key` in hexadecimal, and its `signature` or None.
Offer = Mapping[str, Any]


class Identity(Protocol):
    """A site's lasting key, and the public keys of the others."""

    def sign(self, content: bytes) -> str: ...

    def is_signed_by(self, name: str, content: bytes, signature: str) -> bool: ...


class Party:
    """One site's key, and the secrets that it shares with the others.

    Args:
        run_id: Signatures cover it, the list of sites and the privacy options.
        identity: Signs this site's offer and checks those of the others. None does neither.
    """

    def __init__(
        self, name: str, terms: PrivacyAgreement, run_id: str, identity: Identity | None
    ) -> None:
        self._name, self._terms, self._run_id, self._identity = name, terms, run_id, identity
        self._key = X25519PrivateKey.generate()
        self._public_key = self._key.public_key().public_bytes_raw().hex()
        self._pair_secrets: dict[str, bytes] = {}
        self._keys_hash, self._counter = b"", 0

    def offer(self) -> Offer:
        """Return this site's public key and its signature."""
        statement = self._statement(self._name, self._public_key)
        signature = self._identity.sign(statement) if self._identity else None
        return {"key": self._public_key, "signature": signature}

    def agree(self, offers: Mapping[str, Offer]) -> None:
        """Derive a secret with each other site, from the offers of all of the run's sites."""
        if set(offers) != set(self._terms.sites):
            raise Withheld("joins no sum that lacks one of the run's sites.")
        keys = {name: str(offers[name]["key"]) for name in self._terms.sites}
        if keys[self._name] != self._public_key:
            raise Withheld("was sent another key than its own under its name.")
        for name, key in keys.items():
            statement, signature = self._statement(name, key), str(offers[name]["signature"])
            if self._identity and not self._identity.is_signed_by(name, statement, signature):
                raise Withheld(f"was sent a key that site {name} has not signed.")
        self._keys_hash = hashlib.sha256(json.dumps(keys).encode()).digest()
        self._pair_secrets = {
            name: self._key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(key)))
            for name, key in keys.items()
            if name != self._name
        }

    def mask(self, summands: FixedPoint, question_hash: bytes) -> None:
        """Mask the summands in place. The counter only rises, so no mask is used twice."""
        if not self._pair_secrets:
            raise Withheld("was asked for a secure sum before its keys were agreed.")
        self._counter += 1
        context = b"fedbeat mask" + self._counter.to_bytes(8) + self._keys_hash + question_hash
        masks = [
            (HKDF(SHA256(), AES_KEY_BYTES, None, context).derive(secret), self._name < other)
            for other, secret in self._pair_secrets.items()
        ]
        apply_masks(summands, masks)

    def _statement(self, name: str, key: str) -> bytes:
        """Return what a site signs to vouch for its key."""
        terms = [asdict(self._terms.privacy), list(self._terms.sites)]
        return f"fedbeat secure sum {json.dumps([*terms, self._run_id, name, key])}".encode()


def apply_masks(summands: FixedPoint, masks: Iterable[tuple[bytes, bool]]) -> None:
    """For each pair `(key, is_added)`, add or else subtract the key's AES-CTR stream, in place."""
    streams = [
        (Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), is_added)
        for key, is_added in masks
    ]
    # Encrypting zeros gives the stream itself. `update_into` wants one spare block.
    zeros, buffer = memoryview(bytes(PIECE_BYTES)), bytearray(PIECE_BYTES + 16)
    for values in (summands.narrow.numpy(), summands.wide.numpy()):
        step = PIECE_BYTES // values.itemsize
        for start in range(0, len(values), step):
            piece = values[start : start + step]
            mask = np.frombuffer(buffer, values.dtype.newbyteorder("<"), len(piece))
            for stream, is_added in streams:
                stream.update_into(zeros[: piece.nbytes], buffer)
                (np.add if is_added else np.subtract)(piece, mask, out=piece)
