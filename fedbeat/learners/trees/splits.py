"""The server's side of growing a tree: the best split of each node, from summed histograms."""

from typing import NamedTuple

import numpy as np

L2_PENALTY = 3.0
MIN_CHILD_HESSIAN = 0.1
# A category's mean gradient is shrunk by this much Hessian, before categories are sorted by it.
CATEGORY_PRIOR = 5.0
FREE = 2
CATEGORY_COST = JITTER = 0.0


class Splits(NamedTuple):
    """One split for each of M nodes. A node that no split improves sends all rows left.

    Args:
        feature: A position among the features that were tried, [M].
        goes_right: Whether each bin of that feature goes right, [M, B].
        values: The regularised Newton step of the left and the right child, [M, 2, O].
    """

    feature: np.ndarray
    goes_right: np.ndarray
    values: np.ndarray


def best_splits(
    histograms: np.ndarray, unit: float, widths: np.ndarray, categories: int, bins: int, output: int
) -> Splits:
    """Find the split of each node that lowers the loss most.

    Args:
        histograms: Sums of Hessians and gradients, [O, M, all bins, 2], in int32. The tried
            features' bins stand end to end.
        unit: What 1 stands for in those sums.
        widths: The number of bins of each tried feature.
        categories: So many of the last features are categories. Their bins are tried in the order
            of their mean gradient.
        bins: B, the most bins that a feature can have.
        output: The output whose gradient gives that order.
    """
    starts = np.cumsum(widths) - widths
    feature_of_bin = np.repeat(np.arange(len(widths)), widths)
    nodes = np.arange(histograms.shape[1])
    order = np.tile(np.arange(len(feature_of_bin)), (len(nodes), 1))
    pairs = histograms.view(np.int64)[..., 0]  # A gradient and its Hessian add up as one number.
    if categories:
        first = starts[-categories]
        hessian, gradient = np.moveaxis(histograms[output, :, first:] * unit, -1, 0)
        keys = np.arctan(gradient / (hessian + CATEGORY_PRIOR)) + 4 * feature_of_bin[first:]
        order[:, first:] = first + keys.argsort(kind="stable")
        pairs = np.take_along_axis(pairs, order[None], 2)

    running = pairs.cumsum(-1)
    whole = running[..., widths[0] - 1, None]
    left = running - whole * feature_of_bin  # Every feature's bins add up to the whole node.
    (left_g, left_h), (right_g, right_h) = _unpack(left, unit), _unpack(whole - left, unit)
    scores = node_score(left_g, left_h) + node_score(right_g, right_h)
    scores *= np.minimum(left_h.sum(0), right_h.sum(0)) >= MIN_CHILD_HESSIAN
    unsplit = node_score(*_unpack(whole, unit))
    if categories:
        present = np.add.reduceat(hessian > 0, starts[-categories:] - first, 1, int)
        scores[:, first:] -= CATEGORY_COST * (present - FREE).clip(0).repeat(
            widths[-categories:], 1
        )
    if JITTER:
        scores = (scores - unsplit).clip(0) * np.exp(
            JITTER * np.random.default_rng(0).standard_normal(scores.shape, dtype=np.float32)
        ) + unsplit
    cut = scores.argmax(1)
    is_better = scores[nodes, cut] > unsplit[:, 0] + 1e-6
    cut = np.where(is_better, cut, widths[0] - 1)

    feature = feature_of_bin[cut]
    node, place = np.nonzero(
        (feature_of_bin == feature[:, None]) & (cut[:, None] < np.arange(order.shape[1]))
    )
    goes_right = np.zeros((len(nodes), bins), bool)
    goes_right[node, order[node, place] - starts[feature[node]]] = True
    children = [(left_g, left_h), (right_g, right_h)]
    values = [leaf_values(g[:, nodes, cut], h[:, nodes, cut]).T for g, h in children]
    return Splits(feature, goes_right, np.stack(values, 1))


def node_score(gradient_sum: np.ndarray, hessian_sum: np.ndarray) -> np.ndarray:
    """Return twice what a Newton step lowers a node's loss by, summed over the first axis."""
    return (np.square(gradient_sum) / (hessian_sum + L2_PENALTY)).sum(0)


def leaf_values(gradient_sum: np.ndarray, hessian_sum: np.ndarray) -> np.ndarray:
    """Return the regularised Newton step."""
    return -gradient_sum / (hessian_sum + L2_PENALTY)


def _unpack(pairs: np.ndarray, unit: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums of gradients and of Hessians that each int64 holds, as float32."""
    halves = np.ascontiguousarray(pairs)[..., None].view(np.int32)
    return tuple(np.multiply(halves[..., half], unit, dtype=np.float32) for half in (1, 0))
