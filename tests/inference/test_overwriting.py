"""A command replaces only its own unchanged output."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch

import fedbeat as fb
from fedbeat.encoders.frozen import frozen_encoder
from fedbeat.files import write_text
from fedbeat.overwriting import Outputs
from fedbeat.runs.compatibility import require_same_run
from fedbeat.runs.folder import RunFolder
from fedbeat.sites.site_folder import SiteFolder
from tests.own import write_patients
from tests.pretrained import bert
from tests.runs import ROOT, contents, fit

PLAN = fb.Plan(rounds=1, max_steps=1)
# Each command, the files that it writes, and where its work begins.
COMMANDS = {
    "predict r --input d.csv": (["predictions.csv"], "fedbeat.Predictor"),
    "audit r": (["audit.csv"], "fedbeat.cli.audit_output.audit"),
    "audit r --output review.html": (["review.html"], "fedbeat.cli.audit_output.audit"),
    "report r": (["report.html"], "fedbeat.cli.report.gather"),
    "export r": (["model.json", "model.onnx"], "fedbeat.inference.export.load_serving_network"),
}


@pytest.fixture
def run():
    write_patients("d.csv", count=60)
    return fit(fb.FedAvg(PLAN), fb.FederatedData("d.csv"), "MLP", run_dir="r")


def edit(name):
    Path(name).write_bytes(Path(name).read_bytes() + b" ")


@pytest.mark.parametrize(
    "command", [pytest.param(c, marks=[pytest.mark.slow] * ("export" in c)) for c in COMMANDS]
)
def test_a_command_repeats_but_keeps_an_edited_file_until_told(run, cli, monkeypatch, command):
    (names, work), before = COMMANDS[command], set(Path().iterdir())
    assert cli(command)[0] == cli(command)[0] == 0
    assert set(Path().iterdir()) - before - {Path(".cache")} == set(map(Path, names))
    for name in names:
        original = Path(name).read_bytes()
        edit(name)
        files = contents(".")
        with monkeypatch.context() as patch:
            patch.setattr(work, None)
            status, _, error = cli(command)
        assert status == 2 and f"{name} exists" in error and "--overwrite" in error
        assert contents(".") == files
        Path(name).write_bytes(original)
    Path(names[0]).write_text("notes")
    assert cli(command, "--overwrite")[0] == 0 and Path(names[0]).read_bytes() != b"notes"


@pytest.mark.parametrize("seed", range(5))
def test_a_file_is_replaced_only_if_that_command_wrote_it_last(seed):
    draw, writers = random.Random(seed), {}
    for step in range(40):
        path, writer = Path(draw.choice("ab")), draw.choice(["predict", "audit", "user"])
        overwrite = draw.random() < 0.3
        if writer == "user":
            path.write_text(str(step))
        elif overwrite or writers.get(path, writer) == writer:
            with Outputs(writer, overwrite).replacing(path):
                write_text(path, str(step))
        else:
            with pytest.raises(fb.UserError, match="--overwrite"):
                Outputs(writer).require_replaceable(path)
            continue
        writers[path] = writer


def test_one_commands_output_is_not_anothers_to_replace(run, cli):
    assert cli("audit r")[0] == cli("audit r --output review.html")[0] == 0
    assert cli("predict r --input d.csv --output audit.csv")[0] == 2
    assert cli("report r --output review.html")[0] == 2


def test_a_file_that_is_saved_during_the_work_is_kept(run, cli, monkeypatch):
    def predict_while_the_user_saves(*_):
        Path("predictions.csv").write_text("notes")
        return [{"label": "yes"}]

    monkeypatch.setattr(fb.Predictor, "__call__", predict_while_the_user_saves)
    assert cli("predict r --input d.csv")[0] == 2
    assert Path("predictions.csv").read_text() == "notes"


def test_without_a_receipt_a_command_still_writes_new_files_and_refuses_others(run, cli):
    command = "predict r --input d.csv"
    assert cli(command)[0] == 0
    Path("predictions.csv").rename("moved.csv")
    assert cli(command, "--output moved.csv")[0] == 2
    shutil.rmtree(".cache")
    Path(".cache").write_text("")  # Unlike a mode, this keeps root from writing there too.
    assert [cli(command, *flags)[0] for flags in ([], [], ["--overwrite"])] == [0, 2, 0]


def test_inputs_and_the_run_are_kept_even_with_overwrite(run, cli):
    shutil.copy("d.csv", "new.csv")
    os.link("d.csv", "alias.csv")
    Path("folder.csv").mkdir()
    write_text(Path("r/privacy/sent.csv"), "time")
    files = contents(".")
    for name in ("d", "new", "alias", "folder", "r/metrics", "r/privacy/sent"):
        assert cli(f"predict r --input new.csv --output {name}.csv --overwrite")[0] == 2, name
    assert cli("export r --output r/summary.onnx --overwrite")[0] == 2
    with pytest.raises(fb.UserError, match=r"must end in \.html"):
        fb.report(run, output="d.csv", overwrite=True)
    assert contents(".") == files


def test_the_python_functions_keep_a_users_file(run):
    writers = {
        "study.json": lambda **options: fb.export(run, "study.onnx", **options),
        "lines.csv": lambda **options: fb.audit(run).write("lines.csv", **options),
        "review.html": lambda **options: fb.audit(run).write_page("review.html", **options),
        "page.html": lambda **options: fb.report(run, output="page.html", **options),
    }
    for name, write in writers.items():
        Path(name).write_text("notes")
        files = contents(".")
        with pytest.raises(fb.UserError, match=f"{name} exists"):
            write()
        assert contents(".") == files
    writers["page.html"](overwrite=True)
    assert Path("page.html").read_text("utf-8") != "notes"


@pytest.mark.slow
def test_an_export_keeps_a_users_tokenizer_and_holds_no_local_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    data = fb.FederatedData(bert(), encoder=str(tmp_path / "model"), clients=1)
    run = fit(fb.FedAvg(PLAN), data)
    Path("out.tokenizer.json").write_text("notes")
    with pytest.raises(fb.UserError, match=r"out\.tokenizer\.json exists"):
        fb.export(run, "out.onnx")
    fb.export(run, "out.onnx", overwrite=True)
    frozen_encoder.cache_clear()
    for name in ("out.onnx", "out.json", "out.tokenizer.json"):
        for folder in (tmp_path, ROOT, sys.prefix, Path(torch.__file__).parent):
            assert os.fsencode(folder) not in Path(name).read_bytes(), (name, folder)


def compare(run_dir, **options):
    data = fb.FederatedData("d.csv", test="d.csv")
    return fb.compare([fb.FedAvg(PLAN)], data, run_dir=run_dir, seeds=[1], workers=1, **options)


def test_a_comparison_keeps_edited_tables_and_plots_and_may_be_moved(monkeypatch):
    monkeypatch.setattr("fedbeat.reports.sections.render_figure", lambda plot, kind: kind.encode())
    write_patients("d.csv", count=60)
    for name in ("table.csv", "runs.csv", "comparison.json", "plots/time-and-bytes.png"):
        write_text(Path("mine", name), "notes")
        with pytest.raises(fb.UserError, match=name):
            compare("mine")
        assert contents("mine") == {Path("mine", name): b"notes"}
        Path("mine", name).unlink()
    write_text(Path("mine/plots/figure-1.png"), "notes")
    compare("mine")
    Path("mine").rename("moved")
    compare("moved")
    edit("moved/table.tex")
    with pytest.raises(fb.UserError, match=r"table\.tex exists"):
        compare("moved")
    compare("moved", overwrite=True)
    assert Path("moved/plots/figure-1.png").read_text() == "notes"

    manifest = json.loads(Path("moved/comparison.json").read_text())
    Path("moved/comparison.json").write_text(json.dumps({**manifest, "format_version": 2}))
    Path("moved/table.md").write_text("notes")
    compare("moved")
    assert Path("moved/earlier-tables/table.md").read_text() == "notes"


def test_the_demo_keeps_a_users_page(cli):
    write_text(Path("runs/demo/report.html"), "notes")
    assert cli("demo")[0] == 2 and list(contents("runs").values()) == [b"notes"]


@pytest.mark.parametrize(
    "name", ["metrics.csv", "summary.json", "data.json", "verdicts.json", "config.given.yaml"]
)
def test_a_new_run_folder_that_holds_a_users_file_is_refused(name):
    write_patients("d.csv", count=60)
    write_text(Path("mine", name), "notes")
    with pytest.raises(fb.UserError):
        fit(fb.FedAvg(PLAN), fb.FederatedData("d.csv"), run_dir="mine")
    with pytest.raises(fb.UserError):
        SiteFolder(Path("mine"), "north")
    assert Path("mine", name).read_text() == "notes" and not Path("mine/site.json").exists()


def test_a_coordinator_keeps_a_users_list_of_sites():
    write_text(Path("mine/sites.json"), '["north", "south"]')
    with pytest.raises(fb.UserError, match="not written by fedbeat"):
        require_same_run(RunFolder(Path("mine"), {}, {"role": "coordinator"}, []))
