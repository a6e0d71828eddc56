"""A real site keeps its own verdicts, and carries them into an update."""

import shutil
from pathlib import Path

import pytest

from tests.inference.test_verdicts import (
    FLIPPED,
    ONE_ROUND,
    kept_rows,
    patients,
    renumbered,
    review,
    saved,
)
from tests.sites.federations import config_of


@pytest.mark.slow
def test_a_sites_verdicts_stay_with_it_and_outlast_their_file(federation, cli):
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
