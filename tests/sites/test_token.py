"""Without keys, `serve` and `join` deal only with the same user."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
from websockets import ConnectionClosed
from websockets.sync.server import serve

import fedbeat as fb
from fedbeat.federation.message import Message
from fedbeat.sites.address import Address
from fedbeat.sites.connection.frames import Channel
from fedbeat.sites.connection.gate import CHALLENGE, PROOF, SITE_CHALLENGE
from fedbeat.sites.connection.user_token import TOKEN_PATH, UserToken
from fedbeat.sites.waiting import in_thread
from fedbeat.sites.wire import to_bytes
from tests.sites.peers import (
    answering,
    assert_echoes,
    free_address,
    http_answer,
    joining,
    refusal_of,
    relay,
    serving,
    tcp_server,
    wait_until,
)


@contextmanager
def stranger(make_proof):
    """Listen like a coordinator that lets every answer to its challenge pass."""

    def challenge(connection, request):
        if PROOF not in request.headers:
            response = connection.respond(401, "")
            response.headers[CHALLENGE] = "abc"
            return response
        return None

    def prove(connection, request, response):
        if PROOF in request.headers and make_proof:
            response.headers[PROOF] = make_proof(connection, request)

    def greet(connection):
        with suppress(ConnectionClosed):
            Channel(connection, "coordinator").send(to_bytes(Message()))
            connection.recv()

    listener = socket.create_server(("127.0.0.1", 0))
    with serve(greet, sock=listener, process_request=challenge, process_response=prove) as server:
        in_thread(server.serve_forever)
        yield Address(*listener.getsockname())


def proof_for(role, challenge=None):
    def make_proof(connection, request):
        ends = connection.remote_address, connection.local_address
        return UserToken.load().prove(role, challenge or request.headers[SITE_CHALLENGE], *ends)

    return make_proof


def test_the_site_may_start_first_and_finds_a_restarted_coordinator():
    address = free_address()
    with joining(address) as site:
        for is_last in (False, True):
            with serving(address) as nodes:
                assert_echoes(nodes, is_last)
        assert site.end.result(60) is None


def test_commands_that_start_together_get_one_private_token():
    with ThreadPoolExecutor(4) as pool:
        (token,) = set(pool.map(lambda _: UserToken.load(), range(4)))
    assert Path(TOKEN_PATH).expanduser().stat().st_mode & 0o777 == 0o600
    assert token.secret.decode() not in repr(token)


@pytest.mark.parametrize("fault", ["readable", "another's", "empty"])
def test_a_token_that_may_be_known_is_refused_until_it_is_deleted(fault, monkeypatch):
    first, path = UserToken.load(), Path(TOKEN_PATH).expanduser()
    with monkeypatch.context() as patch:
        match fault:
            case "readable":
                path.chmod(0o640)
            case "another's":
                patch.setattr(os, "getuid", lambda: path.stat().st_uid + 1)
            case "empty":
                path.write_text("")
        with pytest.raises(fb.UserError, match="Delete it"):
            UserToken.load()
    path.unlink()
    assert UserToken.load() != first


def test_another_users_site_is_not_let_in(monkeypatch, tmp_path):
    with serving(address := free_address()) as nodes:
        monkeypatch.setenv("HOME", str(tmp_path / "other"))
        assert "is not yours" in refusal_of(address)
        assert nodes.empty()


@pytest.mark.parametrize(
    "make_proof",
    [
        pytest.param(None, id="none"),
        pytest.param(lambda _, request: request.headers[PROOF], id="the site's own"),
        pytest.param(proof_for("site"), id="in the site's role"),
        pytest.param(proof_for("coordinator", "earlier"), id="for another challenge"),
        pytest.param(lambda *_: "é", id="no ASCII"),
    ],
)
def test_a_site_answers_nothing_without_the_coordinators_proof(make_proof):
    with stranger(make_proof) as address:
        assert "cannot prove that it is yours" in refusal_of(address)


def test_the_right_proof_is_all_that_the_stranger_lacks():
    with stranger(proof_for("coordinator")) as address, joining(address) as site:
        wait_until(lambda: site.answered)


def test_a_proof_cannot_be_passed_on_from_another_port_and_the_token_never_crosses():
    address, seen = free_address(), []
    with serving(address) as nodes, tcp_server(partial(relay, address=address, seen=seen)) as port:
        assert "is not yours" in refusal_of(port)
        assert nodes.empty()
    traffic = b"".join(seen)
    assert PROOF.encode() in traffic and UserToken.load().secret not in traffic


def test_a_proof_depends_on_each_part_of_both_ends():
    ends = [(host, port) for host in ("127.0.0.1", "::1") for port in (1, 2)]
    token = UserToken.load()
    assert len({token.prove("site", "c", near, far) for near in ends for far in ends}) == 16


def test_a_redirect_to_another_port_is_not_followed():
    with serving(address := free_address()) as nodes:
        redirect = http_answer("302 Found", f"Location: ws://{address}/fedbeat")
        with tcp_server(answering(redirect)) as port:
            assert "HTTP 302" in refusal_of(port)
        assert nodes.empty()


def test_insecure_needs_no_token_and_passes_through_a_tunnel():
    address = free_address()
    with (
        serving(address, insecure=True) as nodes,
        tcp_server(partial(relay, address=address)) as tunnel,
        joining(tunnel, insecure=True),
    ):
        assert_echoes(nodes)
    assert not Path(TOKEN_PATH).expanduser().exists()
