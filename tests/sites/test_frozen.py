"""Neither end waits for good on a peer that has stopped reading, and Ctrl-C ends any wait."""

import _thread
import signal
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import fedbeat as fb
from fedbeat.federation.message import Message
from fedbeat.sites.connection import frames
from fedbeat.sites.connection.dialing import Route, dial
from fedbeat.sites.connection.listener import NoReply, await_reply
from fedbeat.sites.connection.reconnecting import answer_coordinator
from fedbeat.sites.keys import make_keys
from fedbeat.sites.waiting import in_thread
from fedbeat.sites.wire import to_bytes
from tests.sites.federations import LIMIT, config_of
from tests.sites.peers import (
    COORDINATOR_KEYS,
    SITE_KEYS,
    Echo,
    assert_echoes,
    free_address,
    joining,
    serving,
    wait_until,
)

MORE_THAN_SOCKETS_HOLD = 64 * 2**20
# A coordinator that stops a site with SIGSTOP once the first round is done.
FREEZING = """
import os, signal, pathlib, fedbeat as fb, fedbeat.cli.main as cli
play = fb.Averaging.round
def freezing(self, server, state):
    state = play(self, server, state)
    os.kill(int(pathlib.Path("south.pid").read_text()), signal.SIGSTOP)
    return state
fb.Averaging.round = freezing
cli.main()
"""


@pytest.fixture(params=["plain", "tls"])
def keys(request):
    """The folders of keys for the coordinator and the site, or None twice."""
    if request.param == "plain":
        return None, None
    make_keys(Path("keys"), ["north"], ["127.0.0.1"])
    return COORDINATOR_KEYS, SITE_KEYS


@contextmanager
def frozen(connection):
    """Keep a connection from reading, by the lock that it needs for whatever it receives."""
    with connection.protocol_mutex:
        yield


def test_the_coordinator_drops_a_site_that_freezes_in_a_large_message(keys, monkeypatch):
    address = free_address()
    with serving(address, keys[0]) as nodes:
        route = Route.of(address, keys[1], False)
        monkeypatch.setattr(frames, "PING_SECONDS", 1.5)
        with dial(route) as connection, frozen(connection):
            node = nodes.get(timeout=LIMIT)
            reply = node.ask(bytes(MORE_THAN_SOCKETS_HOLD))
            assert isinstance(reply.exception(60), NoReply) and not node.is_open


def test_a_frozen_site_does_not_hold_up_the_coordinators_end(keys, monkeypatch):
    monkeypatch.setattr(frames, "PING_SECONDS", 10 * LIMIT)
    server = serving(address := free_address(), keys[0])
    nodes = server.__enter__()
    with dial(Route.of(address, keys[1], False)) as connection, frozen(connection):
        reply = nodes.get(timeout=LIMIT).ask(bytes(MORE_THAN_SOCKETS_HOLD))
        with pytest.raises(NoReply):
            await_reply(reply, 0.3)
        in_thread(lambda: server.__exit__(None, None, None)).result(60)


def test_a_site_connects_again_if_the_coordinator_freezes_in_a_large_reply(keys, monkeypatch):
    monkeypatch.setattr(frames, "PING_SECONDS", 1.5)
    is_frozen = threading.Event()

    def answer_at_length(message):
        is_frozen.wait(LIMIT)
        return Message({"weights": torch.zeros(MORE_THAN_SOCKETS_HOLD, dtype=torch.uint8)})

    with serving(address := free_address(), keys[0]) as nodes, joining(address, keys[1]) as site:
        site.answer = answer_at_length
        node = nodes.get(timeout=LIMIT)
        monkeypatch.setattr(frames, "PING_SECONDS", LIMIT)  # For the next connection.
        node.ask(to_bytes(Message()))
        with frozen(node._connection):
            is_frozen.set()
            wait_until(nodes.qsize)
        del site.answer
        assert_echoes(nodes)


@pytest.mark.slow
def test_a_run_ends_although_a_site_is_stopped(federation):
    network = ("--network", "MLP", "--network.hidden", "[2048,2048]")  # 17 MB of weights.
    config = config_of(fb.FedAvg(fb.Plan(rounds=2)), holdout=0)
    federation.opt_out()
    federation.serve(config, "--sites", 2, "--timeout", 10, *network, program=("-c", FREEZING))
    federation.join("south")
    Path("south.pid").write_text(str(federation.processes["south"].pid))
    federation.join("north")
    federation.finish("coordinator", "north")
    assert "To give south the model" in federation.said("coordinator")
    federation.processes["south"].send_signal(signal.SIGCONT)
    federation.until("south", "No coordinator yet")


def assert_ctrl_c_ends(wait, is_waiting, release):
    """Press Ctrl-C as on Windows, where it sets a flag and wakes no thread that is waiting."""
    has_ended, was_released = threading.Event(), threading.Event()

    def press():
        wait_until(is_waiting)
        if not has_ended.wait(0.3):
            _thread.interrupt_main()
        if not has_ended.wait(30):
            was_released.set()
            release()

    in_thread(press)
    try:
        with pytest.raises(KeyboardInterrupt):
            wait()
    finally:
        has_ended.set()
    assert not was_released.is_set()


@pytest.mark.parametrize("seconds", [None, 600])
def test_ctrl_c_ends_the_wait_for_a_reply(seconds):
    reply = Future()
    assert_ctrl_c_ends(lambda: await_reply(reply, seconds), lambda: True, reply.cancel)


def test_ctrl_c_ends_a_site_that_waits_for_a_message():
    with serving(address := free_address()) as nodes:
        route = Route.of(address, None, False)
        assert_ctrl_c_ends(
            lambda: answer_coordinator(Echo(), route), nodes.qsize, lambda: assert_echoes(nodes)
        )


def test_ctrl_c_ends_a_coordinator_that_waits_for_sites(cli, caplog):
    def serve():
        if cli(f"serve --sites 3 --address {free_address()}")[0] == 130:
            raise KeyboardInterrupt

    assert_ctrl_c_ends(
        serve,
        lambda: "Waiting at" in caplog.text,
        lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT),
    )
