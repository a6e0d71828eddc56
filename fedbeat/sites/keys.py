"""The folders that `--keys` takes, and making them for a trial."""

import ipaddress
import os
import re
import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fedbeat.errors import UserError, require
from fedbeat.files import PRIVATE_FILE

AUTHORITY, CERTIFICATE, CERTIFICATE_KEY = "ca.crt", "server.crt", "server.key"
SITE_KEY, SITES, COORDINATOR = "site.key", "sites", "coordinator"
SIGNATURE = ec.ECDSA(hashes.SHA384())
LIFETIME = timedelta(days=365)


def make_keys(output: Path, sites: Sequence[str], hosts: Sequence[str]) -> None:
    """A folder for the coordinator, and one for each site. The authority's key is not kept."""
    for name in sites:
        require(
            re.fullmatch(r"\w[\w.-]*", name) and name.lower() != COORDINATOR,
            f"'{name}' cannot name a site's folder. Use letters, digits, '.', '-' and '_'.",
        )
    require(len({name.lower() for name in sites}) == len(sites), "A site is named twice.")
    require(not any(output.glob("*")), f"{output} is not empty, and keys are never replaced.")
    authority = _make_certificate(output / COORDINATOR, hosts)
    for name in sites:
        key = ec.generate_private_key(ec.SECP384R1())
        public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
        for party in (COORDINATOR, *sites):
            _write(output / party / SITES / f"{name}.pub", public + b"\n")
        _write(output / name / SITE_KEY, _private(key, PrivateFormat.OpenSSH))
        _write(output / name / AUTHORITY, authority)


def _make_certificate(folder: Path, hosts: Sequence[str]) -> bytes:
    """A server's certificate and key, from a new authority, whose certificate is returned."""
    signer, key = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    usages = dict.fromkeys(x509.KeyUsage.__init__.__code__.co_varnames[1:10], False)
    may_sign = x509.KeyUsage(**usages | {"key_cert_sign": True, "crl_sign": True})
    names = x509.SubjectAlternativeName([_host(each) for each in hosts])
    authority = _certificate("fedbeat authority", signer, signer, may_sign)
    _write(folder / AUTHORITY, authority)
    _write(folder / CERTIFICATE, _certificate("fedbeat coordinator", key, signer, names))
    _write(folder / CERTIFICATE_KEY, _private(key, PrivateFormat.PKCS8))
    return authority


def registered_keys(folder: Path) -> dict[str, ec.EllipticCurvePublicKey]:
    """The sites' public keys by name."""
    keys = {}
    for path in sorted((folder / SITES).glob("*.pub")):
        try:
            key = formats.load_ssh_public_key(path.read_bytes())
        except (ValueError, UnsupportedAlgorithm) as error:
            raise UserError(f"{path} is no public key in OpenSSH's format.") from error
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise UserError(f"{path} is no ECDSA key. Make one with `ssh-keygen -t ecdsa -b 384`.")
        keys[path.stem] = key
    require(keys, f"{folder / SITES} holds no NAME.pub, so no site could join.")
    distinct = {key.public_numbers() for key in keys.values()}
    require(len(distinct) == len(keys), f"Two sites in {folder / SITES} share a key.")
    return keys


def site_key(folder: Path) -> ec.EllipticCurvePrivateKey:
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = formats.load_ssh_private_key((folder / SITE_KEY).read_bytes(), None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
    raise UserError(f"{folder / SITE_KEY} is no ECDSA key in OpenSSH's format without a password.")


def coordinator_tls(folder: Path) -> ssl.SSLContext:
    """Load the coordinator's certificate, and refuse one that no site would accept."""
    require_files(folder, CERTIFICATE, CERTIFICATE_KEY)
    path, key_path = folder / CERTIFICATE, folder / CERTIFICATE_KEY
    renew = "Replace it, or make all keys anew with `fedbeat keys` and hand them out again."
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
        context.load_cert_chain(path, key_path)
    except ssl.SSLError as error:
        raise UserError(f"{key_path} is not the private key of {path}. {renew}") from error
    except ValueError as error:
        raise UserError(f"{path} is no certificate in PEM format. {renew}") from error
    except OSError as error:
        raise UserError(f"Cannot read {path} or its key: {error.strerror}.") from error
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    now = datetime.now(UTC)
    require(now <= end, f"{path} expired on {end:%Y-%m-%d at %H:%M} UTC. {renew}")
    require(
        start <= now,
        f"{path} is not valid before {start:%Y-%m-%d at %H:%M} UTC. Check this machine's date.",
    )
    return context


def site_tls(folder: Path) -> ssl.SSLContext:
    """Return a context that trusts the authority in a site's folder, and no other."""
    require_files(folder, AUTHORITY, SITE_KEY)
    try:
        return ssl.create_default_context(cafile=folder / AUTHORITY)
    except OSError as error:
        raise UserError(
            f"{folder / AUTHORITY} cannot be read as a certificate in PEM format. Get it from the "
            "coordinator again."
        ) from error


@dataclass(frozen=True)
class Signer:
    """Signs a site's offers in secure sums, and checks those of the others."""

    own: ec.EllipticCurvePrivateKey
    others: Mapping[str, ec.EllipticCurvePublicKey]

    @classmethod
    def of(cls, folder: Path, sites: Sequence[str]) -> "Signer":
        known = registered_keys(folder) if any((folder / SITES).glob("*.pub")) else {}
        missing = [f"{name}.pub" for name in sites if name not in known]
        require(
            not missing,
            f"Secure sums need every site's public key, and {folder / SITES} lacks "
            f"{', '.join(missing)}. Get each from its own site, and not from the coordinator.",
        )
        return cls(site_key(folder), known)

    def sign(self, content: bytes) -> str:
        return signed(self.own, content)

    def is_signed_by(self, name: str, content: bytes, signature: str) -> bool:
        return name in self.others and has_signed(self.others[name], content, signature)


def signed(key: ec.EllipticCurvePrivateKey, content: bytes) -> str:
    return key.sign(content, SIGNATURE).hex()


def has_signed(key: ec.EllipticCurvePublicKey, content: bytes, signature: str) -> bool:
    with suppress(InvalidSignature, ValueError):
        key.verify(bytes.fromhex(signature), content, SIGNATURE)
        return True
    return False


def require_files(folder: Path, *names: str) -> None:
    missing = [name for name in names if not (folder / name).is_file()]
    require(not missing, f"{folder} lacks {' and '.join(missing)}. `fedbeat keys` makes them.")


def _certificate(
    name: str,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    extension: x509.ExtensionType,
) -> bytes:
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        x509.Name.from_rfc4514_string("CN=fedbeat authority"),
        x509.Name.from_rfc4514_string(f"CN={name}"),
        key.public_key(),
        x509.random_serial_number(),
    )
    builder = builder.not_valid_before(now - timedelta(days=1)).not_valid_after(now + LIFETIME)
    for each, is_critical in (
        (x509.BasicConstraints(key is signer, None), True),
        (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
        (x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False),
        (extension, key is signer),
    ):
        builder = builder.add_extension(each, is_critical)
    return builder.sign(signer, hashes.SHA384()).public_bytes(Encoding.PEM)


def _host(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        require(
            re.fullmatch(r"[A-Za-z0-9.-]+", name), f"'{name}' is no host. Give it without a port."
        )
        return x509.DNSName(name)


def _private(key: ec.EllipticCurvePrivateKey, form: PrivateFormat) -> bytes:
    return key.private_bytes(Encoding.PEM, form, formats.NoEncryption())


def _write(path: Path, content: bytes) -> None:
    """Readable by its owner alone, from the first byte on."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "xb", opener=partial(os.open, mode=PRIVATE_FILE)) as file:
            file.write(content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
