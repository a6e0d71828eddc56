"""Exporting boosted trees as one ONNX operator, which walks them faster than tensor code can."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from fedbeat.learners.trees.binning import bins_in_use
from fedbeat.networks.blend import Blend

if TYPE_CHECKING:
    import onnx

ML_DOMAIN, ML_OPSET, TREE_OPERATOR = "ai.onnx.ml", 3, "TreeEnsembleRegressor"
NODE_FIELDS = ("treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids")
WEIGHT_FIELDS = ("treeids", "nodeids", "ids", "weights")


def with_tree_operators(module: nn.Module) -> tuple[nn.Module, list[Blend]]:
    """Return a copy of the module in which each forest traces as an empty operator, and those.

    The nodes are added afterwards, by `fill_tree_operators`, since tracing long lists is slow.
    """
    module = deepcopy(module)
    forests = [part for part in module.modules() if isinstance(part, Blend) and part.trees]
    for number, forest in enumerate(forests):

        def trace_operator(features: Tensor, number: int = number) -> Tensor:
            return torch.onnx.ops.symbolic(
                f"{ML_DOMAIN}::{TREE_OPERATOR}",
                [features],
                {"forest": number},
                dtype=torch.float32,
                shape=[features.shape[0], forests[number].leaves.shape[2]],
                version=ML_OPSET,
            )

        forest.sum_leaves = trace_operator  # type: ignore[method-assign]
    return module, forests


def fill_tree_operators(model: "onnx.ModelProto", forests: Sequence[Blend]) -> None:
    """Give each operator that `with_tree_operators` left empty the nodes of its forest."""
    from onnx.helper import make_attribute

    for node in model.graph.node:
        if node.op_type == TREE_OPERATOR:
            attributes = _tree_attributes(forests[node.attribute.pop().i])
            node.attribute.extend(make_attribute(*item) for item in attributes.items())


def _tree_attributes(forest: Blend) -> dict[str, Any]:
    """Return a forest as the operator's attributes.

    A node sends any set of bins to its right, but the operator only compares. So a node becomes a
    chain of comparisons, one for each edge at which the side changes, which share its two children.
    """
    goes_right = forest.bits.bool().numpy()[forest.goes_right.numpy()]
    goes_right = goes_right.reshape(*forest.features.shape, -1)  # [trees, nodes, bins]
    features, leaves, edges = forest.features.tolist(), forest.leaves.tolist(), forest.edges.numpy()
    splits, bins = forest.features.shape[1], bins_in_use(forest.edges)
    nodes: list[list[Any]] = []  # Each has the values of `NODE_FIELDS`.
    weights: list[list[Any]] = []  # Each has the values of `WEIGHT_FIELDS`.

    def add_subtree(tree: int, node: int, ids: Iterator[int]) -> int:
        """Add a node, counted level by level, with all nodes below it. Return the id of its top."""
        if node >= splits:
            leaf = next(ids)
            nodes.append([tree, leaf, "LEAF", 0, 0.0, 0, 0])
            weights.extend([tree, leaf, *item] for item in enumerate(leaves[tree][node - splits]))
            return leaf
        feature = features[tree][node]
        sides = goes_right[tree, node, : bins[feature]]
        last_bins = np.flatnonzero(sides[1:] != sides[:-1]).tolist()
        if not last_bins:
            return add_subtree(tree, 2 * node + 1 + int(sides[0]), ids)
        chain = [next(ids) for _ in last_bins]
        children = [add_subtree(tree, 2 * node + 1 + side, ids) for side in (0, 1)]
        successors = [*chain[1:], children[int(sides[-1])]]
        for link, last_bin, above in zip(chain, last_bins, successors, strict=True):
            edge, below = float(edges[feature, last_bin]), children[int(sides[last_bin])]
            nodes.append([tree, link, "BRANCH_LEQ", feature, edge, below, above])
        return chain[0]

    for tree in range(forest.trees):
        add_subtree(tree, 0, count())
    nodes.sort()  # A tree's first node is its root.
    return {
        "n_targets": forest.leaves.shape[2],
        **{f"nodes_{name}": [node[i] for node in nodes] for i, name in enumerate(NODE_FIELDS)},
        **{f"target_{name}": [row[i] for row in weights] for i, name in enumerate(WEIGHT_FIELDS)},
    }
