"""Messages that are malformed, oversized, replayed or from another run. All draws are seeded."""

import json
import queue
import random
from contextlib import suppress

import numpy as np
import pytest
import safetensors.numpy
import torch
from websockets import ConnectionClosed

import fedbeat as fb
from fedbeat.sites import wire
from fedbeat.sites.attendance import parse_notice
from fedbeat.sites.connection.dialing import Route, dial
from fedbeat.sites.connection.frames import Channel
from fedbeat.sites.connection.listener import NoReply, Refused, await_reply, listen_for_sites
from fedbeat.sites.connection.reconnecting import answer_coordinator
from fedbeat.sites.roster import Roster
from fedbeat.sites.transport import are_valid_metrics
from fedbeat.sites.waiting import in_thread
from fedbeat.sites.wire import MalformedMessage, from_bytes, to_bytes
from tests.sites.peers import Echo, assert_echoes, free_address, joining, serving

SECONDS = 60
DTYPES = sorted(wire.DTYPES, key=str)
TEXTS = ["", "a", "order", "scalars", "é/ß", "\x1b[2J", "\0", '"', "F32", "BOOL", "BF16", "U64"]
LEAVES = [None, True, 0, -1, 3, 2**63, 2**64, 10**400, 0.5, 1e308, "\ud800", *TEXTS]
EMPTY = to_bytes(fb.Message())


def random_json(rng, leaves=LEAVES, depth=3):
    kind = rng.randrange(4) if depth else 0
    if kind < 2:
        return rng.choice(leaves)
    values = [random_json(rng, leaves, depth - 1) for _ in range(rng.randrange(4))]
    return values if kind == 2 else {rng.choice(TEXTS): value for value in values}


def random_message(rng):
    tensors = {}
    for name in rng.sample(TEXTS, rng.randrange(4)):
        shape = [rng.randrange(4) for _ in range(rng.randrange(4))]
        tensors[name] = (100 * torch.randn(shape)).to(rng.choice(DTYPES))
    leaves = [leaf for leaf in LEAVES if leaf != 10**400]
    return fb.Message(tensors, {name: random_json(rng, leaves) for name in rng.sample(TEXTS, 2)})


def mutate_json(rng, value):
    """Return a copy in which one part, at any depth, is dropped or replaced."""
    if not (isinstance(value, list | dict) and value) or rng.random() < 0.1:
        return random_json(rng)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.15:
        del copy[key]
    elif key == "notes":
        copy[key] = json.dumps(mutate_json(rng, json.loads(copy[key])))
    else:
        copy[key] = mutate_json(rng, copy[key])
    return copy


def mutate_header(rng, content):
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(mutate_json(rng, json.loads(content[8:end]))).encode()
    return len(header).to_bytes(8, "little") + header + content[end:]


def mutate_bytes(rng, content):
    start = rng.randrange(len(content))
    removed = rng.choice([0, 1, 1, 1, 8, len(content)])
    return content[:start] + rng.randbytes(rng.choice([0, 1, 1, 1, 8])) + content[start + removed :]


def with_notes(notes, **arrays):
    return safetensors.numpy.save(arrays, {"notes": notes})


def test_any_message_crosses_unchanged():
    rng = random.Random(0)
    for _ in range(300):
        sent = random_message(rng)
        arrived = from_bytes(to_bytes(sent))
        assert (list(arrived.tensors), arrived.scalars) == (list(sent.tensors), sent.scalars)
        for name, tensor in sent.tensors.items():
            assert arrived.tensors[name].dtype == tensor.dtype
            assert torch.equal(arrived.tensors[name], tensor)


@pytest.mark.parametrize("mutate", [mutate_bytes, mutate_header])
def test_a_mutated_message_is_refused_or_fit_for_use(mutate):
    rng, refused = random.Random(1), 0
    for _ in range(100):
        valid = to_bytes(random_message(rng))
        for _ in range(30):
            content = mutate(rng, valid)
            try:
                message = from_bytes(content)
            except MalformedMessage:
                refused += 1
                continue
            assert sum(tensor.nbytes for tensor in message.tensors.values()) < len(content)
            assert message.is_finite in (True, False)
            again = to_bytes(message)
            assert to_bytes(from_bytes(again)) == again
    assert 1500 < refused < 2950  # Both outcomes are tried.


@pytest.mark.parametrize(
    "content",
    [
        (2**62).to_bytes(8, "little") + EMPTY[8:],
        EMPTY + b"\0",
        with_notes('{"order": [], "scalars": {"a": %s}}' % ("[" * 900 + "]" * 900)),
        with_notes('{"order": [], "scalars": {"a": %s}}' % ("[" * 10**5 + "]" * 10**5)),
        with_notes(json.dumps({"order": [], "scalars": {"score": 10**400}})),
        with_notes('{"order": [], "scalars": {}}', w=np.ones(1)),
        with_notes('{"order": ["w", "w"], "scalars": {}}', w=np.ones(1)),
        with_notes('{"order": "w", "scalars": {}}', w=np.ones(1)),
        with_notes('{"order": ["w"], "scalars": {}}', w=np.ones(1, np.uint32)),
        with_notes('{"order": ["w"], "scalars": {}}', w=np.array([2], np.uint8).view(bool)),
    ],
    ids=[
        *("long header", "trailing byte", "deep", "deeper", "huge number"),
        *("unlisted", "listed twice", "no list", "other dtype", "boolean 2"),
    ],
)
def test_what_fedbeat_would_not_write_is_refused(content):
    with pytest.raises(MalformedMessage):
        from_bytes(content)


def test_any_metrics_are_judged_without_an_error():
    rng, metrics = random.Random(2), {"loss": [[1.5, 2], [3, 4]]}
    assert {are_valid_metrics(mutate_json(rng, metrics)) for _ in range(1000)} == {True, False}


def test_a_mutated_notice_is_refused_or_fit_to_print():
    rng, sentences = random.Random(3), set()
    for _ in range(1000):
        notice = {"connected": {"a": 1.0}, "away": {"b": 2.0}, "awaited": {"b\x1b": 2.0}}
        group = rng.choice(list(notice))
        notice[group] = mutate_json(rng, notice[group])
        with suppress(MalformedMessage):
            sentences.add(parse_notice(fb.Message(scalars=notice)).describe_wait())
    assert "The run is waiting for b ." in sentences and all(map(str.isprintable, sentences))


def test_a_garbled_reply_is_refused_and_the_connection_goes_on():
    with serving(address := free_address()) as nodes, dial(Route.of(address, None, False)) as link:
        node, channel = nodes.get(timeout=SECONDS), Channel(link, "site")
        garbled, sound = node.ask(EMPTY), node.ask(EMPTY)
        channel.send(EMPTY[:-1])
        channel.send(EMPTY)
        with pytest.raises(Refused, match="cannot be read"):
            await_reply(garbled, SECONDS)
        assert await_reply(sound, SECONDS) == fb.Message()


def record_sends(connection, monkeypatch):
    sent, send = [], connection.send
    monkeypatch.setattr(connection, "send", lambda content: (sent.append(content), send(content)))
    return sent


@pytest.mark.parametrize("origin", ["this connection", "another connection", "the coordinator"])
def test_a_replayed_reply_never_counts(origin, monkeypatch):
    with serving(address := free_address()) as nodes:
        route = Route.of(address, None, False)
        with dial(route) as link, dial(route) as other_link:
            by_port = {}
            for _ in range(2):
                node = nodes.get(timeout=SECONDS)
                by_port[node._connection.remote_address] = node
            sent = record_sends(link, monkeypatch)
            first_reply = by_port[link.local_address].ask(EMPTY)
            Channel(link, "site").send(EMPTY)
            assert await_reply(first_reply, SECONDS) == fb.Message()

            target = link if origin == "this connection" else other_link
            reply = by_port[target.local_address].ask(EMPTY)
            target.send(target.recv() if origin == "the coordinator" else sent[0])
            with pytest.raises(NoReply, match="replayed"):
                await_reply(reply, SECONDS)
            with pytest.raises(ConnectionClosed):
                list(target), target.recv()


def test_a_site_does_not_answer_a_replayed_order_and_connects_again(monkeypatch):
    with serving(address := free_address()) as nodes, joining(address) as site:
        node = nodes.get(timeout=SECONDS)
        sent = record_sends(node._connection, monkeypatch)
        await_reply(node.ask(EMPTY), SECONDS)
        node._connection.send(sent[0])
        nodes.get(timeout=SECONDS)._connection.send(sent[0])  # As if recorded in another run.
        assert_echoes(nodes)
        assert site.answered == 2


def test_an_oversized_message_is_refused_at_either_end():
    address, nodes = free_address(), queue.Queue()
    with listen_for_sites(address, None, 2**20, nodes.put):
        route = Route.of(address, None, False, max_order_mb=3)
        end = in_thread(lambda: answer_coordinator(Echo(), route))
        two, four = (to_bytes(fb.Message({"w": torch.zeros(mb * 2**18)})) for mb in (2, 4))
        with pytest.raises(Refused, match="--max_reply_mb, 1"):
            await_reply(nodes.get(timeout=SECONDS).ask(two), SECONDS)
        nodes.get(timeout=SECONDS).ask(four)
        with pytest.raises(fb.UserError, match="--max_order_mb"):
            end.result(SECONDS)


@pytest.mark.parametrize(
    "order",
    [
        b"",
        to_bytes(fb.Message(scalars={"verb": "notice"})),
        to_bytes(fb.Message(scalars={"verb": "task", "call": [1]})),
    ],
    ids=["empty", "notice", "task"],
)
def test_a_malformed_order_ends_a_site_cleanly(order):
    with serving(address := free_address()) as nodes, joining(address) as site:
        nodes.get(timeout=SECONDS).ask(order)
        assert isinstance(site.end.exception(SECONDS), fb.UserError) and not site.answered


def test_a_site_whose_reply_lacks_a_part_is_sent_away_and_not_left_waiting():
    hello = {"version": wire.version(), "name": "north", "token": "t", "target": "classes"}
    roster, verbs = Roster(lambda member: {}["fingerprint"], None), queue.Queue()

    def answer(order):
        verbs.put(order.scalars["verb"])
        return fb.Message(scalars=hello)

    with serving(address := free_address()) as nodes, joining(address) as site:
        site.answer = answer
        roster.greet(nodes.get(timeout=SECONDS))
    assert list(verbs.queue) == ["hello", "dismiss"] and not roster.present
