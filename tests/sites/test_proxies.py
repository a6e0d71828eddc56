"""Links through proxies: small mocks, and in the slow tests the real Squid and nginx."""

import base64
import logging
import os
import random
import re
import shutil
import socket
import subprocess
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from websockets.proxy import parse_proxy

import fedbeat as fb
from fedbeat.sites.address import Address
from fedbeat.sites.connection import reconnecting
from fedbeat.sites.connection.proxy import find_proxy
from fedbeat.sites.connection.proxy_settings import normalize_proxy_variables
from fedbeat.sites.keys import make_keys
from tests.runs import ROOT, assert_same_weights
from tests.sites.federations import config_of
from tests.sites.peers import (
    COORDINATOR_KEYS,
    PROXIED_HOST,
    SITE_KEYS,
    answering,
    assert_echoes,
    free_address,
    http_answer,
    joining,
    proxied,
    read_request,
    refusal_of,
    relay,
    serving,
    tcp_server,
    wait_until,
)

LOGIN = "nurse:hunter2"
BASIC = base64.b64encode(LOGIN.encode()).decode()


@pytest.fixture(autouse=True)
def _no_secret_is_logged(monkeypatch, caplog):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(reconnecting, "RETRY_SECONDS", 0.02)
    caplog.set_level(logging.INFO, "fedbeat")
    make_keys(Path("keys"), ["north"], ["127.0.0.1", PROXIED_HOST])
    yield
    assert_no_secret(" ".join(record.getMessage() for record in caplog.get_records("call")))


def assert_no_secret(text):
    assert not re.search(f"nurse|hunter|{BASIC}", text), text


def http_proxy(address, requests):
    """Return a handler that asks for `LOGIN`, and opens tunnels to this address alone."""

    def handle(connection):
        requests.append(head := read_request(connection))
        if f"Proxy-Authorization: Basic {BASIC}" not in head:
            return connection.sendall(http_answer("407 Who?"))
        try:
            relay(connection, address, b"HTTP/1.1 200 OK\r\n\r\n")
        except ConnectionRefusedError:
            connection.sendall(http_answer("503 Not up"))

    return handle


def socks_proxy(address, refusal):
    """The same for SOCKS5. While the address is closed, it answers with `refusal`."""

    def handle(connection):
        connection.recv(99)
        connection.sendall(b"\x05\x02")
        is_known = connection.recv(99) == b"\x01\x05nurse\x07hunter2"
        connection.sendall(b"\x01\x00" if is_known else b"\x01\x01")
        connection.recv(99)
        try:
            relay(connection, address, b"\x05\x00\x00\x01" + bytes(6))
        except ConnectionRefusedError:
            connection.sendall(refusal)

    return handle


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_site_waits_behind_a_proxy_and_says_why_once(scheme, monkeypatch, caplog):
    address, requests = free_address(), []
    with tcp_server(http_proxy(address, requests)) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"{scheme}{LOGIN}@{proxy}")
        with joining(proxied(address), SITE_KEYS):
            wait_until(lambda: len(requests) > 3)
            with serving(address, COORDINATOR_KEYS) as nodes:
                assert_echoes(nodes)
    assert caplog.text.count(f"the proxy {proxy} answers HTTP 503") == 1


@pytest.mark.parametrize("refusal", [b"\x05\x05\x00", b""], ids=["refused", "hung up"])
def test_a_site_waits_behind_a_socks_proxy(refusal, monkeypatch, caplog):
    address = free_address()
    with tcp_server(socks_proxy(address, refusal)) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"socks5://{LOGIN}@{proxy}")
        # Under socks5:// the site resolves the host itself. This is short for 127.0.0.1.
        with joining(Address("127.1", address.port), insecure=True):
            wait_until(lambda: "the SOCKS proxy" in caplog.text)
            with serving(address, insecure=True) as nodes:
                assert_echoes(nodes)


@pytest.mark.parametrize(
    ("setting", "answer", "message"),
    [
        ("http://", http_answer("407 Who?"), "407 .* needs a user and password"),
        (f"{LOGIN}@", http_answer(f"407 Not {LOGIN}"), "407 .* refuses the user and password"),
        (f"{LOGIN}@", http_answer("403 No"), "403 Forbidden .* --address HOST:443"),
        (f"{LOGIN}@", http_answer("503 No", "X-Squid-Error: ERR_DNS_FAIL 0"), "not know the host"),
        (f"{LOGIN}@", b"SSH-2.0\r\n", "does not speak HTTP"),
    ],
)
def test_a_proxys_refusal_ends_the_site_at_once(setting, answer, message, monkeypatch):
    requests = []
    with tcp_server(answering(answer, requests)) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"{setting}{proxy}")
        refusal = refusal_of(proxied(free_address()), SITE_KEYS)
    assert re.search(f"proxy {proxy} .*{message}", refusal) and len(requests) <= 1
    assert_no_secret(refusal)


@pytest.mark.parametrize(
    ("login", "message"), [("nurse:hunter3", "authentication failure"), (LOGIN, "not allowed")]
)
def test_a_socks_proxys_refusal_ends_the_site(login, message, monkeypatch):
    address = free_address()
    with tcp_server(socks_proxy(address, b"\x05\x02\x00")) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"socks5h://{login}@{proxy}")
        refusal = refusal_of(proxied(address), SITE_KEYS)
    assert message in refusal
    assert_no_secret(refusal)


@pytest.mark.parametrize("scheme", ["http", "socks5h"])
def test_a_proxy_that_is_not_there_ends_the_site(scheme, monkeypatch):
    proxy = free_address()
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://{LOGIN}@{proxy}")
    refusal = refusal_of(proxied(free_address()), SITE_KEYS)
    assert f"through the proxy {proxy}" in refusal
    assert_no_secret(refusal)


def test_an_unknown_host_ends_the_site_unless_it_has_been_connected(monkeypatch, caplog):
    def resolve_nothing(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name not known")

    address = free_address()
    with joining(address) as site:
        with serving(address) as nodes:
            assert_echoes(nodes, last=False)
            monkeypatch.setattr(socket, "getaddrinfo", resolve_nothing)
        wait_until(lambda: "Name not known" in caplog.text or site.end.done())
        assert not site.end.done()
    assert "host 127.0.0.1 is unknown" in refusal_of(address)


def test_no_proxy_setting_shows_its_credentials(monkeypatch):
    choose = random.Random(0).choice
    outcomes = set()
    for _ in range(500):
        scheme = choose(["", "http://", "HTTP://", "https://", "socks5://", "ftp://", "http:/"])
        password = "".join(["hunter", choose(["", *"/#?@:[] é", "://"]), "hunter"])
        place = choose(["@proxy:3128", "@proxy", "@[::1]:1/", "@proxy:x", "@proxy/path", "@", ""])
        if "@" in password and not place:
            continue  # That is a sound setting, whose host is the rest.
        monkeypatch.setenv("HTTPS_PROXY", f"{scheme}nurse:{password}{place}")
        try:
            proxy = find_proxy(Address(PROXIED_HOST, 1), uses_tls=True)
        except fb.UserError as error:
            assert error.__context__ is None
            assert_no_secret("".join(traceback.format_exception_only(error)))
            outcomes.add("refused")
        else:
            assert_no_secret(repr(proxy))
            assert scheme == "http:/" or parse_proxy(proxy.url).user_info == ("nurse", password)
            outcomes.add("read")
    assert outcomes == {"refused", "read"}


def test_downloads_get_a_proxy_setting_that_they_can_read(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "nurse:a/b#c%40@proxy:3128")
    for _ in range(2):
        normalize_proxy_variables()
        assert os.environ["HTTPS_PROXY"] == "http://nurse:a%2Fb%23c%40@proxy:3128"


def test_the_loopback_and_no_proxy_go_directly(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "proxy:3128")
    assert find_proxy(Address(PROXIED_HOST, 1), True).address == Address("proxy", 3128)
    assert find_proxy(Address("localhost", 1), True) is None
    monkeypatch.setenv("NO_PROXY", PROXIED_HOST)
    assert find_proxy(Address(PROXIED_HOST, 1), True) is None


@pytest.mark.parametrize("status", [200, 401, 403, 404, 500])
def test_a_reverse_proxys_refusal_is_not_blamed_on_the_site(status):
    with tcp_server(answering(http_answer(f"{status} No"))) as address:
        assert re.search(f"HTTP {status} .* from a reverse proxy", refusal_of(address))


def test_a_server_that_speaks_no_http_ends_the_site():
    with tcp_server(answering(b"SSH-2.0\r\n")) as address:
        assert "is no coordinator" in refusal_of(address)


@pytest.mark.parametrize("status", [502, 503, 504, None])
def test_a_coordinator_that_is_not_up_behind_a_reverse_proxy_is_waited_for(status, caplog):
    requests, answer = [], http_answer(f"{status} No") if status else b""
    with tcp_server(answering(answer, requests)) as address, joining(address) as site:
        wait_until(lambda: len(requests) > 2 or site.end.done())
        assert not site.end.done()
    assert caplog.text.count(f"HTTP {status}" if status else "without an answer") == 1


@contextmanager
def running(program, arguments, address):
    """Run a server of Debian's until it listens, and end it afterwards."""
    path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
    assert path, f"This test needs {program}: apt-get install {program}"
    with subprocess.Popen([path, *map(str, arguments)]) as process:

        def is_listening():
            assert process.poll() is None
            with suppress(OSError), socket.create_connection((address.host, address.port)):
                return True

        try:
            wait_until(is_listening)
            yield address
        finally:
            process.terminate()


@contextmanager
def squid(allowed_port):
    """Squid with a login, and with its default rule for tunnels, in which the port is 443."""
    address = free_address()
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "hosts").write_text(f"127.0.0.1 {PROXIED_HOST}\n")
        # `openssl passwd -apr1 -salt fedbeat hunter2`
        (folder / "logins").write_text("nurse:$apr1$fedbeat$5N5Zf/w.DbYQOTvjObroP.\n")
        (folder / "squid.conf").write_text(f"""
            http_port {address}
            visible_hostname localhost
            hosts_file {folder}/hosts
            dns_nameservers 127.0.0.1
            udp_incoming_address 127.0.0.1
            auth_param basic program /usr/lib/squid/basic_ncsa_auth {folder}/logins
            acl known proxy_auth REQUIRED
            acl coordinator dstdomain -n {PROXIED_HOST}
            acl SSL_ports port {allowed_port}
            http_access deny CONNECT !SSL_ports
            http_access deny !known
            http_access allow coordinator
            http_access deny all
            access_log none
            cache_log /dev/null
            pid_filename none
            netdb_filename none
            pinger_enable off
            shutdown_lifetime 0 seconds
        """)
        for path in (folder, *folder.iterdir()):
            path.chmod(0o755)  # If root starts Squid, it goes on as another user.
        arguments = ["-N", "-n", f"test{address.port}", "-f", folder / "squid.conf"]
        with running("squid", arguments, address):
            yield address


def nginx(coordinator, *changes):
    """nginx with the shipped example, after each (old, new) of `changes`."""
    address, folder = free_address(), Path.cwd()
    example = (ROOT / "deploy/nginx.conf").read_text()
    places = (
        ("443", str(address)),
        ("127.0.0.1:9092", str(coordinator)),
        ("/etc/fedbeat/coordinator", str(folder / COORDINATOR_KEYS)),
    )
    for old, new in (*places, *changes):
        assert old in example
        example = example.replace(old, new)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary = "".join(f"{kind}_temp_path {folder / kind};" for kind in kinds)
    config = folder / "nginx.conf"
    config.write_text(
        f"daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr; events {{}}"
        f"http {{ access_log off; {temporary} {example} }}"
    )
    return running("nginx", ["-e", "stderr", "-c", config], address)


@pytest.mark.slow
def test_squids_refusals_are_named_and_their_remedies_work(monkeypatch, caplog):
    address = free_address()
    with squid(address.port) as proxy:
        for login, target, message in (
            (f"{LOGIN}@", free_address(), "--address HOST:443"),
            ("", address, "needs a user and password"),
            ("nurse:hunter3@", address, "refuses the user and password"),
        ):
            monkeypatch.setenv("HTTPS_PROXY", f"{login}{proxy}")
            assert message in refusal_of(proxied(target), SITE_KEYS)
        monkeypatch.setenv("HTTPS_PROXY", f"{LOGIN}@{proxy}")
        with joining(proxied(address), SITE_KEYS) as site:
            wait_until(lambda: "HTTP 503" in caplog.text or site.end.done())
            for is_last in (False, True):
                with serving(address, COORDINATOR_KEYS) as nodes:
                    assert_echoes(nodes, is_last)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("proxy_pass", "deny all; proxy_pass"), "403 Forbidden. That comes from a reverse proxy"),
        (("proxy_set_header Upgrade $http_upgrade;", ""), "pass on the headers Upgrade"),
        (("proxy_http_version 1.1", "proxy_http_version 1.0"), "use HTTP/1.1"),
    ],
)
def test_a_wrong_setting_of_nginx_is_named(change, message):
    address = free_address()
    with serving(address, COORDINATOR_KEYS), nginx(address, change) as front:
        assert message in refusal_of(front, SITE_KEYS)


@pytest.mark.slow
def test_an_unregistered_key_is_still_named_behind_nginx():
    make_keys(Path("other"), ["north"], ["127.0.0.1"])
    shutil.copy("other/north/site.key", SITE_KEYS)
    with serving(address := free_address(), COORDINATOR_KEYS), nginx(address) as front:
        assert "has not registered this site's key" in refusal_of(front, SITE_KEYS)


@pytest.mark.slow
def test_a_run_goes_through_squid_and_nginx(federation, monkeypatch):
    federation.opt_out()
    with nginx(federation.address) as front, squid(front.port) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"{LOGIN}@{proxy}")
        federation.join("north", "--keys", SITE_KEYS, "--address", proxied(front))
        federation.until("north", "HTTP 502")
        federation.serve(config_of(fb.FedAvg(fb.Plan(rounds=2))), "--keys", COORDINATOR_KEYS)
        federation.finish()
    assert federation.said("north").count("HTTP 502") == 1
    assert_no_secret(federation.everything())
    assert_same_weights("north", "coordinator")
