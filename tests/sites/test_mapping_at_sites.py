from pathlib import Path

import pytest

import fedbeat as fb
from tests.sites.federations import config_of
from tests.study_files import clinic, paste_mappings, write_clinics


def in_mmol(rows):
    return rows.assign(chol=rows.chol / 38.67)


@pytest.mark.slow
def test_a_site_in_another_unit_stops_the_run_and_its_mapping_stays_with_it(federation):
    write_clinics(east=None, north=in_mmol)

    def start(*flags_of_north):
        federation.serve(config_of(fb.FedAvg(fb.Plan(rounds=1))), "--sites", 2)
        for name, flags in [("east", ()), ("north", flags_of_north)]:
            federation.join(name, "--data.source", f"clinics/{name}.csv", "--name", name, *flags)

    start()
    federation.finish(status=2)
    assert paste_mappings(federation.said("north")) == ["north.yaml"]
    assert "chol" not in federation.said("coordinator") and "unit" not in federation.said("east")

    start("--data.mapping", "north.yaml")
    federation.finish()
    Path("north.yaml").unlink()
    expected = fb.Predictor("east").probabilities(clinic(1))
    assert fb.Predictor("north").probabilities("clinics/north.csv") == pytest.approx(expected)
    assert len(fb.audit("north").rows) == 80
    others = [path for party in ("coordinator", "east") for path in Path(party).rglob("*.*")]
    assert not any(b"north.yaml" in path.read_bytes() for path in others if path.is_file())
