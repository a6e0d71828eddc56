"""Boosted trees from summed histograms. They equal those that the pooled samples would give.

A forest grows without each fold, all in the same exchanges: one for each level of a tree.
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedbeat.data.description import Description
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server
from fedbeat.federation.stage import Product, Stage
from fedbeat.methods.stages.blend import growing
from fedbeat.methods.stages.blend.rows import FOLDS, vectors_of
from fedbeat.methods.stages.outvoting import is_outvoted
from fedbeat.networks.blend import as_logits, binned, descend, leaf_values

TREES_A_ROUND, MOST_ROUNDS = 10, 40
PARTS = ("features", "goes_right", "leaves")
# The numbers that all clients together may send for a tree's last level.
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

    @classmethod
    def suiting(cls, name: str, description: Description) -> "Trees | None":
        """Larger for more samples. None where the histograms would be too much to send."""
        size, features = description.size, len(growing.coding_of(description)[1])
        tried = features if features < 8 else math.ceil(0.6 * features)
        depth = 3 if size < 1000 else 5 if size < 3000 else 6
        bins = 32 if size < 1000 else 256
        each = len(description.sizes) * FOLDS * 2 * _outputs(description) * tried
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
        clients = server.aggregate(self.catch_up, briefing).clients
        is_category, losses = growing.coding_of(server.description)[1], list(state.losses)
        grown: list[Tensors] = [{name: each[:0] for name, each in before.items()}]
        for number in range(len(losses), len(losses) + TREES_A_ROUND):
            tree, loss = self._grow(server, clients, number, grown[-1], is_category)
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
        self, server: Server, clients: list[str], number: int, last: Tensors, is_category: Tensor
    ) -> tuple[Tensors, float]:
        """One more tree for each fold, and the out-of-fold loss before it."""
        tree, outputs = self._blank(server), _outputs(server.description)
        tried = torch.randperm(len(is_category), generator=server.random)[: self.tried]
        for level in range(self.depth):
            nodes = slice(2**level - 1, 2 ** (level + 1) - 1)
            so_far = {name: tree[name][0, :, : nodes.start].clone() for name in PARTS[:2]}
            groups = {"tree": {**so_far, "tried": tried}, "trees": {} if level else last}
            message = replace(
                Message.of_groups(**groups), scalars={"level": level, "number": number}
            )
            like = {"sums": torch.empty(2, outputs, FOLDS * 2**level, self.tried, self.bins)}
            totals = server.aggregate(
                self.sum_up, message, clients, like=like, numbers=["loss", "count"]
            )
            feature, goes_right, children = growing.best_splits(
                totals.tensors["sums"], is_category[tried], number
            )
            tree["features"][0, :, nodes] = tried[feature].view(FOLDS, -1)
            tree["goes_right"][0, :, nodes] = goes_right.view(FOLDS, -1, self.bins)
            clients = totals.clients  # One that has dropped out lacks a tree until the next round.
        leaves = self.lr * growing.leaves_of(children).view(outputs, FOLDS, -1)
        tree["leaves"][0] = leaves.permute(1, 2, 0)
        return tree, totals.scalars["loss"] / max(totals.scalars["count"], 1)

    def _blank(self, server: Server) -> dict[str, Tensor]:
        nodes = 2**self.depth - 1
        return {
            "features": torch.zeros(1, FOLDS, nodes, dtype=torch.long),
            "goes_right": torch.zeros(1, FOLDS, nodes, self.bins, dtype=torch.uint8),
            "leaves": torch.zeros(1, FOLDS, nodes + 1, _outputs(server.description)),
        }

    # On a client

    def count(self, client: Client, message: Message) -> Message:
        counts = client.train.labels.bincount(minlength=client.description.num_classes).float()
        grid = growing.grid_counts(vectors_of(client) @ message.tensors["coding"].cpu())
        return Message({"grid": grid, "counts": counts * (not is_outvoted(client, "vote"))})

    def catch_up(self, client: Client, message: Message) -> None:
        own, trees = Scores.of(client, message.group("binning")), message.group("trees")
        if own.trees > len(trees["leaves"]) or own.round >= client.round:  # It is played again.
            own.reset()
        own.add({name: each[own.trees :] for name, each in trees.items()})
        own.round = client.round

    def sum_up(self, client: Client, message: Message) -> Message:
        """Gradients and curvatures by node, feature and bin, of the samples that a fold may see."""
        own, tree = Scores.of(client), message.group("tree")
        level, tried = message.scalars["level"], tree["tried"].cpu()
        if not level:
            own.add(message.group("trees"))
        if own.trees != message.scalars["number"]:
            raise LookupError("It has missed a tree, and takes part again from the next round.")
        losses, slopes = growing.slopes(own.values, own.labels)
        is_seen = own.folds != torch.arange(FOLDS)[:, None]
        place = descend(own.bins, tree["features"].cpu(), tree["goes_right"].cpu(), level).T
        nodes = (place + 2**level * torch.arange(FOLDS)[:, None]).flatten() * self.bins
        terms = (slopes * is_seen).flatten(2).flatten(0, 1)
        sums = torch.zeros(len(tried), len(terms), FOLDS * 2**level * self.bins)
        for into, bins in zip(sums, own.bins.T[tried], strict=True):
            into.scatter_add_(1, (nodes + bins.repeat(FOLDS)).expand_as(terms), terms)
        sums = sums.view(len(tried), 2, -1, FOLDS * 2**level, self.bins).permute(1, 2, 3, 0, 4)
        scalars = {"loss": float((losses * ~is_seen).sum()), "count": len(own.labels)}
        return Message({"sums": sums.contiguous()}, scalars)


class Scores:
    """A client's bins, and the forests' scores so far, [O, folds, N]. They stay in memory."""

    def __init__(self, client: Client, binning: Tensors, rows: slice) -> None:
        coding, edges, self._prior = (binning[name].cpu() for name in ("coding", "edges", "prior"))
        self.bins = torch.cat(
            [binned(x, coding, edges) for x in vectors_of(client)[rows].split(4096)]
        )
        self.labels, self.folds = client.train.labels[rows], client.folds(FOLDS)[rows]
        self.reset()

    @classmethod
    def of(cls, client: Client, binning: Tensors | None = None) -> "Scores":
        """Those of the samples to train on: all, or none if the client is outvoted."""
        rows = slice(0 if is_outvoted(client, "vote") else None)
        return client.cached("scores", lambda: cls(client, binning or {}, rows))

    def reset(self) -> None:
        self.values = self._prior[:, None, None].repeat(1, FOLDS, len(self.bins))
        self.trees = self.round = 0

    def add(self, trees: Tensors) -> None:
        """One by one, so that the sum does not depend on how many came at once."""
        for parts in zip(*(trees[name].cpu() for name in PARTS), strict=True):
            self.values += leaf_values(self.bins, *parts).permute(2, 1, 0)
            self.trees += 1


def out_of_fold_scores(client: Client, binning: Tensors, trees: Tensors) -> Tensor:
    """Logits for all of a client's training samples, [N, C]."""
    scores = Scores(client, binning, slice(None))
    scores.add(trees)
    return as_logits(scores.values[:, scores.folds, torch.arange(len(scores.folds))].T)


def _outputs(description: Description) -> int:
    return 1 if description.num_classes == 2 else description.num_classes
