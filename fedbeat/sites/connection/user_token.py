"""The secret by which a user's own `serve` and `join` know each other on the loopback."""

import hmac
import json
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from fedbeat.errors import UserError, require
from fedbeat.files import PRIVATE_FILE, create_private_folder, write_text

TOKEN_PATH = "~/.fedbeat/loopback.token"
TOKEN_BYTES = 32


@dataclass(frozen=True)
class UserToken:
    """A random secret in a file that no other user can read. It never crosses a connection."""

    secret: bytes = field(repr=False)

    @classmethod
    def load(cls) -> "UserToken":
        """Read the user's token. Whichever command starts first creates it."""
        path = Path(TOKEN_PATH).expanduser()
        try:
            create_private_folder(path.parent)
            with FileLock(path.with_suffix(".lock"), mode=PRIVATE_FILE):
                if not path.exists():
                    write_text(path, secrets.token_hex(TOKEN_BYTES), private=True)
            with path.open("rb") as file:
                status, secret = os.fstat(file.fileno()), file.read()
        except OSError as error:
            raise UserError(
                f"Cannot use {path}: {error.strerror}. Without a home folder to write in, make "
                "keys with `fedbeat keys`, and give --keys."
            ) from error
        # Windows has no such modes. There, the access list of the user's profile guards the file.
        require(
            os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o077),
            f"Other users may have read or changed {path}. Delete it, and a new one is made. If "
            "this disk cannot keep a file private, make keys with `fedbeat keys`, and give --keys.",
        )
        require(
            len(secret) >= 2 * TOKEN_BYTES, f"{path} is damaged. Delete it, and a new one is made."
        )
        return cls(secret)

    def prove(
        self,
        role: Literal["site", "coordinator"],
        challenge: str,
        site_end: tuple[Any, ...],
        coordinator_end: tuple[Any, ...],
    ) -> str:
        """Return the HMAC that shows that one end of a connection has this token.

        The role keeps a proof from being sent back to its maker. The socket addresses of the two
        ends keep it from being passed on over another connection.
        """
        content = json.dumps([role, challenge, site_end[:2], coordinator_end[:2]])
        return hmac.new(self.secret, content.encode(), "sha256").hexdigest()
