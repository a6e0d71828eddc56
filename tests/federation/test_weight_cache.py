"""A site or a worker is not sent the weights that it holds."""

import pytest
import torch
import torchvision

import fedbeat as fb
from fedbeat.federation.protocol import Call
from fedbeat.federation.traffic import Traffic
from fedbeat.federation.transport.weight_cache import TENSOR_NAMES, WeightCache
from fedbeat.sites.transport import task_order
from fedbeat.sites.wire import from_bytes, to_bytes


def test_every_message_arrives_whole_though_equal_weights_travel_and_count_once():
    sender, receiver, traffic = WeightCache(), WeightCache(), Traffic({}, ["north"])

    def send(tensors):
        message = fb.Message(tensors, {"round": 1})
        travelled = from_bytes(to_bytes(sender.omit_held(message)))
        restored = receiver.restore(travelled)
        assert (list(restored.tensors), restored.scalars) == (list(tensors), message.scalars)
        torch.testing.assert_close(restored.tensors, tensors, rtol=0, atol=0)
        counted = traffic.add("north", message, fb.Message())
        assert counted.nbytes == fb.Message(travelled.tensors, message.scalars).nbytes
        return list(travelled.tensors)

    weights, extra = {"b": torch.ones(3), "a": torch.zeros(2)}, {"prior/shares": torch.ones(1)}
    assert send(weights) == ["b", "a"]
    assert send({name: tensor.clone() for name, tensor in weights.items()}) == []
    assert send(extra) == send(weights | extra) == ["prior/shares"]
    assert send({"bias": torch.ones(1)}) == ["bias"]
    assert send({"mean/a": torch.zeros(2), "variance/a": torch.ones(2)}) == ["variance/a"]
    weights["a"] += 1
    assert send(weights) == ["a"]
    assert send({**weights, "a": torch.tensor([0.5, 1.5])}) == ["a"]  # The sum is the same.
    assert send({**weights, "a": weights["a"].double()}) == ["a"]
    assert send({"copy/b": torch.zeros(3), "b": torch.zeros(3)}) == ["b"]


def test_the_names_of_a_frozen_backbone_take_little_of_the_wire():
    weights = fb.weights_of(torchvision.models.resnet18(num_classes=10))
    head = {name: weights[name] + 1 for name in ("fc.weight", "fc.bias")}
    call = Call("train", "train", 2, 1, len(weights), frozen="1" * 120 + "00")
    sender = WeightCache()
    sender.omit_held(task_order(call, fb.Message(weights)))
    order = sender.omit_held(task_order(call, fb.Message(weights | head)))
    assert 4 * 5130 < len(to_bytes(order)) < 1.1 * 4 * 5130


def test_names_that_cannot_be_read_are_a_misfit():
    with pytest.raises(ValueError, match="names"):
        WeightCache().restore(fb.Message(scalars={TENSOR_NAMES: "AAAA"}))
