"""The TLS certificates in the folders that `--keys` takes."""

import ipaddress
import re
import ssl
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedbeat.errors import UserError, require

AUTHORITY_FILE, CERTIFICATE_FILE, CERTIFICATE_KEY_FILE = "ca.crt", "server.crt", "server.key"
LIFETIME = timedelta(days=365)


def load_coordinator_tls(folder: Path) -> ssl.SSLContext:
    """Load the coordinator's certificate, and refuse one that no site would accept."""
    require_files(folder, CERTIFICATE_FILE, CERTIFICATE_KEY_FILE)
    path, key_path = folder / CERTIFICATE_FILE, folder / CERTIFICATE_KEY_FILE
    remedy = "Replace it, or run `fedbeat keys --coordinator` with a new --output."
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
        context.load_cert_chain(path, key_path)
    except ssl.SSLError as error:
        raise UserError(f"{key_path} is not the private key of {path}. {remedy}") from error
    except ValueError as error:
        raise UserError(f"{path} is no certificate in PEM format. {remedy}") from error
    except OSError as error:
        raise UserError(f"Cannot read {path} or its key: {error.strerror}.") from error
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    now = datetime.now(UTC)
    require(now <= end, f"{path} expired on {end:%Y-%m-%d at %H:%M} UTC. {remedy}")
    require(
        start <= now,
        f"{path} is not valid before {start:%Y-%m-%d at %H:%M} UTC. Check this machine's date.",
    )
    return context


def load_site_tls(folder: Path) -> ssl.SSLContext:
    """Return a context that trusts the authority in a site's folder, and no other."""
    require(
        (folder / AUTHORITY_FILE).is_file(),
        f"{folder} lacks {AUTHORITY_FILE}. It comes with the coordinator's roster, by `fedbeat "
        "keys --roster`.",
    )
    try:
        return ssl.create_default_context(cafile=folder / AUTHORITY_FILE)
    except OSError as error:
        raise UserError(
            f"{folder / AUTHORITY_FILE} cannot be read as a certificate in PEM format. Get it "
            "from the coordinator again."
        ) from error


def require_files(folder: Path, *names: str) -> None:
    missing = [name for name in names if not (folder / name).is_file()]
    require(not missing, f"{folder} lacks {' and '.join(missing)}. `fedbeat keys` makes them.")


def require_hosts(folder: Path, hosts: Sequence[str]) -> None:
    """Refuse the coordinator's certificate unless it is valid, and for all of these hosts."""
    load_coordinator_tls(folder)
    path = folder / CERTIFICATE_FILE
    extensions = (
        entry.value for entry in x509.load_pem_x509_certificate(path.read_bytes()).extensions
    )
    names = next(
        (value for value in extensions if isinstance(value, x509.SubjectAlternativeName)), ()
    )
    missing = [host for host in hosts if _parse_host(host) not in names]
    require(not missing, f"{path} is not for {', '.join(missing)}. Give a new --output.")


def make_certificates(hosts: Sequence[str]) -> dict[str, bytes]:
    """Return the coordinator's TLS files by name, from a new authority whose key is not kept."""
    authority_key = ec.generate_private_key(ec.SECP384R1())
    server_key = ec.generate_private_key(ec.SECP384R1())
    may_only_sign = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    host_names = x509.SubjectAlternativeName(map(_parse_host, hosts))
    return {
        AUTHORITY_FILE: _issue("fedbeat authority", authority_key, authority_key, may_only_sign),
        CERTIFICATE_FILE: _issue("fedbeat coordinator", server_key, authority_key, host_names),
        CERTIFICATE_KEY_FILE: server_key.private_bytes(
            Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()
        ),
    }


def _issue(
    subject: str,
    key: ec.EllipticCurvePrivateKey,
    authority_key: ec.EllipticCurvePrivateKey,
    extension: x509.ExtensionType,
) -> bytes:
    now = datetime.now(UTC)
    is_authority = key is authority_key
    builder = x509.CertificateBuilder(
        x509.Name.from_rfc4514_string("CN=fedbeat authority"),
        x509.Name.from_rfc4514_string(f"CN={subject}"),
        key.public_key(),
        x509.random_serial_number(),
    )
    builder = builder.not_valid_before(now - timedelta(days=1)).not_valid_after(now + LIFETIME)
    for entry, is_critical in (
        (x509.BasicConstraints(is_authority, None), True),
        (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
        (x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), False),
        (extension, is_authority),
    ):
        builder = builder.add_extension(entry, is_critical)
    return builder.sign(authority_key, hashes.SHA384()).public_bytes(Encoding.PEM)


def _parse_host(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        require(
            re.fullmatch(r"[A-Za-z0-9.-]+", name), f"'{name}' is no host. Give it without a port."
        )
        return x509.DNSName(name)
