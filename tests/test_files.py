"""Files for their owner alone, and CSV files that Excel opens."""

import codecs
import os
import stat
from pathlib import Path

import pytest

import fedbeat as fb
from fedbeat.files import append_csv, atomic_write, write_csv
from fedbeat.sites.site_folder import SiteFolder
from tests.own import write_patients
from tests.runs import fit

PLAN = fb.Plan(rounds=1, max_steps=2)


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_a_private_file_is_private_while_it_is_written_even_over_a_leftover_draft():
    for name in ("rows.csv", ".rows.csv.partial"):
        Path(name).write_text("readable by all")
    with atomic_write(Path("rows.csv"), private=True) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600
    assert mode("rows.csv") == 0o600


def test_what_holds_rows_or_secrets_is_private_and_the_shared_model_is_not(cli):
    write_patients("d.csv", count=120)
    data, trainer = fb.FederatedData("d.csv", holdout=0.6), {"personal": ["head"]}
    run = fit(fb.FedAvg(PLAN), data, "MLP", trainer=trainer, run_dir="r")
    for command in ("predict r --input d.csv", "report r --gallery 1", "adapt r"):
        assert cli(command)[0] == 0
    assert cli("audit r")[0] == cli("audit r --output review.html")[0] == 0
    assert mode("audit.csv") == mode("review.html") == 0o600
    SiteFolder(Path("site"), "north")
    append_csv(Path("sent.csv"), [{"kind": "train"}])
    states = list(run.path.glob("train/clients/**/*.ckpt"))
    private = [*states, "predictions.csv", "report.html", "site/site.json", "sent.csv"]
    assert states and {mode(path) for path in private} == {0o600}
    assert mode("r/adapted/clients/north/alone") == 0o700
    assert mode(run.checkpoint("train")) == mode("r/summary.json") == 0o644


def test_another_users_private_state_is_not_called_damaged(cli, monkeypatch):
    write_patients("d.csv", count=60)
    fit(fb.FedAvg(PLAN), fb.FederatedData("d.csv"), run_dir="r")

    def refuse(path):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr("zipfile.ZipFile", refuse)
    status, _, error = cli("predict r --input d.csv")
    assert status == 2 and "Permission denied" in error and "damaged" not in error


def test_a_table_gets_a_byte_order_mark_only_if_it_needs_one():
    write_csv(Path("plain.csv"), [{"label": "benign"}])
    write_csv(Path("accents.csv"), [{"label": "bösartig"}])
    for label in ("benign", "bösartig", "gutartig", "bösartig"):
        append_csv(Path("log.csv"), [{"label": label}])
    assert Path("plain.csv").read_bytes() == b"label\r\nbenign\r\n"
    assert Path("accents.csv").read_bytes() == b"\xef\xbb\xbflabel\r\nb\xc3\xb6sartig\r\n"
    lines = ["\ufefflabel", "benign", "bösartig", "gutartig", "bösartig"]
    assert Path("log.csv").read_text("utf-8").splitlines() == lines


def test_tables_with_accents_are_read_back_or_their_encoding_is_named(cli):
    write_patients("d.csv", count=60, classes=("bösartig", "gutartig"))
    Path("d.csv").write_text(Path("d.csv").read_text().replace("north", "Zürich"))
    run = fit(fb.FedAvg(PLAN), fb.FederatedData("d.csv"), run_dir="r")
    assert cli("audit r")[0] == cli("predict r --input d.csv")[0] == 0
    for name in ("audit.csv", "predictions.csv", "r/metrics.csv"):
        assert Path(name).read_bytes().startswith(codecs.BOM_UTF8), name
    assert run.metrics[0]["stage"] == "train" and "client/Zürich/loss" in run.metrics[0]
    assert cli("inspect d.csv --data.corrections audit.csv")[0] == 0
    for name in ("audit.csv", "d.csv"):
        Path(f"excel-{name}").write_text(Path(name).read_text("utf-8-sig"), "cp1252")
    for command in ("inspect d.csv --data.corrections excel-audit.csv", "inspect excel-d.csv"):
        status, _, error = cli(command)
        assert status == 2 and "Windows-1252" in error, error
    assert cli("inspect excel-d.csv --data.encoding cp1252")[0] == 0
