"""The one place that decides what leaves a client in a round."""

from lightning.fabric.utilities import move_data_to_device

from fedbeat.federation.aggregation.updates import Update
from fedbeat.federation.client.private import PERSONAL, STEPS, PrivateState
from fedbeat.federation.client.visit import Client, Workplace
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.protocol import METRICS, Call


def released(
    reply: Message, client: Client, call: Call, sent: Tensors, workplace: Workplace
) -> Message:
    """A task's reply as it travels, with the metrics that the task reported.

    Args:
        sent: The weights that the task was given to train, if any.
    """
    tensors = reply.tensors
    if sent and workplace.aggregation.acts_on_clients:
        others = {name: each for name, each in tensors.items() if name not in sent}
        tensors = {**_update(reply, client, call, sent, workplace), **others}
    return Message(tensors, {**reply.scalars, METRICS: client.leave()})


def _update(
    reply: Message, client: Client, call: Call, sent: Tensors, workplace: Workplace
) -> Tensors:
    """Keep the personal weights, and pass the rest through the steps and the compression."""
    update, now = Update(sent, workplace.aggregation), (call.round, call.exchange)
    private = PrivateState.of(workplace.run_dir, call.stage, client.name)
    memory = move_data_to_device(private.part(STEPS).load(now) or {}, workplace.fabric.device)
    encoded = update.encoded(reply.tensors, memory.setdefault(call.task, {}))
    # The server ignores a client that diverged or trained on nothing, so it must not remember.
    if reply.is_finite and reply.scalars.get("count") != 0:
        if any(memory[call.task].values()):
            private.part(STEPS).save(now, memory)
        if update.personal:
            private.part(PERSONAL).save(now, {n: reply.tensors[n] for n in update.personal})
    return encoded
