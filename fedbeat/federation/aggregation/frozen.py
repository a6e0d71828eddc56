"""Frozen weights, which clients do not send back and the server does not average.

Which weights are frozen is a guess, from the module as it is built. Each client checks the guess
after training. If one has changed such a weight, the server asks all clients again for all weights,
and from then on takes as frozen only those that came back unchanged. Replies that
are not summed need no common form, so each just leaves out what has not changed.

When a round is asked again, the compression's error and the memory of `on_client` start afresh. A
weight that is frozen during training still travels until the stage ends.
"""

from collections.abc import Collection

from torch import Tensor, nn

from fedbeat.federation.message import Message, Tensors


def frozen_names(module: nn.Module) -> list[str]:
    """Return the names in a module's `state_dict` that training should leave as they are.

    Those are the parameters that need no gradient, and all buffers but the running statistics of
    layers that are in training mode. This puts the module in that mode.
    """
    module.train()
    statistics = {
        id(buffer)
        for layer in module.modules()
        if layer.training and getattr(layer, "track_running_stats", False)
        for buffer in layer.buffers(recurse=False)
    }
    return [
        name
        for name, tensor in module.state_dict(keep_vars=True).items()
        if not tensor.requires_grad and id(tensor) not in statistics
    ]


def changed_names(names: Collection[str], sent: Tensors, trained: Tensors) -> list[str]:
    """Return those of the names under which `trained` has a tensor that differs from `sent`."""
    return [name for name in names if name in trained and _differ(trained[name], sent[name])]


def without_unchanged(reply: Message, sent: Tensors) -> Message:
    """Return a single reply without the weights that are as they were sent."""
    tensors = {
        name: tensor
        for name, tensor in reply.tensors.items()
        if name not in sent or _differ(tensor, sent[name])
    }
    return Message(tensors, reply.scalars)


def with_unchanged(reply: Message, sent: Tensors, names: Collection[str]) -> Message:
    """Undo `without_unchanged`, for a reply that should have tensors of these names."""
    unchanged = {name: sent[name] for name in names if name in sent}
    return Message({**unchanged, **reply.tensors}, reply.scalars)


def _differ(first: Tensor, second: Tensor) -> bool:
    return not first.equal(second.to(first.device))
