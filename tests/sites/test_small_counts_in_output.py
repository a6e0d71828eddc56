"""What fewer than ten rows hold is in nothing that another party's process prints or writes."""

from pathlib import Path

import pytest

import fedbeat as fb
from tests.privacy.test_small_counts import SITES, leaks_in, write_sites
from tests.sites.federations import config_of


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["table", "text"])
def test_a_rare_name_word_or_value_is_in_no_other_partys_output(kind, federation):
    write_sites(kind)
    federation.opt_out()
    federation.serve(config_of(fb.Auto(), holdout=0), "--sites", 3)
    for name in SITES:
        federation.join(name, "--name", name, "--data.source", f"all/{name}.csv")
    federation.finish()
    for name in ("coordinator", "east", "south"):
        Path(name, "output.txt").write_text(federation.said(name))
    assert "The run is done" in Path("east/output.txt").read_text()
    assert leaks_in("coordinator", "east", "south") == []
