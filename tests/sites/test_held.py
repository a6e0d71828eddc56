"""A site is not sent the weights that it has."""

import torch

import fedbeat as fb
from fedbeat.federation.protocol import Call
from fedbeat.sites.held import LastWeights
from fedbeat.sites.transport import order_of
from fedbeat.sites.wire import from_bytes, to_bytes


def test_a_site_gets_every_message_whole_though_equal_weights_travel_once():
    coordinator, site, call = LastWeights(), LastWeights(), Call("train", "train", 1, 1)

    def travelling(tensors):
        message = fb.Message(tensors)
        order = from_bytes(to_bytes(order_of(call, message, coordinator.has(message))))
        restored = site.restored(order).tensors
        assert list(restored) == list(tensors)
        torch.testing.assert_close(restored, tensors, rtol=0, atol=0)
        return list(order.tensors)

    weights, extra = {"b": torch.ones(3), "a": torch.zeros(2)}, {"prior/shares": torch.ones(1)}
    assert travelling(weights) == ["b", "a"]
    assert travelling({name: each.clone() for name, each in weights.items()}) == []
    assert travelling(extra) == travelling(weights | extra) == ["prior/shares"]
    weights["a"] += 1
    assert travelling(weights) == ["b", "a"]
    assert travelling({**weights, "a": weights["a"].double()}) == ["b", "a"]
    assert travelling({"a": weights["a"]}) == ["a"]
