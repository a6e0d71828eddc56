"""The sites' signing keys in the folders that `--keys` takes."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fedbeat.errors import UserError, require
from fedbeat.files import PRIVATE_FILE
from fedbeat.sites.certificates import AUTHORITY_FILE, make_certificates, require_files

SITE_KEY_FILE = "site.key"
PUBLIC_KEYS_FOLDER = "sites"
COORDINATOR_FOLDER = "coordinator"
SIGNATURE_ALGORITHM = ec.ECDSA(hashes.SHA384())


def make_keys(output: Path, sites: Sequence[str], hosts: Sequence[str]) -> None:
    """For a trial, write a folder for the coordinator, and one for each site."""
    require_site_names(sites)
    require(not any(output.glob("*")), f"{output} is not empty, and keys are never replaced.")
    tls_files = make_certificates(hosts)
    for file_name, content in tls_files.items():
        write_private(output / COORDINATOR_FOLDER / file_name, content)
    for name in sites:
        public = f"{make_site_key(output / name)}\n".encode()
        for party in (COORDINATOR_FOLDER, *sites):
            write_private(output / party / PUBLIC_KEYS_FOLDER / f"{name}.pub", public)
        write_private(output / name / AUTHORITY_FILE, tls_files[AUTHORITY_FILE])


def require_site_names(sites: Sequence[str]) -> None:
    """Refuse names that cannot serve as the names of files."""
    for name in sites:
        require(
            re.fullmatch(r"\w[\w.-]*", name) and name.lower() != COORDINATOR_FOLDER,
            f"{name!r} cannot name a site's folder. Use letters, digits, '.', '-' and '_'.",
        )
    require(len({name.lower() for name in sites}) == len(sites), "A site is named twice.")


def make_site_key(folder: Path) -> str:
    """Write a new private key into a site's folder, and return its public half."""
    key = ec.generate_private_key(ec.SECP384R1())
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption())
    write_private(folder / SITE_KEY_FILE, secret)
    return format_public_key(key.public_key())


def format_public_key(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def parse_public_key(content: bytes, origin: str) -> ec.EllipticCurvePublicKey:
    """Read a key in OpenSSH's format. `origin` names it in an error."""
    try:
        key = serialization.load_ssh_public_key(content)
    except (ValueError, UnsupportedAlgorithm) as error:
        raise UserError(f"{origin} is no public key in OpenSSH's format.") from error
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise UserError(f"{origin} is no ECDSA key. Make one with `fedbeat keys --site NAME`.")
    return key


def name_of_site_key(folder: Path) -> str | None:
    """Return the name under which a site's folder lists its own key, if it does."""
    if not any((folder / PUBLIC_KEYS_FOLDER).glob("*.pub")):
        return None
    own_key = load_site_key(folder).public_key()
    return next((name for name, key in load_public_keys(folder).items() if key == own_key), None)


def load_public_keys(folder: Path) -> dict[str, ec.EllipticCurvePublicKey]:
    """Return the sites' public keys by name."""
    folder = folder / PUBLIC_KEYS_FOLDER
    paths = sorted(folder.glob("*.pub"))
    keys = {path.stem: parse_public_key(path.read_bytes(), str(path)) for path in paths}
    require(keys, f"{folder} holds no NAME.pub, so no site could join.")
    distinct = {key.public_numbers() for key in keys.values()}
    require(len(distinct) == len(keys), f"Two sites in {folder} share a key.")
    return keys


def load_site_key(folder: Path) -> ec.EllipticCurvePrivateKey:
    require_files(folder, SITE_KEY_FILE)
    path = folder / SITE_KEY_FILE
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
    raise UserError(f"{path} is no ECDSA key in OpenSSH's format without a password.")


@dataclass(frozen=True)
class Signer:
    """Signs a site's offers in secure sums, and checks those of the other sites."""

    private_key: ec.EllipticCurvePrivateKey
    public_keys: Mapping[str, ec.EllipticCurvePublicKey]

    @classmethod
    def of(cls, folder: Path, sites: Sequence[str]) -> "Signer":
        public_folder = folder / PUBLIC_KEYS_FOLDER
        public_keys = load_public_keys(folder) if any(public_folder.glob("*.pub")) else {}
        missing = [f"{name}.pub" for name in sites if name not in public_keys]
        require(
            not missing,
            f"Secure sums need every site's public key, and {public_folder} lacks "
            f"{', '.join(missing)}. Confirm a roster of all sites with `fedbeat keys --roster`, "
            "or put each site's own file there.",
        )
        return cls(load_site_key(folder), public_keys)

    def sign(self, content: bytes) -> str:
        return sign(self.private_key, content)

    def is_signed_by(self, name: str, content: bytes, signature: str) -> bool:
        return name in self.public_keys and verify(self.public_keys[name], content, signature)


def sign(key: ec.EllipticCurvePrivateKey, content: bytes) -> str:
    return key.sign(content, SIGNATURE_ALGORITHM).hex()


def verify(key: ec.EllipticCurvePublicKey, content: bytes, signature: str) -> bool:
    with suppress(InvalidSignature, ValueError):
        key.verify(bytes.fromhex(signature), content, SIGNATURE_ALGORITHM)
        return True
    return False


def write_private(path: Path, content: bytes) -> None:
    """Create a file that only its owner can read, from the first byte on."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "xb", opener=partial(os.open, mode=PRIVATE_FILE)) as file:
            file.write(content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
