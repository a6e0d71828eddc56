"""Choosing the linear model's penalty by folds, and doing so again if a client is outvoted."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from fedbeat.data.description.small_counts import count_token_holders
from fedbeat.federation.aggregation.some_rows import some_rows
from fedbeat.federation.client import Client
from fedbeat.federation.client.cohort import Cohort, additive
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Product, Stage
from fedbeat.methods.stages.blend.regression import Regression, out_of_fold_logits, slope
from fedbeat.methods.stages.blend.rows import FOLDS, outputs_of, vectors_of
from fedbeat.methods.stages.blend.terms import chosen_terms
from fedbeat.methods.stages.outvoting import (
    Doubting,
    is_doubted,
    is_outvoted,
    judge,
    keeps_everyone,
    warn_of_contradictions,
)

# A round for each. Those above 1,000 are tried only where the inputs are long vectors.
PENALTIES = tuple(10 ** (exponent / 2) for exponent in range(8, -7, -1))
# With more features, clients send only the diagonal of their Gram matrix.
MOST_FOR_FULL_GRAM = 1024
# The weights of all folds' models together, which limits the terms of texts.
MOST_WEIGHTS = 8_000_000


@dataclass(frozen=True)
class Path:
    """The penalties to try, the losses of those tried, and two `Regression`s by their fields."""

    penalties: list[float]
    latest: dict[str, Any]
    best: dict[str, Any] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Linear(Doubting, Stage[Path]):
    name: str

    state_type = Path
    needs_every_client = True

    @property
    def rounds(self) -> int:
        return len(PENALTIES)

    @property
    def hands_over(self) -> Product | None:
        return None

    # On the server

    def start(self, server: Server) -> Path:
        server.require_plain_sums()
        self.raise_doubts(server)
        size, classes = server.description.size, server.description.num_classes
        measure = self._of_texts if server.description.kind == "text" else self._of_vectors
        terms, axes, scales, means = measure(server)
        highest = max(1000, 20 * float(scales.sum()) / size)
        blank = Regression(
            weights=torch.zeros(len(scales), FOLDS + 1, outputs_of(server.description)),
            penalty=highest,
            loss=math.log(classes),
            terms=terms,
            axes=axes.float(),
            scales=scales.float().clamp(min=0),
            means=means,
            curvature=1 / classes,
        )
        return Path([each for each in PENALTIES if each <= highest], vars(blank))

    def round(self, server: Server, state: Path) -> Path:
        penalty = state.penalties[len(state.losses)]
        new = Regression(**state.latest).refitted(server, self.slope, penalty)
        server.log("out_of_fold_loss", new.loss)
        best = vars(new) if new.loss < min(state.losses, default=math.inf) else state.best
        return Path(state.penalties, vars(new), best, [*state.losses, new.loss])

    def is_done(self, state: Path) -> bool:
        losses = state.losses
        is_flat = len(losses) > 2 and min(losses[-2:]) > min(losses[:-2]) - 1e-4
        has_turned = len(losses) > 1 and losses[-1] > 1.01 * min(losses)
        return is_flat or has_turned or len(losses) == len(state.penalties)

    def finish(self, server: Server, state: Path) -> Path:
        server.log("out_of_fold_loss", state.best["loss"])
        server.log("penalty", state.best["penalty"])
        return replace(state, latest=state.best)

    def _of_vectors(self, server: Server) -> tuple[Tensors, Tensor, Tensor, Tensor]:
        width = 1 + server.description.shape[0]
        is_full = width <= MOST_FOR_FULL_GRAM
        like = {"gram": torch.zeros((width, width) if is_full else width, dtype=torch.float64)}
        gram = server.aggregate(self.gram, like=like).tensors["gram"]
        scales, axes = torch.linalg.eigh(gram) if is_full else (gram, torch.empty(0))
        return {}, axes, scales, torch.zeros(width - 1)

    def _of_texts(self, server: Server) -> tuple[Tensors, Tensor, Tensor, Tensor]:
        described = server.description
        assert described.tokenizer is not None
        like = {"texts": torch.zeros(described.tokenizer.size)}
        counts = server.aggregate(self.count_terms, like=like).tensors["texts"]
        most = MOST_WEIGHTS // ((FOLDS + 1) * described.num_classes)
        terms, squares = chosen_terms(counts, described.size, most)
        means = (squares * counts[terms["ids"]]).sqrt() / (size := described.size)
        scales = nn.functional.pad(squares - size * means**2, (1, 0), value=size)
        return terms, torch.empty(0), scales, means

    # On a client

    def gram(self, client: Client, message: Message) -> Message:
        x = nn.functional.pad(vectors_of(client), (1, 0), value=1).double()
        return Message({"gram": x.T @ x if x.shape[1] <= MOST_FOR_FULL_GRAM else x.square().sum(0)})

    def count_terms(self, client: Client, message: Message) -> Message:
        units = client.units.numpy()
        has_groups = units.max(initial=0) + 1 < len(units)
        counts = count_token_holders(client.train, units if has_groups else None)
        ids = torch.tensor(list(counts), dtype=torch.int32)
        return Message(some_rows("texts", ids, torch.tensor(list(counts.values())).float()))

    @additive
    def slope(self, cohort: Cohort, message: Message) -> Message:
        sits_out = cohort.cached("sits out", lambda: cohort.by_row(self._sits_out))
        return slope(cohort, message, ~sits_out)

    def _sits_out(self, client: Client) -> bool:
        return is_doubted(client, self.name)


@dataclass(frozen=True)
class Vote(Linear):
    """Each client checks its labels against the linear model. It has no rounds if all is well."""

    def start(self, server: Server) -> Path:
        earlier: Path = server.result("linear")
        best = Regression(**earlier.best)
        like = {"changed": torch.tensor(0)}
        changed = int(server.aggregate(self.vote, best.message(), like=like).tensors["changed"])
        if keeps_everyone(server.description):
            warn_of_contradictions(server, changed)
            return earlier
        if not changed:
            return earlier
        return Path(earlier.penalties, vars(replace(best, weights=torch.zeros_like(best.weights))))

    @additive
    def vote(self, cohort: Cohort, message: Message) -> Message:
        logits, changed = out_of_fold_logits(cohort, message).split(cohort.sizes), 0
        for client, own in zip(cohort.members, logits, strict=True):
            was_doubted = is_doubted(client, "linear")
            outvoted = judge(client, own, was_doubted, FOLDS)
            if outvoted and not keeps_everyone(client.description):
                client.save({"outvoted": True})
            changed += outvoted != was_doubted
        return Message({"changed": torch.tensor(changed)})

    def _sits_out(self, client: Client) -> bool:
        return is_outvoted(client, self.name)
