"""Where a coordinator listens, and when that needs protection."""

import ipaddress
from dataclasses import dataclass

from fedbeat.errors import require

DEFAULT_ADDRESS = "127.0.0.1:9092"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        require(
            host and "/" not in host and port.isdecimal() and 0 < int(port) < 2**16,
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

    def require_protection(self, has_keys: bool, insecure: bool) -> None:
        require(not (has_keys and insecure), "Give either --keys or --insecure, not both.")
        require(
            self.is_loopback or has_keys or insecure,
            f"{self} is beyond this machine's loopback, so it needs TLS and site keys. Make them "
            "with `fedbeat keys`, and give --keys. With --insecure, anyone on the way can read, "
            "change and join the run.",
        )
