"""A site is not sent the weights that it has."""

import torch

import fedbeat as fb
from fedbeat.federation.protocol import Call
from fedbeat.sites.transport import task_order
from fedbeat.sites.weight_cache import WeightCache
from fedbeat.sites.wire import from_bytes, to_bytes


def test_a_site_gets_every_message_whole_though_equal_weights_travel_once():
    coordinator, site, call = WeightCache(), WeightCache(), Call("train", "train", 1, 1)

    def send(tensors):
        message = fb.Message(tensors)
        order = from_bytes(
            to_bytes(task_order(call, message, coordinator.check_and_update(message)))
        )
        restored = site.restore(order).tensors
        assert list(restored) == list(tensors)
        torch.testing.assert_close(restored, tensors, rtol=0, atol=0)
        return list(order.tensors)

    weights, extra = {"b": torch.ones(3), "a": torch.zeros(2)}, {"prior/shares": torch.ones(1)}
    assert send(weights) == ["b", "a"]
    assert send({name: tensor.clone() for name, tensor in weights.items()}) == []
    assert send(extra) == send(weights | extra) == ["prior/shares"]
    weights["a"] += 1
    assert send(weights) == ["b", "a"]
    assert send({**weights, "a": weights["a"].double()}) == ["b", "a"]
    assert send({"a": weights["a"]}) == ["a"]
