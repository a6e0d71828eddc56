"""Where a coordinator listens, and when that needs protection."""

import ipaddress
import re
from dataclasses import dataclass
from enum import StrEnum

from fedbeat.errors import require

DEFAULT_ADDRESS = "127.0.0.1:9092"
_NAME_OR_IPV4 = r"([\w-]{1,63}\.)*[\w-]{1,63}\.?"
_IPV6 = r"[\da-fA-F]*:[\da-fA-F:.]+(%\w+)?"
_HOST = re.compile(rf"{_NAME_OR_IPV4}|{_IPV6}|\[{_IPV6}\]")


class Protection(StrEnum):
    """How the two ends of a connection authenticate each other. Both must use the same."""

    KEYS = "keys"
    TOKEN = "the user's token"
    NONE = "nothing (--insecure)"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        require(
            _HOST.fullmatch(host) and port.isdecimal() and 0 < int(port) < 2**16,
            f"--address takes HOST:PORT, such as {DEFAULT_ADDRESS}, not {text}.",
        )
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def protection(self, has_keys: bool, insecure: bool) -> Protection:
        """Return what the flags choose. The token, which needs no flag, serves the loopback."""
        require(not (has_keys and insecure), "Give either --keys or --insecure, not both.")
        require(
            self.is_loopback or has_keys or insecure,
            f"{self} is beyond this machine's loopback, so it needs TLS and site keys. Make them "
            "with `fedbeat keys`, and give --keys. With --insecure, anyone on the way can read, "
            "change and join the run.",
        )
        if has_keys:
            return Protection.KEYS
        return Protection.NONE if insecure else Protection.TOKEN
