"""Boosted trees from summed histograms. They equal those that the pooled samples would give.

A forest grows without each fold, all in the same exchanges: one for each level of a tree. Clients
sum up only the lighter child of each node, since the other's histogram is the rest of its parent's.
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedbeat.data.description import Description
from fedbeat.federation.client import Client
from fedbeat.federation.client.cohort import Cohort, additive
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Product, Stage
from fedbeat.methods.stages.blend import growing
from fedbeat.methods.stages.blend.exact import UNIT
from fedbeat.methods.stages.blend.rows import FOLDS, outputs_of, raise_cache_lost, vectors_of
from fedbeat.methods.stages.blend.scores import PARTS, Scores
from fedbeat.methods.stages.outvoting import is_outvoted

TREES_A_ROUND, MOST_ROUNDS = 10, 40
# The numbers that all clients' histograms of a tree's last level may have together.
MOST_NUMBERS = 12_000_000


@dataclass(frozen=True)
class Forests:
    """The trees so far.

    Args:
        binning: `coding` and `edges`, as `Blend` has them, and `prior`, the scores before any tree.
        trees: Each of `PARTS` as `Blend` has it, but [trees, folds, ...].
        losses: The out-of-fold loss before each tree.
    """

    binning: Tensors
    trees: Tensors
    losses: list[float] = field(default_factory=list)

    @property
    def best(self) -> Tensors:
        """As many trees as gave the least loss."""
        count = self.losses.index(min(self.losses))
        return {name: each[:count].cpu() for name, each in self.trees.items()}


@dataclass(frozen=True)
class Trees(Stage[Forests]):
    """Each tree may split on `tried` features, drawn at random."""

    name: str
    depth: int
    bins: int
    tried: int
    lr: float

    state_type = Forests
    needs_every_client = True

    @classmethod
    def suiting(cls, name: str, description: Description) -> "Trees | None":
        """Larger for more samples. None where the histograms would be too much to send."""
        size, features = description.size, len(growing.coding_of(description)[1])
        tried = features if features < 8 else math.ceil(0.6 * features)
        depth = 3 if size < 1000 else 5 if size < 3000 else 6
        bins = 32 if size < 1000 else 256
        each = len(description.sizes) * FOLDS * 2 * outputs_of(description) * tried
        while each * 2 ** (depth - 1) * bins > MOST_NUMBERS:
            if (depth, bins) == (3, 32):
                return None
            depth, bins = (depth, bins // 2) if bins > 32 else (depth - 1, bins)
        return cls(name, depth, bins, tried, lr=0.1 if size < 1000 else 0.15)

    @property
    def rounds(self) -> int:
        return MOST_ROUNDS

    @property
    def hands_over(self) -> Product | None:
        return None

    # On the server

    def start(self, server: Server) -> Forests:
        server.require_plain_sums()
        coding, classes = growing.coding_of(server.description)[0], server.description.num_classes
        like = {
            "grid": torch.zeros(coding.shape[1], growing.GRID_SIZE),
            "counts": torch.zeros(classes),
        }
        totals = server.aggregate(self.count, Message({"coding": coding}), like=like).tensors
        prior = (totals["counts"] + 1).log()
        binning = {
            "coding": coding,
            "edges": growing.edges_of(totals["grid"], self.bins),
            "prior": prior.diff() if classes == 2 else prior,
        }
        return Forests(binning, {name: each[:0] for name, each in self._blank(server).items()})

    def round(self, server: Server, state: Forests) -> Forests:
        """Clients are sent all trees once, and after that only this round's."""
        before = {name: each.cpu() for name, each in state.trees.items()}
        briefing = Message.of_groups(binning=state.binning, trees=before)
        server.aggregate(self.catch_up, briefing)
        is_category, losses = growing.coding_of(server.description)[1], list(state.losses)
        categories = growing.category_bins(state.binning["edges"].cpu(), is_category)
        grown: list[Tensors] = [{name: each[:0] for name, each in before.items()}]
        for number in range(len(losses), len(losses) + TREES_A_ROUND):
            tree, loss = self._grow(server, number, grown[-1], categories)
            grown.append(tree)
            losses.append(loss)
        server.log("out_of_fold_loss", losses[-1])
        trees = {name: torch.cat([each[name] for each in (before, *grown)]) for name in PARTS}
        return replace(state, trees=trees, losses=losses)

    def is_done(self, state: Forests) -> bool:
        earlier, recent = state.losses[:-TREES_A_ROUND], state.losses[-TREES_A_ROUND:]
        return bool(earlier) and min(recent) > 0.999 * min(earlier)

    def finish(self, server: Server, state: Forests) -> Forests:
        server.log("out_of_fold_loss", min(state.losses))
        server.log("trees", len(state.best["leaves"]))
        return state

    def _grow(
        self, server: Server, number: int, last: Tensors, categories: Tensor
    ) -> tuple[Tensors, float]:
        """One more tree for each fold, and the out-of-fold loss before it."""
        tree, outputs = self._blank(server), outputs_of(server.description)
        tried = torch.randperm(len(categories), generator=server.random)[: self.tried]
        wanted, parents = torch.arange(FOLDS), None
        for level in range(self.depth):
            nodes = slice(2**level - 1, 2 ** (level + 1) - 1)
            so_far = {name: tree[name][0, :, : nodes.start].clone() for name in PARTS[:2]}
            asked = {**so_far, "tried": tried, "wanted": wanted}
            tensors = Message.of_groups(tree=asked, trees={} if level else last).tensors
            like = {
                "sums": torch.empty(
                    len(wanted), self.tried, self.bins, 2, outputs, dtype=torch.long
                ),
                "loss": torch.empty(2, dtype=torch.long),
            }
            message = Message(tensors, {"level": level, "number": number})
            totals = server.aggregate(self.sum_up, message, like=like)
            parents = _with_siblings(totals.tensors["sums"], wanted, parents)
            sums = torch.from_numpy(parents.permute(3, 4, 0, 1, 2).numpy().astype("f4", order="C"))
            feature, goes_right, children = growing.best_splits(
                sums.mul_(UNIT), categories[tried], number
            )
            tree["features"][0, :, nodes] = tried[feature].view(FOLDS, -1)
            tree["goes_right"][0, :, nodes] = goes_right.view(FOLDS, -1, self.bins)
            wanted = 2 * torch.arange(len(feature)) + children[1].sum(0).argmin(1)
        leaves = self.lr * growing.leaves_of(children).view(outputs, FOLDS, -1)
        tree["leaves"][0] = leaves.permute(1, 2, 0)
        loss, count = totals.tensors["loss"].tolist()
        return tree, loss * UNIT / max(count, 1)

    def _blank(self, server: Server) -> dict[str, Tensor]:
        nodes = 2**self.depth - 1
        return {
            "features": torch.zeros(1, FOLDS, nodes, dtype=torch.long),
            "goes_right": torch.zeros(1, FOLDS, nodes, self.bins, dtype=torch.uint8),
            "leaves": torch.zeros(1, FOLDS, nodes + 1, outputs_of(server.description)),
        }

    # On a client

    def count(self, client: Client, message: Message) -> Message:
        counts = client.train.labels.bincount(minlength=client.description.num_classes).float()
        grid = growing.grid_counts(vectors_of(client) @ message.tensors["coding"].cpu())
        return Message({"grid": grid, "counts": counts * (not is_outvoted(client, "vote"))})

    @additive
    def catch_up(self, cohort: Cohort, message: Message) -> None:
        own = cohort.cached("scores", lambda: Scores(cohort, message.group("binning")))
        trees = message.group("trees")
        if own.trees > len(trees["leaves"]) or own.round >= cohort.round:  # It is played again.
            own.reset()
        own.add({name: each[own.trees :] for name, each in trees.items()})
        own.round = cohort.round

    @additive
    def sum_up(self, cohort: Cohort, message: Message) -> Message:
        """Gradients and curvatures by node, feature and bin, of the samples that a fold may see."""
        own: Scores = cohort.cached("scores", raise_cache_lost)
        tree, level = message.group("tree"), message.scalars["level"]
        if last := message.group("trees"):
            own.add(last)
        if own.trees != message.scalars["number"]:
            raise_cache_lost()
        own.walk.to_level(level, tree["features"], tree["goes_right"])
        sums = own.histograms(tree["wanted"], tree["tried"], self.bins)
        return Message({"sums": sums, "loss": own.loss})


def _with_siblings(sums: Tensor, wanted: Tensor, parents: Tensor | None) -> Tensor:
    """The histograms of all of a level's nodes, from those of one child of each parent."""
    if parents is None:
        return sums
    level = sums.new_empty(2 * len(sums), *sums.shape[1:])
    return level.index_copy_(0, wanted, sums).index_copy_(0, wanted ^ 1, parents - sums)
