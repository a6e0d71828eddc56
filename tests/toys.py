"""Methods that the loop has never heard of, with results that can be worked out by hand."""

from dataclasses import dataclass

import torch
from torch import nn

import fedbeat as fb


@dataclass(frozen=True)
class Number:
    value: torch.Tensor


@dataclass(frozen=True)
class Counting(fb.Stage):
    name: str = "toy"
    state_type = Number

    @property
    def rounds(self):
        return 3

    def start(self, server):
        return Number(torch.zeros(1, dtype=torch.float64))

    def checkpoint(self, server, state):
        return {"state_dict": {"value": state.value}}


class RelayStage(Counting):
    """Visits the clients in turn. Each doubles the number and adds its sample count."""

    def round(self, server, state):
        value = state.value
        for client in server.clients:
            replies = server.exchange(self.relay, fb.Message({"value": value}), [client])
            value = replies[client].tensors["value"]
        return Number(value)

    def relay(self, client, message):
        return fb.Message({"value": 2 * message.tensors["value"] + len(client.train)})


class LedgerStage(Counting):
    """Exchanges twice a round. Each client has a private balance, and is sent its own bonus."""

    def round(self, server, state):
        replies = server.exchange(self.deposit)
        total = sum(reply.scalars["balance"] for reply in replies.values())
        bonus = {name: fb.Message(scalars={"bonus": len(name)}) for name in server.clients}
        server.exchange(self.reward, bonus)
        return Number(state.value + total)

    def deposit(self, client, message):
        balance = (client.load() or {"balance": 0})["balance"] + 1
        client.save({"balance": balance})
        return fb.Message(scalars={"balance": balance})

    def reward(self, client, message):
        client.save({"balance": client.load()["balance"] + message.scalars["bonus"]})


@dataclass(frozen=True)
class Relay(fb.Method):
    def stages(self, description, network):
        return [RelayStage()]


@dataclass(frozen=True)
class Ledger(fb.Method):
    def stages(self, description, network):
        return [LedgerStage()]


@dataclass(frozen=True)
class FaultyStage(Counting):
    fault: str = ""
    culprits: tuple = ()

    def round(self, server, state):
        replies = server.exchange(self.answer, like={"value": torch.ones(1)})
        return Number(state.value + len(replies))

    def answer(self, client, message):
        fault = self.fault if client.name in self.culprits else None
        if fault == "raise":
            raise KeyError("the disk is on fire")
        odd = {"nan": [torch.nan], "shape": [1.0, 1.0], "type": [1]}
        value = torch.tensor(odd.get(fault, [1.0]))
        count = 10**9 if fault == "count" else 1
        return None if fault == "missing" else fb.Message({"value": value}, {"count": count})


@dataclass(frozen=True)
class Faulty(fb.Method):
    fault: str
    culprits: tuple

    def stages(self, description, network):
        return [FaultyStage("toy", self.fault, self.culprits)]


class ViewingNetwork(nn.Module):
    """A user's network, written as many are: with `view`, and batch norm on flat features."""

    def __init__(self, num_classes: int, width: int = 4):
        super().__init__()
        self.conv = nn.Conv2d(1, width, 3)
        self.norm = nn.BatchNorm1d(width * 36)
        self.out = nn.Linear(width * 36, num_classes)

    def forward(self, x):
        return self.out(self.norm(self.conv(x).view(len(x), -1)))


class Pixels(nn.Module):
    """Gives ten pixels from the middle of an image as its logits, however it is trained."""

    def __init__(self):
        super().__init__()
        self.idle = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x.flatten(1)[:, 26:36] + 0 * self.idle


@dataclass(frozen=True)
class Trimmed(fb.Step):
    def merge(self, changes, shares):
        return changes.sort(0).values[1:-1].mean(0) if len(changes) > 2 else shares @ changes


@dataclass(frozen=True)
class Halving(fb.Step):
    """A client sends half of its first change, a quarter of its second, and so on."""

    def on_client(self, change, memory):
        memory["visits"] = memory.get("visits", 0) + 1
        return change / 2 ** memory["visits"]
