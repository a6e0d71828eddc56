"""A real site keeps its own verdicts, and carries them into an update."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import fedbeat as fb
from tests.inference.test_verdicts import (
    FLIPPED,
    ONE_ROUND,
    kept_rows,
    patients,
    renumbered,
    review,
    saved,
)
from tests.review.test_checks import LINEAR, answer, assert_covers, mostly_in_ward_a, write_wards
from tests.sites.federations import NAMES, config_of


@pytest.mark.slow
def test_a_sites_verdicts_stay_with_it_and_outlast_their_file(federation, cli):
    federation.opt_out()
    table = patients()
    site = ("--name", "north", "--data.source", "d.csv", "--data.corrections", "c.csv")
    review(table, [3])
    federation.serve(config_of(ONE_ROUND), "--sites", 1)
    federation.join("north", *site)
    federation.finish()
    assert not Path("coordinator/verdicts.json").exists()

    review(table, [17])  # The second round's file takes the place of the first.
    assert cli("audit north")[0] == 0
    assert kept_rows("north") == {3: FLIPPED[table.label[3]]}
    for name in ("north", "coordinator"):
        shutil.move(name, f"earlier-{name}")
    saved(renumbered(table[1:]))
    federation.serve(config_of(ONE_ROUND), "--sites", 1, "--init_from", "earlier-coordinator")
    federation.join("north", *site, "--init_from", "earlier-north")
    federation.finish()
    assert kept_rows("north") == {2: FLIPPED[table.label[3]], 16: FLIPPED[table.label[17]]}


@pytest.mark.slow
def test_sites_keep_their_checks_and_learn_from_them_by_secure_sums(federation, cli):
    true, table = write_wards(mostly_in_ward_a), pd.read_csv("d.csv")
    config, secure = config_of(LINEAR), ("--trainer.privacy.secure", "true")
    federation.serve(config, "--sites", 3, *secure)
    for name in NAMES:
        table[table.client == name].to_csv(f"{name}.csv", index=False)
        federation.join(name, "--data.source", f"{name}.csv")
    federation.finish()
    shutil.move("coordinator", "first")
    federation.serve(config, "--sites", 3, *secure, "--init_from", "first")
    for name in NAMES:
        assert cli(f"audit {name} --budget 50 --output {name}-checks.csv")[0] == 0
        answer(f"{name}-checks.csv", true[table.client == name])
        shutil.move(name, f"first-{name}")
        review = "--data.corrections", f"{name}-checks.csv", "--init_from", f"first-{name}"
        federation.join(name, "--data.source", f"{name}.csv", *review)
    federation.finish()
    noise = fb.Run("coordinator").summary["noise"]
    assert_covers(noise, (table.label != true).mean())
    assert "'ward' is 'A'" in federation.said("coordinator")
    assert not list(Path("coordinator").glob("**/clients/*")) + list(
        Path("coordinator").glob("verdicts*")
    )
    assert fb.Run("east").summary["noise"] == noise and fb.audit("east").is_calibrated
    assert not [
        line
        for line in Path("east/privacy/sent.csv").read_text().splitlines()
        if "checks:" in line and "CLEAR" in line
    ]
