import numpy as np
import pytest
import torch

import fedbeat as fb
from fedbeat.data.inputs.tabular import Column
from fedbeat.learners.learner import Problem
from fedbeat.learners.trees import binning
from fedbeat.learners.trees.binning import BINS, Buckets
from fedbeat.learners.trees.histograms import Walk
from fedbeat.learners.trees.learner import MAX_HISTOGRAM_VALUES, Trees
from fedbeat.learners.trees.splits import L2_PENALTY, best_splits


@pytest.mark.parametrize(
    ("is_category", "right", "gradient"), [(True, [0, 1, 0, 1], 6), (False, [0, 1, 1, 1], 4)]
)
def test_a_split_is_the_one_worked_out_by_hand(is_category, right, gradient):
    gradients = np.array([-1, -1, 1, 1, -4, 4, -2, 2])  # The second feature's are last.
    histograms = np.stack([np.ones(8), gradients], 1).astype(np.int32)[None, None]
    of_bin = np.tile(np.arange(BINS).clip(max=3), (2, 1))
    buckets = Buckets(np.array([5, 7]), of_bin, np.array([4, 4]), categories=int(is_category))
    splits = best_splits(histograms, 1.0, buckets, 0)
    assert splits.feature.tolist() == [7] and splits.goes_right[0, :4].tolist() == right
    assert splits.values[0, 1, 0] == pytest.approx(-gradient / (sum(right) + L2_PENALTY))


def test_buckets_are_few_and_ordered_and_together_part_any_two_bins():
    random, bins, cuts = np.random.default_rng(0), np.array([256, 20, 100]), set()
    for _ in range(200):
        buckets = Buckets.draw(random, bins, np.array([False, False, True]), 3, 32)
        widths = dict(zip(buckets.features.tolist(), buckets.widths.tolist(), strict=True))
        assert buckets.features[-1] == 2 and widths[0] <= 32 and (widths[1], widths[2]) == (20, 100)
        steps = np.diff(buckets.of_bin)
        assert not buckets.of_bin[:, 0].any() and set(steps.ravel()) == {0, 1}
        cuts |= set(np.flatnonzero(steps[buckets.features == 0]))
    assert cuts == set(range(255))


def test_a_clients_walk_and_the_network_reach_the_same_leaves():
    torch.manual_seed(0)
    x, network = torch.randn(500, 3), fb.Blend([3], 3, 1, 4, 3, BINS, is_packed=True)
    torch.nn.init.zeros_(network.linear.weight), torch.nn.init.zeros_(network.linear.bias)
    network.coding, network.edges = torch.eye(3), binning.bin_edges(binning.count_on_grid(x))
    network.features.random_(3), network.goes_right.random_(256), network.leaves.normal_()
    walk = Walk(binning.to_bins(x, network.edges), np.zeros(500, int))
    tree = (part.numpy() for part in (network.features, network.goes_right, network.leaves))
    torch.testing.assert_close(walk.leaf_values(*tree).T, network(x))


def test_trees_shrink_to_their_limit_and_count_a_wide_category_in_full():
    def trees_for(features, classes, clients, columns=()):
        scaling = {"mean": [0.0] * features, "deviation": [1.0] * features, "columns": columns}
        sizes, names = dict.fromkeys(map(str, range(clients)), 200), list(map(str, range(classes)))
        description = fb.Description("vector", [features], names, sizes, **scaling)
        return Trees.for_problem(Problem.of(description))

    wide = trees_for(64, 10, 16)
    assert (wide.depth, wide.buckets) == (3, 16) and wide.histogram_values <= MAX_HISTOGRAM_VALUES
    town = Column("town", categories=list(map(str, range(128))))
    number, category = trees_for(1, 2, 5), trees_for(128, 2, 5, [town])
    assert category.histogram_values == 128 / 32 * number.histogram_values
