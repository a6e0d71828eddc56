"""The two ends of a link with no training behind them, and small servers to put between them."""

import queue
import select
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from fedbeat.federation.message import Message
from fedbeat.sites.address import Address
from fedbeat.sites.connection.dialing import Route
from fedbeat.sites.connection.listener import await_reply, listen_for_sites
from fedbeat.sites.connection.reconnecting import answer_coordinator
from fedbeat.sites.waiting import in_thread
from fedbeat.sites.wire import to_bytes
from tests.sites.federations import LIMIT, free_port

# Sites reach the loopback directly. This name for it goes through a proxy, which alone resolves it.
PROXIED_HOST = "coordinator.localhost"
COORDINATOR_KEYS, SITE_KEYS = Path("keys/coordinator"), Path("keys/north")


def free_address():
    return Address("127.0.0.1", free_port())


def proxied(address):
    return Address(PROXIED_HOST, address.port)


def wait_until(condition):
    deadline = time.monotonic() + LIMIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Echo:
    """A site that sends each message back, and ends after one that is marked as the last."""

    def __init__(self):
        self.outcome, self.answered = None, 0

    def answer(self, message):
        self.answered += 1
        self.outcome = message.scalars.get("last")
        return message


@contextmanager
def joining(address, keys=None, insecure=False):
    """Run an `Echo` in a thread. Its attribute `end` is the future of `answer_coordinator`."""
    site, route = Echo(), Route.of(address, keys, insecure)
    site.end = in_thread(lambda: answer_coordinator(site, route))
    try:
        yield site
    finally:
        site.outcome = True


def refusal_of(address, keys=None, insecure=False):
    """Return the text of the mistake with which a site ends, having answered no message."""
    with joining(address, keys, insecure) as site:
        error = site.end.exception(60)
        assert (type(error).__name__, site.answered) == ("UserError", 0), repr(error)
        return str(error)


@contextmanager
def serving(address, keys=None, insecure=False):
    """Listen, and yield a queue of the nodes that are let in."""
    nodes = queue.Queue()
    with listen_for_sites(address, keys, 2**30, nodes.put, insecure=insecure):
        yield nodes


def assert_echoes(nodes, last=True):
    """Send a message of several frames to the next node, and compare what comes back."""
    values = torch.arange(2**19 + 7, dtype=torch.int32)
    order = Message({"values": values}, {"last": True} if last else {})
    reply = await_reply(nodes.get(timeout=LIMIT).ask(to_bytes(order)), LIMIT)
    assert torch.equal(reply.tensors["values"], values)


@contextmanager
def tcp_server(handle):
    """Call `handle(socket)` in a thread for each connection, and yield the server's address."""

    def serve_one(connection, *_):
        with suppress(OSError):
            handle(connection)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), serve_one) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield Address(*server.server_address)
        finally:
            server.shutdown()


def read_request(connection):
    """Return a small request, which the loopback delivers in one piece."""
    return connection.recv(2**16).decode("latin-1")


def http_answer(status, *headers):
    return "\r\n".join([f"HTTP/1.1 {status}", *headers, "Content-Length: 0", "", ""]).encode()


def answering(content, requests=None):
    """Return a handler that gives every request the same answer."""

    def handle(connection):
        head = read_request(connection)
        connection.sendall(content)
        if requests is not None:
            requests.append(head)

    return handle


def relay(connection, address, greeting=b"", seen=None):
    """Pass bytes both ways between a connection and an address, until either end closes."""
    with socket.create_connection((address.host, address.port)) as upstream:
        connection.sendall(greeting)
        other_end = {connection: upstream, upstream: connection}
        while True:
            for source in select.select(list(other_end), [], [])[0]:
                if not (content := source.recv(2**16)):
                    return
                if seen is not None:
                    seen.append(content)
                other_end[source].sendall(content)
