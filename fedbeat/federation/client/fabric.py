"""The Fabric that a client trains through."""

from collections.abc import Mapping
from typing import Any

from lightning import Fabric
from torch import Tensor


class ClientFabric(Fabric):
    """A Fabric that keeps what modules pass to `self.log`, without waiting for the device."""

    logged: dict[str, Any]

    def log_dict(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            self.logged[name] = value.detach() if isinstance(value, Tensor) else value
