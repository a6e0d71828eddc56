"""The server's side of growing a tree: the best split of each node, from summed histograms."""

from typing import NamedTuple

import numpy as np

from fedbeat.learners.trees.binning import Buckets

L2_PENALTY = 1.0
MIN_CHILD_HESSIAN = 0.1
# Trees that grow at once take the same step several times, so a large one would overshoot.
MAX_LEAF_VALUE = 3.0
# A category's mean gradient is shrunk by this much Hessian, before categories are sorted by it.
CATEGORY_PRIOR = 5.0
# Many categories can be cut in so many ways that one gains by chance. So a split pays this much
# for each category in its node, beyond the first few.
CATEGORY_COST, FREE_CATEGORIES = 0.5, 16


class Splits(NamedTuple):
    """One split for each of M nodes. A node that no split improves sends all rows left.

    Args:
        feature: [M].
        goes_right: Whether each bin of that feature goes right, [M, BINS].
        values: The regularised Newton step of the left and the right child, [M, 2, O].
    """

    feature: np.ndarray
    goes_right: np.ndarray
    values: np.ndarray


def best_splits(
    histograms: np.ndarray, unit: float, buckets: Buckets, output: int, dispersion: float = 1.0
) -> Splits:
    """Find the split of each node that lowers the loss most.

    Args:
        histograms: Sums of Hessians and gradients, [O, M, all buckets, 2], in int32.
        unit: What 1 stands for in those sums.
        buckets: What the histograms count.
        output: Categories are cut in the order of their mean gradient by this output.
        dispersion: The loss that is worth one nat.
    """
    widths, nodes = buckets.widths, np.arange(histograms.shape[1])
    starts = np.cumsum(widths) - widths
    tried_of_bucket = np.repeat(np.arange(len(widths)), widths)
    pairs = histograms.view(np.int64)[..., 0]  # A gradient and its Hessian add up as one number.
    order = np.tile(np.arange(len(tried_of_bucket)), (len(nodes), 1))
    costs = np.zeros(order.shape, np.float32)
    if buckets.categories:
        first = starts[-buckets.categories]
        gradient, hessian = _unpack(pairs[output, :, first:], unit)
        by_feature_then_mean = 4 * tried_of_bucket[first:] + np.arctan(
            gradient / (hessian + CATEGORY_PRIOR)
        )
        order[:, first:] = first + by_feature_then_mean.argsort(kind="stable")
        pairs = np.take_along_axis(pairs, order[None], 2)
        present = np.add.reduceat(hessian > 0, starts[-buckets.categories :] - first, 1, int)
        cost = CATEGORY_COST * dispersion * (present - FREE_CATEGORIES).clip(0)
        costs[:, first:] = cost.repeat(widths[-buckets.categories :], 1)

    running = pairs.cumsum(-1)
    whole = running[..., widths[0] - 1, None]
    left_pairs = running - whole * tried_of_bucket  # Each feature's buckets add up to the whole.
    left, right = _unpack(left_pairs, unit), _unpack(whole - left_pairs, unit)
    scores = node_score(*left) + node_score(*right) - costs
    scores *= np.minimum(left[1].sum(0), right[1].sum(0)) >= MIN_CHILD_HESSIAN
    cut = scores.argmax(1)
    is_better = scores[nodes, cut] > node_score(*_unpack(whole, unit))[:, 0] + 1e-6
    cut = np.where(is_better, cut, widths[0] - 1)

    tried = tried_of_bucket[cut]
    is_after_cut = np.zeros(order.shape, bool)
    np.put_along_axis(is_after_cut, order, np.arange(order.shape[1]) > cut[:, None], 1)
    goes_right = np.take_along_axis(is_after_cut, starts[tried, None] + buckets.of_bin[tried], 1)
    values = [leaf_values(*(sums[:, nodes, cut] for sums in child)).T for child in (left, right)]
    return Splits(buckets.features[tried], goes_right, np.stack(values, 1))


def node_score(gradient_sum: np.ndarray, hessian_sum: np.ndarray) -> np.ndarray:
    """Return twice what a Newton step lowers a node's loss by, summed over the first axis."""
    return (np.square(gradient_sum) / (hessian_sum + L2_PENALTY)).sum(0)


def leaf_values(gradient_sum: np.ndarray, hessian_sum: np.ndarray) -> np.ndarray:
    """Return the regularised Newton step for each leaf."""
    return (-gradient_sum / (hessian_sum + L2_PENALTY)).clip(-MAX_LEAF_VALUE, MAX_LEAF_VALUE)


def _unpack(pairs: np.ndarray, unit: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums of gradients and of Hessians that each int64 holds, as float32."""
    halves = np.ascontiguousarray(pairs)[..., None].view(np.int32)
    gradient, hessian = (np.multiply(halves[..., half], unit, dtype=np.float32) for half in (1, 0))
    return gradient, hessian
