import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedbeat as fb
from fedbeat.data.pipeline import load
from fedbeat.errors import UserError
from tests.runs import fit
from tests.study_files import clinic, paste_mappings, write_clinics, write_mapping

NORTH = (
    "chol: {from: Chol mmol, scale: 40, gaps: [-9]}",
    "sex: {values: {female: F, male: M}}",
    "pain: {shift: 1}",
    "label: {from: outcome, values: {0: no, 1: yes}}",
)


def in_own_terms(rows):
    rows = rows.assign(chol=rows.chol / 40, pain=rows.pain - 1, label=1.0 * (rows.label == "yes"))
    rows["sex"] = rows.sex.map({"F": "Female", "M": "male "})
    return rows.rename(columns={"chol": "Chol mmol", "label": "outcome"})


def read(source, **options):
    return load(fb.FederatedData(source, **options), 0).source


def cells(source):
    rows = range(len(source))
    return [(source.cells_of(row, ()), source.classes[source.y[row]]) for row in rows]


@pytest.mark.parametrize("mapping", ["maps", "maps/north.yaml", {"north": "maps/north.yaml"}])
def test_a_mapped_file_reads_as_one_in_the_studys_terms(mapping):
    write_mapping("maps/north.yaml", *NORTH)
    mapped = read(write_clinics(east=None, north=in_own_terms), mapping=mapping)
    assert cells(mapped) == cells(read(write_clinics("same", east=None, north=None)))


def test_clients_that_share_a_file_each_have_a_mapping():
    rows = clinic(0).assign(client=["east", "north"] * 40)
    rows["chol"] += 0.5
    rows.to_csv("same.csv", index=False)
    own = in_own_terms(rows[1::2]).assign(outcome=lambda own: own.outcome.astype(int).astype(str))
    pd.concat([rows[::2], own]).sort_index().to_csv("all.csv", index=False, sep=";", decimal=",")
    mapped = read("all.csv", mapping=write_mapping("north.yaml", *NORTH))
    assert cells(mapped) == cells(read("same.csv"))


def test_gaps_dates_units_and_absent_columns():
    Path("a.csv").write_text(
        "dose,seen,heat,label\n-9.0,03/04/2024,212 °F,No\n0.07,05/06/2024,32 °F,Yes\n1,,50,-9\n"
    )
    lines = "dose: {gaps: [-9], scale: 100}", "seen: {format: month_first}", "thal: {absent: true}"
    lines += "heat: {scale: 0.5, shift: -16}", "label: {gaps: [-9]}"
    source = read("a.csv", clients=1, mapping=write_mapping("m.yaml", *lines))
    assert source.cells_of(0, ()) == {"dose": "", "seen": "2024-03-04", "heat": "90", "thal": ""}
    assert source.records.column("dose")[1][1] == 7
    assert (source.classes, source.y.tolist()) == (("No", "Yes"), [0, 1, -1])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("pulse: {scael: 2}", "Did you mean 'scale'"),
        ("pulse: {from: hart_rate}", "Did you mean 'heart_rate'"),
        ("puls: {from: heart_rate}", "Did you mean 'pulse'"),
        ("sex: {scale: 2}", "is no number"),
        ("age: {scale: !!python/name:os.getcwd ''}", "needs a number"),
        ("age: {absent: true, scale: 2}", "takes no other key"),
    ],
)
def test_a_bad_mapping_gets_its_file_its_line_and_the_nearest_name(line, said):
    write_clinics(east=None, north=lambda rows: rows.rename(columns={"pulse": "heart_rate"}))
    with pytest.raises(UserError, match=f"north.yaml, line 3: .*{said}"):
        read("clinics", mapping=write_mapping("north.yaml", "chol: {accept: true}", line))


def test_a_mapping_for_no_client_is_refused():
    write_mapping("maps/nort.yaml", "age: {accept: true}")
    with pytest.raises(UserError, match=r"nort.yaml is for 'nort'.*Did you mean 'north'"):
        read(write_clinics(east=None, north=None), mapping="maps")


def test_all_missing_columns_are_named_at_once_and_the_lines_mend_them():
    write_clinics(
        east=None,
        north=lambda rows: rows.rename(columns={"pulse": "heart rate, %", "label": "outcome"}),
        south=lambda rows: rows.drop(columns="pain"),
        west=None,
    )
    with pytest.raises(UserError, match="differs in 3 ways") as refusal:
        read("clinics")
    assert paste_mappings(refusal.value) == ["mappings/north.yaml", "mappings/south.yaml"]
    records = read("clinics", mapping="mappings").records
    assert records.column("pulse")[1][80:160].tolist() == clinic(1).pulse.tolist()
    assert np.isnan(records.column("pain")[1]).nonzero()[0].tolist() == list(range(160, 240))


@pytest.mark.parametrize("options", [{"ignore": ["note"]}, {"features": ["age", "chol"]}])
def test_a_column_that_is_not_used_may_be_in_one_file_only(options):
    write_clinics(east=None, north=lambda rows: rows.assign(note="a"))
    assert len(read("clinics", **options)) == 160


def test_the_run_keeps_the_mapping_for_predict_and_audit(cli, caplog):
    write_clinics(east=None, north=in_own_terms)
    write_mapping("maps/north.yaml", *NORTH)
    fit = "fit --data.source clinics --method FedAvg --method.train.rounds 2 --trainer.devices 1"
    assert cli(fit, "--data.mapping={north:\tmaps/north.yaml}", "--run_dir run")[0] == 0
    shutil.rmtree("maps")
    own = in_own_terms(clinic(1)).drop(columns="outcome")
    expected = fb.Predictor("run", "east").probabilities(clinic(1))
    for client, rows in [("north", own), (None, own.assign(client="north"))]:
        assert fb.Predictor("run", client).probabilities(rows) == pytest.approx(expected, abs=1e-5)
    fb.Predictor("run")(clinic(1))
    assert "is read with no mapping" in caplog.text
    assert cli("fit --run_dir run")[0] == 0
    assert cli("audit run --output audit.csv")[0] == 0

    # The verdict finds its row after the file is sorted, and the scale is corrected.
    audit = pd.read_csv("audit.csv")
    verdict = audit[audit.client == "north"][:1].assign(corrected="drop")
    verdict.to_csv("review.csv", index=False)
    in_own_terms(clinic(1))[::-1].to_csv("clinics/north.csv", index=False)
    write_mapping("north.yaml", NORTH[0].replace("40", "38.67"), *NORTH[1:])
    data = fb.FederatedData("clinics", mapping="north.yaml", corrections="review.csv")
    assert load(data, 0).dropped == [80 + 159 - verdict.row.item()]


@pytest.mark.slow
def test_an_export_says_that_it_applies_no_mapping(caplog):
    pytest.importorskip("onnxruntime")
    write_clinics(east=None, north=lambda rows: rows.assign(chol=rows.chol / 10))
    data = fb.FederatedData("clinics", mapping=write_mapping("north.yaml", "chol: {scale: 10}"))
    fb.export(fit(fb.FedAvg(fb.Plan(rounds=1)), data), "model.onnx")
    assert "applies no --data.mapping" in caplog.text
