"""Boosted trees in few exchanges: many trees grow at once, each by one level in every exchange.

An exchange is one round trip to all clients. Trees that grow one after another take one for each
level of each tree. Here every exchange starts some trees, deepens all others on the current
gradients, and finishes the oldest, whose leaves come from that same sum. Each cross-validation fold
has a forest, trained on the other folds, and the forests are averaged.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fedbeat.federation.message import Message, Tensors
from fedbeat.learners.exact import UNIT
from fedbeat.learners.learner import Learner, Problem, Query
from fedbeat.learners.rows import FOLDS, Rows
from fedbeat.learners.trees import binning
from fedbeat.learners.trees.binning import BINS, Buckets
from fedbeat.learners.trees.histograms import TREE_TENSORS, Booster, Walk
from fedbeat.learners.trees.splits import best_splits
from fedbeat.seeding import numpy_generator

SPLIT_TENSORS = TREE_TENSORS[:2]
# Growth stops after this number of exchanges that have not lowered the out-of-fold loss.
PATIENCE = 6
# A larger table is cut into subsets of at most this size, and each exchange sums up one of them.
MAX_ROWS_AT_ONCE = 50_000
# The first number keeps a whole fit within 80 exchanges. Larger tables gain from more.
STEPS, STEPS_PER_FURTHER_SUBSET, MAX_STEPS = 41, 16, 300
ROUGH_STEPS = 9
# The most values that all clients' histograms of one exchange may hold together.
MAX_HISTOGRAM_VALUES = 24_000_000


@dataclass(frozen=True)
class Forests:
    """The trees of all folds, in the order in which they were started.

    Args:
        seed: It decides which features each level of each tree tries.
        binning: Empty at first. Then `coding`, which collapses one-hot inputs into features, the
            features' bin `edges`, and the `baseline` score.
        trees: `features`, [trees, FOLDS, nodes]; `goes_right`, a bit for each bin, [trees, FOLDS,
            nodes, BINS/8]; and `leaves`, [trees, FOLDS, leaves, outputs]. Nodes go by level.
        losses: The mean out-of-fold loss at each exchange so far.
    """

    seed: int
    binning: Tensors = field(default_factory=dict)
    trees: Tensors = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Trees(Learner[Forests]):
    """Gradient-boosted trees.

    Args:
        depth: The levels of a tree.
        trees_at_once: The trees that each exchange starts, and finishes.
        steps: The most exchanges that finish trees.
        buckets: The most entries of a numeric feature's histogram in one node.
        learning_rate: Of the trees of one exchange together.
        feature_share: The share of the features that each level of a tree tries.
        rate_gain: The learning rate rises by this much, times the share of the loss that the trees
            have explained. The less noise there is, the longer a step can be.
    """

    depth: int
    trees_at_once: int
    steps: int
    buckets: int = 32
    learning_rate: float = 0.35
    feature_share: float = 0.5
    rate_gain: float = 0.0

    name, title, state_type = "trees", "boosted trees", Forests

    @classmethod
    def for_problem(cls, problem: Problem) -> "Trees":
        """Return trees of a size that suits the rows, made smaller if their sums are too large."""
        rows = problem.description.size
        subsets = math.ceil(rows / MAX_ROWS_AT_ONCE)
        trees = cls(
            problem,
            depth=4 if rows < 1000 else min(6 + round(math.log2(subsets)), 9),
            trees_at_once=3 if subsets == 1 else 2,
            steps=min(STEPS + STEPS_PER_FURTHER_SUBSET * (subsets - 1), MAX_STEPS),
        )
        if problem.target.has_quadratic_loss:
            trees = trees._for_quadratic_loss()
        shallower = [{"depth": depth} for depth in range(trees.depth - 1, 2, -1)]
        for change in [*shallower, {"buckets": min(trees.buckets, 16)}, {"trees_at_once": 2}]:
            if trees.histogram_values > MAX_HISTOGRAM_VALUES:
                trees = replace(trees, **cast(dict[str, Any], change))
        return trees

    @property
    def max_exchanges(self) -> int:
        return self.steps + 2  # The bins and the roots come first.

    def rough(self) -> "Trees":
        depth, steps = min(self.depth, 4), min(self.steps, ROUGH_STEPS)
        return Trees(self.problem, depth, trees_at_once=2, steps=steps, learning_rate=0.7)

    def _for_quadratic_loss(self) -> "Trees":
        """Return trees that take longer steps, since a Newton step is then exact.

        There are more of them, shallower and with nearly random cuts, since their sum is smoother.
        """
        trees, rows = replace(self, learning_rate=0.25), self.problem.description.size
        if rows < 2500:
            return replace(trees, depth=4, trees_at_once=6, buckets=4, rate_gain=0.9)
        if rows < 10_000:
            return replace(trees, depth=5, trees_at_once=6, buckets=6, rate_gain=0.6)
        depth, trees_at_once = self.depth - 1, self.trees_at_once + 1
        return replace(trees, depth=depth, trees_at_once=trees_at_once, buckets=8, rate_gain=0.4)

    # On the server

    def start(self, seed: int) -> Forests:
        return Forests(seed)

    def query(self, state: Forests, is_first_of_round: bool) -> Query | None:
        if not state.binning:
            grid = torch.empty(len(self._is_category), binning.GRID_SIZE, dtype=torch.int32)
            labels = self.problem.target.label_sums(self.problem.target.encode([]))
            return Query(Message(), {"grid": grid, "labels": labels})
        step = len(state.losses)
        if step > self.steps or step - 1 - self._best_step(state) >= PATIENCE:
            return None
        finished = step * self.trees_at_once
        send_history = is_first_of_round or step == 0
        first = 0 if send_history else finished - self.trees_at_once
        growing = self._growing(state.seed, step, binning.bins_in_use(state.binning["edges"]))
        message = Message.of_groups(
            binning=state.binning if send_history else {},
            finished={name: state.trees[name][first:finished] for name in TREE_TENSORS},
            growing={name: state.trees[name][finished:][: len(growing)] for name in SPLIT_TENSORS},
        )
        like = {"loss_and_rows": torch.empty(2, dtype=torch.long)}
        for tree, (level, buckets) in growing.items():
            shape = self.problem.target.outputs, FOLDS * 2**level, int(buckets.widths.sum()), 2
            like[str(tree)] = torch.empty(shape, dtype=torch.int32)
        return Query(Message(message.tensors, {"seed": state.seed, "step": step}), like)

    def update(self, state: Forests, totals: Tensors) -> Forests:
        if not state.binning:
            return self._first_forests(state.seed, totals)
        step, bins = len(state.losses), binning.bins_in_use(state.binning["edges"])
        trees = {name: part.clone() for name, part in state.trees.items()}
        features, goes_right, leaves = (trees[name].numpy() for name in TREE_TENSORS)
        total_loss, rows = totals["loss_and_rows"].tolist()
        loss = total_loss * UNIT / max(rows, 1)
        unit, dispersion = self._fixed_point_unit, self.problem.target.dispersion(loss)
        explained = max(0.0, 1 - loss / state.losses[0]) if step and state.losses[0] > 0 else 0.0
        rate = (self.learning_rate + self.rate_gain * explained) / self.trees_at_once
        for tree, (level, buckets) in self._growing(state.seed, step, bins).items():
            output = tree % self.problem.target.outputs
            splits = best_splits(totals[str(tree)].numpy(), unit, buckets, output, dispersion)
            nodes, shape = slice(2**level - 1, 2 ** (level + 1) - 1), (FOLDS, 2**level, -1)
            features[tree, :, nodes] = splits.feature.reshape(FOLDS, -1)
            goes_right[tree, :, nodes] = np.packbits(splits.goes_right, -1).reshape(shape)
            if level == self.depth - 1:
                leaves[tree] = rate * splits.values.reshape(leaves[tree].shape)
        return replace(state, trees=trees, losses=[*state.losses, loss])

    def model(self, state: Forests) -> Message:
        count = self._best_step(state) * self.trees_at_once
        finished = {name: state.trees[name][:count].clone() for name in TREE_TENSORS}
        return Message.of_groups(binning=state.binning, finished=finished)

    def network(self, state: Forests) -> tuple[dict[str, Any], Tensors]:
        target, inputs = self.problem.target, self.problem.description.shape[0]
        trees = {
            name: part.flatten(0, 1) for name, part in self.model(state).group("finished").items()
        }
        bias = target.network_outputs(state.binning["baseline"])
        sizes: dict[str, Any] = {"input_shape": [inputs], "num_classes": len(bias)}
        weights = {"linear.weight": torch.zeros(len(bias), inputs), "linear.bias": bias}
        if count := len(trees["leaves"]):
            sizes |= {"trees": count, "depth": self.depth, "bins": BINS, "is_packed": True}
            sizes |= {"features": len(self._is_category), "leaf_size": target.outputs}
            weights |= {name: state.binning[name] for name in ("coding", "edges")}
            weights["features"] = trees["features"].long()
            weights["leaves"] = trees["leaves"] / FOLDS
            weights["goes_right"] = trees["goes_right"]
        return sizes, weights

    def metrics(self, state: Forests) -> dict[str, Any]:
        if not state.losses:
            return {}
        return {
            "trees": self._best_step(state) * self.trees_at_once,
            "trees_loss": min(state.losses),
        }

    def _first_forests(self, seed: int, totals: Tensors) -> Forests:
        """Return the bins, and room for all trees. A node that is not split sends all rows left."""
        count, nodes = self.steps * self.trees_at_once, 2**self.depth - 1
        target = self.problem.target
        return Forests(
            seed,
            {
                "coding": self._coding.matrix,
                "edges": binning.bin_edges(totals["grid"]),
                "baseline": target.baseline(totals["labels"]),
            },
            {
                "features": torch.zeros(count, FOLDS, nodes, dtype=torch.int32),
                "goes_right": torch.zeros(count, FOLDS, nodes, BINS // 8, dtype=torch.uint8),
                "leaves": torch.zeros(count, FOLDS, nodes + 1, target.outputs),
            },
        )

    @staticmethod
    def _best_step(state: Forests) -> int:
        return int(np.argmin(state.losses)) if state.losses else 0

    # On a client

    def statistics(self, rows: Rows, query: Message) -> Tensors:
        if "step" not in query.scalars:
            features = (batch @ self._coding.matrix for batch in rows.batches())
            grid = binning.count_on_grid(torch.cat(list(features)))
            return {
                "grid": grid,
                "labels": self.problem.target.label_sums(rows.labels[rows.is_counted]),
            }
        step, growing = query.scalars["step"], query.group("growing")
        booster, bins = self._booster(rows, query), rows.memory["bins in use"]
        derivatives = booster.derivatives(self.problem.target)
        subset = step % self._row_subsets
        packed = booster.pack(derivatives, subset, self._fixed_point_unit)
        sums = {"loss_and_rows": booster.validation_loss(derivatives)}
        for tree, (level, buckets) in self._growing(query.scalars["seed"], step, bins).items():
            splits = [growing[name][tree - booster.trees].numpy() for name in SPLIT_TENSORS]
            nodes = booster.nodes(tree, level, splits, subset)
            sums[str(tree)] = booster.histograms(packed, nodes, level, buckets, subset)
        return sums

    def out_of_fold(self, rows: Rows, model: Message) -> Tensor:
        bins, trees = self._bin_rows(rows, model.group("binning")), model.group("finished")
        scores = model.group("binning")["baseline"][:, None].repeat(1, len(rows))
        for tree in zip(*(trees[name].numpy() for name in TREE_TENSORS), strict=True):
            scores += Walk(bins, rows.folds.numpy()).leaf_values(*tree)
        return self.problem.target.network_outputs(scores.T)

    def _booster(self, rows: Rows, query: Message) -> Booster:
        """Return the client's booster, with the scores of all finished trees."""
        finished, trees = query.scalars["step"] * self.trees_at_once, query.group("finished")
        booster = rows.memory.get("booster")
        if (sent := query.group("binning")) and (booster is None or booster.trees > finished):
            booster = Booster(rows, self._bin_rows(rows, sent), sent["baseline"], self._row_subsets)
            rows.memory["booster"] = booster
            rows.memory["bins in use"] = binning.bins_in_use(sent["edges"])
        booster = rows.memory["booster"]
        already_added = booster.trees - (finished - len(trees["leaves"]))
        booster.add_trees({name: part[already_added:] for name, part in trees.items()})
        return booster

    def _bin_rows(self, rows: Rows, sent: Tensors) -> np.ndarray:
        parts = [binning.to_bins(batch @ sent["coding"], sent["edges"]) for batch in rows.batches()]
        return np.concatenate(parts, 1)

    # On both

    def _growing(self, seed: int, step: int, bins: np.ndarray) -> dict[int, tuple[int, Buckets]]:
        """Return for each growing tree its level, and what it tries there. `bins` is [F].

        The first trees start part of the way down, so that they finish at once and are shallow.
        """
        random = numpy_generator(seed, "features", step)
        first, growing = step * self.trees_at_once, {}
        for tree in range(first, min(step + self.depth, self.steps) * self.trees_at_once):
            level = self.depth - 1 - (tree - first) // self.trees_at_once
            sizes = self._features_tried, self.buckets
            growing[tree] = level, Buckets.draw(random, bins, self._is_category, *sizes)
        return growing

    @cached_property
    def _coding(self) -> binning.Coding:
        return binning.feature_coding(self.problem.description)

    @property
    def _is_category(self) -> np.ndarray:
        return self._coding.is_category.numpy()

    @property
    def _features_tried(self) -> int:
        features = len(self._is_category)
        return min(features, max(3, math.ceil(self.feature_share * features)))

    @property
    def _row_subsets(self) -> int:
        return math.ceil(self.problem.description.size / MAX_ROWS_AT_ONCE)

    @property
    def _fixed_point_unit(self) -> float:
        """The finest unit in which the gradients of all rows add up to an int32."""
        largest_sum = (self.problem.description.size + 1) * self.problem.target.derivative_bound
        return 2.0 ** (math.ceil(math.log2(largest_sum)) - 30)

    @property
    def histogram_values(self) -> float:
        """About how many values all clients' histograms have together, at most."""
        description = self.problem.description
        nodes = self.trees_at_once * FOLDS * 2**self.depth
        widths = self._coding.matrix.count_nonzero(0).clamp(self.buckets, BINS)
        per_node = self._features_tried * float(widths.float().mean()) * 2
        return len(description.sizes) * nodes * per_node * self.problem.target.outputs
