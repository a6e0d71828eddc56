"""The one place that decides what leaves a client in a round."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning.fabric.utilities import move_data_to_device

from fedbeat.federation.aggregation.frozen import changed_names
from fedbeat.federation.aggregation.updates import Update
from fedbeat.federation.client.visit import Client, Workplace
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.private.encoding import AggregateRequest, SumEncoding
from fedbeat.federation.protocol import METRICS, THAWED, Call
from fedbeat.runs.client_state import PERSONAL, STEPS, PrivateState


def prepare_reply(
    reply: Message,
    client: Client,
    call: Call,
    sent_weights: Tensors,
    workplace: Workplace,
    request: Mapping[str, Any],
) -> Message:
    """End the client's visit, and return a task's reply as it travels, with the task's metrics.

    Args:
        sent_weights: The weights that the task was given to train, if any.
        request: For a secure sum, the fields of an `AggregateRequest`. The reply then holds the
            client's summands, which its `Guard` goes on to mask.
    """
    tensors, scalars = reply.tensors, dict(reply.scalars)
    update = Update(sent_weights, workplace.aggregation, call.frozen_among(sent_weights))
    if call.frozen:
        scalars[THAWED] = int(bool(changed_names(update.frozen, sent_weights, tensors)))
        tensors = {name: tensor for name, tensor in tensors.items() if name not in update.frozen}
    if sent_weights and workplace.aggregation.acts_on_clients:
        others = {name: tensor for name, tensor in tensors.items() if name not in sent_weights}
        tensors = {**_encode_weights(reply, client, call, update, workplace), **others}
    metrics = client.end_visit()
    reply = replace(reply, tensors=tensors, scalars={**scalars, METRICS: metrics})
    if "numbers" not in request:
        return reply
    encoding = SumEncoding(AggregateRequest(**request), update, client.description)
    summands = encoding.encode(reply, client.name, len(client.train))
    return Message(summands, {METRICS: metrics})


def _encode_weights(
    reply: Message, client: Client, call: Call, update: Update, workplace: Workplace
) -> Tensors:
    """Store the personal weights, and return the others after the steps and the compression."""
    moment = call.round, call.exchange
    state = PrivateState.of(workplace.run_dir, call.stage, client.name)
    memory = move_data_to_device(state.part(STEPS).load(moment) or {}, workplace.fabric.device)
    frozen_key = f"{call.task}.frozen"
    if memory.get(frozen_key, "") != call.frozen:  # A change has another length than before.
        memory |= {call.task: {}, frozen_key: call.frozen}
    encoded = update.encode(reply.tensors, memory.setdefault(call.task, {}))
    # The server ignores a client that diverged or trained on nothing, so that client saves nothing.
    if reply.is_finite and reply.scalars.get("count") != 0:
        if any(memory[call.task].values()):
            state.part(STEPS).save(moment, memory)
        if update.personal:
            personal = {name: reply.tensors[name] for name in update.personal}
            state.part(PERSONAL).save(moment, personal)
    return encoded
