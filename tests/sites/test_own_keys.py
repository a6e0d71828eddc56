"""Each party makes its own keys, and the sites confirm one roster."""

import json
import re
from pathlib import Path

import pytest

import fedbeat as fb
from fedbeat.sites.certificates import load_coordinator_tls, load_site_tls
from fedbeat.sites.consent import Consent, Objection
from fedbeat.sites.key_roster import KeyRoster
from fedbeat.sites.keys import Signer, load_public_keys, name_of_site_key
from fedbeat.sites.site_folder import SiteFolder

NAMES = ("east", "north", "south")


@pytest.fixture
def assemble(cli):
    """Make the sites' keys. The result assembles a roster, and returns its fingerprint."""
    for name in NAMES:
        assert cli(f"keys --site {name} --output {name}")[0] == 0

    def assemble(names=NAMES, flags=""):
        public_files = " ".join(f"{name}/{name}.pub" for name in names)
        status, said, error = cli(
            f"keys --coordinator {public_files} --host hub.test {flags}".strip()
        )
        assert status == 0, error
        return re.search(r"--fingerprint (\S+)", said)[1]

    return assemble


def confirm(cli, name, fingerprint, flags="--roster keys/roster.json"):
    return cli(f"keys --output {name} --fingerprint {fingerprint} {flags}")


def test_no_private_key_leaves_its_maker_and_all_end_with_the_same_public_keys(assemble, cli):
    fingerprint = assemble()
    for name in NAMES:
        assert confirm(cli, name, fingerprint.lower())[0] == 0
        assert name_of_site_key(Path(name)) == name
        assert load_public_keys(Path(name)) == load_public_keys(Path("keys"))
        assert Path(name, "ca.crt").read_text() == Path("keys/ca.crt").read_text()
        load_site_tls(Path(name))
    load_coordinator_tls(Path("keys"))
    private = [path for path in Path().glob("*/**/*.*") if b"PRIVATE KEY" in path.read_bytes()]
    assert set(private) == {Path("keys/server.key"), *(Path(name, "site.key") for name in NAMES)}
    assert {path.stat().st_mode & 0o777 for path in private} == {0o600}
    signature = Signer.of(Path("east"), NAMES).sign(b"offer")
    assert Signer.of(Path("north"), NAMES).is_signed_by("east", b"offer", signature)


@pytest.mark.parametrize("part", ["authority", "another key", "one more site"])
def test_a_roster_that_differs_in_any_part_is_refused(assemble, cli, part):
    fingerprint, roster = assemble(), json.loads(Path("keys/roster.json").read_text())
    cli("keys west --output other")
    if part == "authority":
        roster["authority"] = Path("other/west/ca.crt").read_text()
    else:
        name = "north" if part == "another key" else "west"
        roster["sites"][name] = Path("other/west/sites/west.pub").read_text().strip()
    Path("forged.json").write_text(json.dumps(roster))
    status, _, error = confirm(cli, "east", fingerprint, "--roster forged.json")
    assert (status, "has another fingerprint" in error) == (2, True)
    assert KeyRoster.read(Path("forged.json")).fingerprint not in error
    assert {path.name for path in Path("east").iterdir()} == {"east.pub", "site.key"}


def test_a_site_refuses_a_roster_without_its_own_key_under_its_own_name(assemble, cli):
    assert "does not have this site's key" in confirm(cli, "south", assemble(NAMES[:2]))[2]
    Path("west").mkdir()
    Path("west/west.pub").write_text(Path("south/south.pub").read_text())
    assert "under this site's name" in confirm(cli, "south", assemble([*NAMES[:2], "west"]))[2]


def test_a_new_roster_keeps_the_private_keys_and_drops_a_site_only_if_that_is_meant(assemble, cli):
    confirm(cli, "east", assemble())
    before = {path: path.read_bytes() for path in Path().glob("*/*.key")}
    folder, consent = SiteFolder(Path("run"), "east"), Consent(None, Path("east"), Path("ledger"))
    with pytest.raises(Objection, match="hold the whole roster"):
        consent.make_guard(fb.Privacy(secure=True), NAMES[:2], folder)
    fingerprint = assemble(NAMES[:2], "--overwrite")
    assert "south.pub. If that is meant" in confirm(cli, "east", fingerprint)[2]
    assert confirm(cli, "east", fingerprint, "--roster keys/roster.json --overwrite")[0] == 0
    assert consent.make_guard(fb.Privacy(secure=True), NAMES[:2], folder).identity
    assert before == {path: path.read_bytes() for path in before}


def test_a_mistake_with_keys_gets_its_remedy(assemble, cli):
    assemble()
    roster = json.loads(Path("keys/roster.json").read_text())
    Path("path.json").write_text(json.dumps(roster | {"sites": {"../a": roster["sites"]["east"]}}))
    Path("twin.pub").write_text(Path("east/east.pub").read_text())
    for flags, remedy in {
        "": "Give one of",
        "a --site b": "Give one of",
        "--site east --output east": "never replaced",
        "--coordinator east/east.pub --output new": "Give --host",
        "--coordinator east/site.key --host a --output new": "is no public key",
        "--coordinator east/east.pub twin.pub --host a --output new": "share a key",
        "--coordinator lost.pub --host a --output new": "Cannot read lost.pub",
        "--coordinator east/east.pub --host a --output east": "is a site's",
        "--coordinator east/east.pub --host elsewhere.test": "is not for elsewhere.test",
        "--roster keys/roster.json --output east": "Give the roster's --fingerprint",
        "--roster twin.pub --fingerprint A --output east": "is no roster",
        "--roster path.json --fingerprint A --output east": "cannot name a site",
    }.items():
        status, _, error = cli(f"keys {flags}".strip())
        assert (status, remedy in error) == (2, True), error
    assert not Path("new").exists()
