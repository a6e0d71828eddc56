import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fedbeat as fb
from fedbeat.federation.message import pack, unpack
from fedbeat.federation.transport.ranks import balance_load
from fedbeat.runs import checkpoints


def merged(parts):
    mean = fb.WeightedMean(with_variance=True)
    for tensors, weight in parts:
        mean.add(tensors, weight)
    return mean


def test_equation_2_is_the_weighted_variance_around_the_weighted_mean():
    mean = merged([({"w": torch.tensor([1.0, 0.0])}, 10), ({"w": torch.tensor([5.0, 0.0])}, 30)])
    assert mean.mean()["w"].tolist() == [4.0, 0.0]
    assert mean.variance()["w"].tolist() == [0.25 * 3**2 + 0.75 * 1**2, 0.0]


@pytest.mark.parametrize("seed", range(5))
def test_mean_and_variance_agree_with_numpy_far_from_zero(seed):
    random = np.random.default_rng(seed)
    values = (100 + random.normal(size=(50, 7))).astype(np.float32)
    counts = random.integers(0, 1000, size=50)
    mean = merged(({"w": torch.tensor(v)}, int(n)) for v, n in zip(values, counts, strict=True))
    expected = np.average(values, axis=0, weights=counts)
    spread = np.average((values - expected) ** 2, axis=0, weights=counts)
    np.testing.assert_allclose(mean.mean()["w"], expected, rtol=1e-6)
    np.testing.assert_allclose(mean.variance()["w"], spread, rtol=1e-3)


def test_one_client_has_no_variance():
    assert merged([({"w": torch.tensor([3.0])}, 7)]).variance()["w"] == 0


def test_batch_norm_statistics_are_averaged_and_its_counter_stays_an_integer():
    first, second = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    second.running_mean += 4
    second.running_var += 2
    second.num_batches_tracked += 5
    mean = merged([(fb.weights_of(first), 1), (fb.weights_of(second), 3)]).mean()
    assert (mean["running_mean"], mean["running_var"]) == (3, 2.5)
    assert mean["num_batches_tracked"] == 4
    assert mean["num_batches_tracked"].dtype == torch.int64


def test_a_message_crosses_between_processes_unchanged():
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "half": torch.randn(3, 1).bfloat16(),
        "counter": torch.tensor(2**40),
        "nothing": torch.empty(0, 4),
        "strided": torch.randn(2, 3).T,
    }
    arrived = unpack(*pack(fb.Message(tensors, {"names": ["é"], "x": 0.1})))
    torch.testing.assert_close(arrived.tensors, tensors, rtol=0, atol=0)
    assert list(arrived.tensors) == list(tensors)
    assert arrived.scalars == {"names": ["é"], "x": 0.1}


@pytest.mark.parametrize("tensors", [{}, {"nothing": torch.empty(0, 4)}])
def test_a_message_without_values_crosses_too(tensors):
    torch.testing.assert_close(unpack(*pack(fb.Message(tensors))).tensors, tensors)


@pytest.mark.parametrize("shapes", [[[3]], [[1]], [[2], [-1, 2], [2]]])
def test_a_header_must_account_for_each_byte_once(shapes):
    layout = [[str(index), "torch.float32", shape] for index, shape in enumerate(shapes)]
    with pytest.raises(RuntimeError, match="split"):
        unpack(json.dumps([layout, {}]).encode(), torch.zeros(8, dtype=torch.uint8))


def test_what_arrives_can_be_stored_and_a_part_brings_nothing_else_along():
    sent = {"weight": torch.ones(1000), "bias": torch.ones(2), "counter": torch.tensor(3)}
    arrived = unpack(*pack(fb.Message(sent))).tensors
    checkpoints.save(Path("part.ckpt"), {name: arrived[name] for name in ("bias", "counter")})
    stored = checkpoints.load(Path("part.ckpt"))
    assert (stored["bias"].tolist(), stored["counter"]) == ([1, 1], 3)
    assert stored["bias"].untyped_storage().nbytes() == 8


def test_unequal_clients_are_balanced_over_workers():
    assert balance_load([100, 60, 30, 10], 2) == [1, 0, 0, 0]
