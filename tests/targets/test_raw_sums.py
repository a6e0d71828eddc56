import pytest
import torch

from fedbeat.federation.metrics import ROW_PREFIXES, Tally, as_lists
from fedbeat.runs.metrics import HEADLINES
from fedbeat.targets.labels import Labels
from fedbeat.targets.number import Number
from fedbeat.targets.survival import Survival


@pytest.mark.parametrize("prefix", ROW_PREFIXES)
@pytest.mark.parametrize(
    ("target", "outcomes"),
    [
        (Number(2.0, 1.0), ["1", "2", "4"]),
        (Survival([1.0, 2.0], [0.5, 1.0]), ["1", "2", "2+"]),
        (Labels(["a", "b"]), ["a", "a|b", "|"]),
    ],
)
def test_metrics_hold_no_table_of_counts_and_no_raw_sum(target, outcomes, prefix):
    sums = target.metric_sums(torch.eye(3, target.width), target.encode(outcomes), "full")
    tables = {
        name for name, (total, count) in sums.items() if count is None and torch.is_tensor(total)
    }
    tally = Tally(target)
    tally.add({prefix + name: pair for name, pair in as_lists(sums).items()}, "north")
    metrics = tally.metrics()
    names = {*metrics.overall, *metrics.arrays, *metrics.clients["north"]}
    assert prefix + HEADLINES[target.kind][0] in metrics.clients["north"]
    assert tables
    assert names.isdisjoint(prefix + name for name in [*tables, "scaled_label"])
