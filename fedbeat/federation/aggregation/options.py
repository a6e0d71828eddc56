"""The trainer's options for turning the clients' trained weights into the server's new ones."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal, get_args

from fedbeat.errors import require
from fedbeat.federation.aggregation.compression import Codec, Compression, Exact, Half, Int8, TopK
from fedbeat.federation.aggregation.server_optimizers import ServerOptimizer, ServerOptimizerName
from fedbeat.federation.aggregation.step import Step, overrides

Merge = Literal["mean", "median"]

DEFAULT_TOP_SHARE = 0.1


@dataclass(frozen=True)
class Aggregation:
    """The aggregation options. `FederatedTrainer` documents them under the same names."""

    merge: Merge = "mean"
    clip: float | None = None
    server_optimizer: ServerOptimizerName | None = None
    server_lr: float | None = None
    compress: Compression | None = None
    top_share: float | None = None
    personal: Sequence[str] | None = None
    steps: Sequence[Step] | None = None

    def __post_init__(self) -> None:
        for name, kind in (("server_optimizer", ServerOptimizerName), ("compress", Compression)):
            value, choices = getattr(self, name), get_args(kind)
            require(value in (None, *choices), f"trainer.{name} is one of {choices}, not {value}.")
        require(
            self.merge in get_args(Merge), f"trainer.merge is mean or median, not {self.merge}."
        )
        for name in ("clip", "server_lr", "top_share"):
            value = getattr(self, name)
            require(value is None or value > 0, f"trainer.{name} must be above 0, not {value}.")
        require(
            self.server_optimizer or not self.server_lr,
            "trainer.server_lr needs --trainer.server_optimizer.",
        )
        require(
            not self.top_share or (self.compress == "topk" and self.top_share <= 1),
            "trainer.top_share is at most 1, and needs --trainer.compress topk.",
        )
        require(
            len(self.steps_with("merge")) + (self.merge == "median") <= 1,
            "Only one of trainer.steps and trainer.merge can say how changes are merged.",
        )

    @classmethod
    def of(cls, trainer: object) -> "Aggregation":
        """Return the options that a trainer holds as attributes."""
        return cls(**{option.name: getattr(trainer, option.name) for option in fields(cls)})

    def steps_with(self, hook: str) -> list[Step]:
        """Return the steps that override this hook, in order. The server's optimiser comes last."""
        steps = list(self.steps or ())
        if self.server_optimizer:
            steps.append(ServerOptimizer(self.server_optimizer, self.server_lr))
        return [step for step in steps if overrides(step, hook)]

    @cached_property
    def codec(self) -> Codec | None:
        """The codec of a client's change. With None, the trained weights travel as they are."""
        if self.compress == "topk":
            return TopK(self.top_share or DEFAULT_TOP_SHARE)
        if self.compress:
            return Half() if self.compress == "fp16" else Int8()
        return Exact() if self.steps_with("on_client") else None

    @cached_property
    def acts_on_clients(self) -> bool:
        """Whether a client must process its trained weights before it sends them."""
        return bool(self.codec or self.personal)

    @property
    def in_use(self) -> list[str]:
        """The names of the options that differ from their defaults."""
        return [
            option.name for option in fields(self) if getattr(self, option.name) != option.default
        ]

    @property
    def needing_aggregate(self) -> list[str]:
        """The names of the options in use that only `Server.aggregate` can apply."""
        names = ("server_optimizer", "compress", "personal", "steps")
        return [name for name in names if getattr(self, name)]


def personal_names(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Return the names that match a shell pattern, or one of the words `batch_norm` and `head`."""
    layer_of = {name: name.rpartition(".")[0] for name in names}
    # A module may hold several networks, and each has a last layer.
    last_layers = {name.partition(".")[0]: layer for name, layer in layer_of.items()}
    layers_by_word = {
        "batch_norm": {layer for name, layer in layer_of.items() if name.endswith("running_mean")},
        "head": set(last_layers.values()),
    }

    def matches(name: str, pattern: str) -> bool:
        return layer_of[name] in layers_by_word.get(pattern, ()) or fnmatchcase(name, pattern)

    return [name for name in layer_of if any(matches(name, pattern) for pattern in patterns)]
