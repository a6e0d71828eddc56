"""Keys and flags that cannot work end the command, with the cause."""

import shutil
from datetime import datetime, timedelta
from itertools import permutations
from pathlib import Path

import pytest

import fedbeat as fb
from fedbeat.sites import certificates, keys
from fedbeat.sites.address import Address
from tests.sites.peers import COORDINATOR_KEYS, SITE_KEYS, free_address, refusal_of, serving


def make_keys_on_day(days_from_now, monkeypatch):
    class Clock(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(days_from_now)

    with monkeypatch.context() as patch:
        patch.setattr(certificates, "datetime", Clock)
        keys.make_keys(Path("keys"), ["north"], ["127.0.0.1"])


@pytest.mark.parametrize(
    ("days", "replaced", "source", "message"),
    [
        (-366, None, None, "server.crt expired on"),
        (2, None, None, "server.crt is not valid before"),
        (0, "server.key", "other/coordinator/server.key", "server.key is not the private key of"),
        (0, "server.crt", "other/coordinator/sites/north.pub", "server.crt is no certificate"),
    ],
)
def test_serve_does_not_start_with_a_certificate_that_sites_would_refuse(
    cli, monkeypatch, days, replaced, source, message
):
    make_keys_on_day(days, monkeypatch)
    if replaced:
        keys.make_keys(Path("other"), ["north"], ["127.0.0.1"])
        shutil.copy(source, COORDINATOR_KEYS / replaced)
    with serving(taken := free_address()):  # So that a `serve` that did start would not wait.
        status, _, error = cli(f"serve --address {taken} --keys {COORDINATOR_KEYS}")
    assert (status, message in error) == (2, True), error
    assert not Path("runs").exists()


@pytest.mark.parametrize(("coordinator", "site"), [*permutations(["keys", "token", "insecure"], 2)])
def test_ends_with_different_flags_are_told_so(coordinator, site):
    keys.make_keys(Path("keys"), ["north"], ["127.0.0.1"])
    address = free_address()
    with serving(
        address, COORDINATOR_KEYS if coordinator == "keys" else None, coordinator == "insecure"
    ):
        refusal = refusal_of(address, SITE_KEYS if site == "keys" else None, site == "insecure")
    assert "--keys or --insecure to both" in refusal


def test_a_site_names_the_file_or_certificate_at_fault():
    keys.make_keys(Path("keys"), ["north"], ["example.org"])
    with serving(address := free_address(), COORDINATOR_KEYS):
        assert "certificate is refused: IP address mismatch" in refusal_of(address, SITE_KEYS)
        (SITE_KEYS / "ca.crt").write_text("no certificate")
        with pytest.raises(fb.UserError, match=r"ca\.crt cannot be read"):
            refusal_of(address, SITE_KEYS)


def test_an_address_is_a_host_and_a_port():
    for text in ("a-b.example.org:443", "my_host:1", "127.0.0.1:9092", "[::1]:9092"):
        assert str(Address.parse(text)) == text
    for text in ("a..b:1", "a b:1", "wss://a:1", "a#b:1", "[a]:1", "[::1:1", "a" * 64 + ":1"):
        with pytest.raises(fb.UserError, match="HOST:PORT"):
            Address.parse(text)
