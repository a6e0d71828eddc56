"""Keys that each party makes for itself. Only public keys travel, and come back as a roster.

The coordinator assembles the roster, and could give each site another. So a site checks that its
own key is in the roster, and that the fingerprint is the one which the other sites have.
"""

import base64
import hashlib
import json
import re
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from cryptography import x509

from fedbeat.errors import UserError, require
from fedbeat.files import write_json, write_text
from fedbeat.sites.certificates import (
    AUTHORITY_FILE,
    CERTIFICATE_FILE,
    make_certificates,
    require_files,
    require_hosts,
)
from fedbeat.sites.keys import (
    PUBLIC_KEYS_FOLDER,
    SITE_KEY_FILE,
    format_public_key,
    load_site_key,
    make_site_key,
    parse_public_key,
    require_site_names,
    write_private,
)

ROSTER_FILE = "roster.json"
# The coordinator chooses the content, so two rosters with one fingerprint must be out of its reach.
FINGERPRINT_BYTES = 20


@dataclass(frozen=True)
class KeyRoster:
    """The certificate of the coordinator's authority, and the sites' public keys by name."""

    authority: str
    sites: dict[str, str]

    def __post_init__(self) -> None:
        require_site_names(list(self.sites))
        keys = {
            parse_public_key(key.encode(), f"The key of {name}").public_numbers()
            for name, key in self.sites.items()
        }
        require(len(keys) == len(self.sites), "Two sites share a key. Each must make its own.")

    @classmethod
    def read(cls, path: Path) -> "KeyRoster":
        try:
            roster = cls(**json.loads(_read(path)))
            x509.load_pem_x509_certificate(roster.authority.encode())
        except UserError:
            raise
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is no roster. Get {ROSTER_FILE} again.") from error
        return roster

    @property
    def fingerprint(self) -> str:
        """A hash of the whole roster, in eight groups of four that can be read aloud."""
        digest = hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).digest()
        return "-".join(textwrap.wrap(base64.b32encode(digest[:FINGERPRINT_BYTES]).decode(), 4))

    def install(self, folder: Path, overwrite: bool) -> None:
        """Make these the public keys and the authority that a folder of keys trusts."""
        public_folder = folder / PUBLIC_KEYS_FOLDER
        files = {public_folder / f"{name}.pub": f"{key}\n" for name, key in self.sites.items()}
        files[folder / AUTHORITY_FILE] = self.authority
        trusted = [*public_folder.glob("*.pub"), *folder.glob(AUTHORITY_FILE)]
        stale = [path for path in trusted if files.get(path) != path.read_text("utf-8", "replace")]
        require(
            overwrite or not stale,
            f"This roster changes or drops {', '.join(map(str, stale))}. If that is meant, add "
            "--overwrite. No private key is replaced.",
        )
        for path in stale:
            path.unlink()
        for path, text in files.items():
            write_text(path, text)


def start_site(folder: Path, name: str) -> Path:
    """Make a site's private key, and return the file with its public half."""
    require_site_names([name])
    require(not any(folder.glob("*")), f"{folder} is not empty, and keys are never replaced.")
    public_file = folder / f"{name}.pub"
    write_text(public_file, f"{make_site_key(folder)}\n")
    return public_file


def assemble_roster(
    folder: Path, public_files: Sequence[Path], hosts: Sequence[str], overwrite: bool
) -> KeyRoster:
    """Write the coordinator's folder with its roster. A certificate that is there is kept."""
    require(not (folder / SITE_KEY_FILE).exists(), f"{folder} is a site's. Give another --output.")
    require_site_names([path.stem for path in public_files])
    sites = {
        path.stem: format_public_key(parse_public_key(_read(path), str(path)))
        for path in public_files
    }
    tls_files = {}
    if (folder / CERTIFICATE_FILE).exists():
        require_files(folder, AUTHORITY_FILE)
        require_hosts(folder, hosts)
        authority = (folder / AUTHORITY_FILE).read_text("utf-8")
    else:
        require(hosts, "Give --host, the name or address by which the sites reach this machine.")
        tls_files = make_certificates(hosts)
        authority = tls_files.pop(AUTHORITY_FILE).decode()
    roster = KeyRoster(authority, sites)
    roster.install(folder, overwrite)
    for file_name, content in tls_files.items():
        write_private(folder / file_name, content)
    write_json(folder / ROSTER_FILE, asdict(roster))
    return roster


def confirm_roster(folder: Path, path: Path, fingerprint: str, overwrite: bool) -> KeyRoster:
    """Make a site trust a roster, if that has the fingerprint and the site's own key."""
    roster = KeyRoster.read(path)
    require(
        _letters(fingerprint) == _letters(roster.fingerprint),
        f"{path} has another fingerprint. Check what you typed. If that is right, this is not the "
        "roster that the others have: do not use it, and tell them.",
    )
    own_key = format_public_key(load_site_key(folder).public_key())
    listed_as = [name for name, key in roster.sites.items() if key == own_key]
    own_names = [file.stem for file in folder.glob("*.pub")]
    require(
        listed_as and (not own_names or listed_as[0] in own_names),
        f"{path} does not have this site's key under this site's name. Do not use it. Tell the "
        "other sites, and send the coordinator the public key again.",
    )
    roster.install(folder, overwrite)
    return roster


def _letters(fingerprint: str) -> str:
    return re.sub(r"[\s-]", "", fingerprint).upper()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
