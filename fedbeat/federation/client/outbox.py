"""The one place that decides what leaves a client in a round."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning.fabric.utilities import move_data_to_device

from fedbeat.federation.aggregation.updates import Update
from fedbeat.federation.client.visit import Client, Workplace
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.private.summands import Request, Summands
from fedbeat.federation.protocol import METRICS, Call
from fedbeat.runs.client_state import PERSONAL, STEPS, PrivateState


def released(
    reply: Message,
    client: Client,
    call: Call,
    sent: Tensors,
    workplace: Workplace,
    order: Mapping[str, Any],
) -> Message:
    """A task's reply as it travels, with the metrics that the task reported.

    Args:
        sent: The weights that the task was given to train, if any.
        order: For a secure sum, the fields of its `Request`. The client's `Guard` masks the terms.
    """
    tensors = reply.tensors
    if sent and workplace.aggregation.acts_on_clients:
        others = {name: each for name, each in tensors.items() if name not in sent}
        tensors = {**_update(reply, client, call, sent, workplace), **others}
    reply = replace(reply, tensors=tensors, scalars={**reply.scalars, METRICS: client.leave()})
    if "numbers" not in order:
        return reply
    summands = Summands(Request(**order), Update(sent, workplace.aggregation), client.description)
    terms = summands.of(reply, client.name, len(client.train))
    return Message(terms, {METRICS: reply.scalars[METRICS]})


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
