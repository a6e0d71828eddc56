"""The trainer's options for the way from a client's trained weights to the server's new ones."""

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
    """See the arguments of `FederatedTrainer`."""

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
        return cls(**{each.name: getattr(trainer, each.name) for each in fields(cls)})

    def steps_with(self, hook: str) -> list[Step]:
        """The steps that have this hook, in order. The server's optimiser comes last."""
        own = (
            [ServerOptimizer(self.server_optimizer, self.server_lr)]
            if self.server_optimizer
            else []
        )
        return [step for step in (*(self.steps or ()), *own) if overrides(step, hook)]

    @cached_property
    def codec(self) -> Codec | None:
        """How a change travels. With None, the trained weights travel as they are."""
        if self.compress == "topk":
            return TopK(self.top_share or DEFAULT_TOP_SHARE)
        if self.compress:
            return Half() if self.compress == "fp16" else Int8()
        return Exact() if self.steps_with("on_client") else None

    @cached_property
    def acts_on_clients(self) -> bool:
        return bool(self.codec or self.personal)

    @property
    def in_use(self) -> list[str]:
        return [each.name for each in fields(self) if getattr(self, each.name) != each.default]

    @property
    def needing_totals(self) -> list[str]:
        """Those of the options in use that only `Server.aggregate` can apply."""
        names = ("server_optimizer", "compress", "personal", "steps")
        return [name for name in names if getattr(self, name)]


def personal_names(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """The weights that match a shell pattern, or one of the words `batch_norm` and `head`."""
    layers = {name: name.rpartition(".")[0] for name in names}
    named = {
        "batch_norm": {layer for name, layer in layers.items() if name.endswith("running_mean")},
        # A module may hold several networks, and each has a last layer.
        "head": set({name.partition(".")[0]: layer for name, layer in layers.items()}.values()),
    }
    return [
        name
        for name, layer in layers.items()
        if any(layer in named.get(each, ()) or fnmatchcase(name, each) for each in patterns)
    ]
