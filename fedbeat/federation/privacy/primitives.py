"""The cryptography of a secure sum. All of it is `cryptography`'s and `pycryptodome`'s.

Every secret is 128 bits from the operating system, and serves one sum.
"""

import secrets
from collections.abc import Iterable, Sequence

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedbeat.federation.privacy.fixed_point import Words

SECRET_BYTES = 16
# Masks are made in pieces of this size, which stay in the processor's cache.
PIECE_BYTES = 2**18
# A key seals one box, so the nonce may be fixed.
NONCE = bytes(12)


def new_secret() -> bytes:
    return secrets.token_bytes(SECRET_BYTES)


class KeyPair:
    """An X25519 key that follows from a secret, so that sharing the secret shares the key."""

    def __init__(self, secret: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(derived(secret, "key pair", 32))
        self.public = self._private.public_key().public_bytes_raw().hex()

    def agreed(self, public: str) -> bytes:
        """What this key has in common with another's owner."""
        return self._private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public)))

    def pair_mask(self, own: str, other: str, public: str) -> tuple[bytes, bool]:
        """The key of two sites' common mask, and whether `own` adds it. The other subtracts it."""
        return derived(self.agreed(public), "pair mask"), own < other


def derived(secret: bytes, purpose: str, size: int = SECRET_BYTES) -> bytes:
    return HKDF(SHA256(), size, None, f"fedbeat {purpose}".encode()).derive(secret)


def sealed(agreed: bytes, sender: str, content: bytes) -> str:
    return AESGCM(derived(agreed, f"box from {sender}")).encrypt(NONCE, content, None).hex()


def unsealed(agreed: bytes, sender: str, box: str) -> bytes:
    return AESGCM(derived(agreed, f"box from {sender}")).decrypt(NONCE, bytes.fromhex(box), None)


def split(secret: bytes, needed: int, count: int) -> list[bytes]:
    """The shares numbered 1 to `count`, of which any `needed` give the secret back."""
    return [share for _, share in Shamir.split(needed, count, secret)]


def combined(shares: Sequence[tuple[int, bytes]]) -> bytes:
    return Shamir.combine(list(shares))


def apply_masks(words: Words, masks: Iterable[tuple[bytes, bool]]) -> None:
    """For each key, add or else subtract its AES-CTR stream, in place."""
    streams = [
        (Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), is_added)
        for key, is_added in masks
    ]
    zeros, room = memoryview(bytes(PIECE_BYTES)), bytearray(PIECE_BYTES + 16)
    for values in (words.narrow.numpy(), words.wide.numpy()):
        step = PIECE_BYTES // values.itemsize
        for start in range(0, len(values), step):
            piece = values[start : start + step]
            mask = np.frombuffer(room, values.dtype.newbyteorder("<"), len(piece))
            for stream, is_added in streams:
                stream.update_into(zeros[: piece.nbytes], room)
                (np.add if is_added else np.subtract)(piece, mask, out=piece)
