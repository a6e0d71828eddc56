from pathlib import Path

import pytest

import fedbeat as fb
from fedbeat.cli.comparison_file import ComparisonFile
from fedbeat.reports.plots.sweep import find_sweeps, sweep_plot

DATA = (
    "data: {source: digits, clients: 2, samples_per_client: 40, noise: Symmetric}\nnetwork: MLP\n"
)


def test_a_file_gives_methods_by_settings_by_seeds_and_names_the_run_that_failed(cli):
    Path("mine.yaml").write_text(
        DATA
        + """
methods:
  FedAvg: {method: FedAvg, method.train: {rounds: 1}}
  Strict: {method: FedBeat, method.threshold: 1, method.warmup.rounds: 1}
grid: {data.noise.rate: [0.1, 0.4]}
seeds: [1, 2]
"""
    )
    status, table, log = cli("compare --config mine.yaml --workers 1 --data.holdout 0.2")
    assert status == 1
    assert "Strict, rate 0.4, seed 2: failed. No client extracted" in log
    comparison = fb.Comparison.open("runs/mine")
    assert f"{100 * comparison.scores('rate 0.4')['FedAvg'].value.mean:.1f} ±" in table
    data = fb.Run("runs/mine/rate-0.4/fedavg/seed-2").config["data"]
    assert (data["noise"]["init_args"]["rate"], data["holdout"]) == (0.4, 0.2)
    assert {"table.csv", "table.md", "table.tex", "runs.csv"} <= {
        path.name for path in Path("runs/mine").iterdir()
    }


def test_a_file_extends_another_whose_paths_stay_its_own():
    Path("base").mkdir()
    Path("base/run.yaml").write_text(DATA)
    Path("base/all.yaml").write_text("config: run.yaml\nmethods: [FedAvg]\nseeds: [5]")
    Path("more.yaml").write_text("extends: base/all.yaml\nmethods: [GCE]")
    file = ComparisonFile.read(Path("more.yaml"))
    expected = [f"--config={Path('base/run.yaml').absolute()}", "--method=GCE"]
    assert (file.flags, file.seeds) == ({("GCE", ""): expected}, [5])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("methods: [FedAvg]\nseed: [1]", "Unknown key `seed`"),
        ("methods: {A: {metod: FedAvg}}", "Unknown key `metod`"),
        ("methods: {A: {method: FedAvg}, B: {method.thresold: 1}}", "thresold"),
        ("methods: [FedAvg, Fedbet]", "Fedbet: --method takes"),
        ("seeds: [1]", "no `methods`"),
        ("methods: []", "`methods` is empty"),
        ("methods: [FedAvg]\nsettings:", "`settings` is empty"),
        ("methods: [FedAvg]\nseeds: []", "`seeds` is empty"),
        ("methods: [FedAvg]\nseeds: 3", "must be a list"),
        ("methods: [FedAvg]\nseeds: [1, 1]", "twice"),
        ("methods: [FedAvg]\ngrid: {data.clients: []}", "data.clients` is empty"),
        ("methods: [FedAvg]\ngrid: {data.clients: [2, 2]}", "twice"),
        ("methods: [FedAvg]\ngrid: {method.q: [0.5]}", "no method has the grid's option"),
        ("methods: [FedAvg]\nfigures: [warmup/loss]", "no method runs"),
        ("methods: [FedAvg]\ntrainer: {devices: 2}", "one device"),
        ("methods: [FedAvg]\nextends: mine.yaml", "extends itself"),
        ("methods: [FedAvg, FedMD]", "FedMD, seed 1: FedMD needs public data"),
        ("methods:\n  A: {method: GCE}\n  A: {method: SCE}", "Line 5 repeats the key A"),
        ("methods: {a b: {method: GCE}, A-B: {method: SCE}}", "too alike"),
        ("methods: {A: {method: GCE}, B: {data.clients: 3}}", "not see the same data"),
        ("methods: [FedAvg", "mine.yaml"),
    ],
)
def test_a_faulty_file_is_refused_before_any_run_starts(cli, content, message):
    Path("mine.yaml").write_text(DATA + content)
    status, _, error = cli("compare --config mine.yaml")
    assert status == 2
    assert message in error
    assert not Path("runs").exists()


OWN_ROWS = """
data: {source: digits, clients: 2, samples_per_client: 40, client_test_share: 0.2}
network: MLP
methods:
  mean: {method: FedAvg, method.train.rounds: 1}
  median: {method: FedAvg, method.train.rounds: 1, trainer.merge: median}
  alone: {method: Local, method.train.rounds: 1}
seeds: [1]
figures: [client_accuracy, test_accuracy]
"""


def test_methods_may_differ_in_the_trainer_and_each_score_names_its_rows(cli):
    Path("rows.yaml").write_text(OWN_ROWS)
    status, _, error = cli("compare --config rows.yaml --workers 1")
    assert status == 0, error
    tables = Path("runs/rows/table.md").read_text()
    assert "on each client's own rows" in tables and "on all test rows" in tables
    axes = fb.plots.curves("runs/rows").axes[0]
    assert "own rows" in axes.get_ylabel()
    alone = fb.Comparison.open("runs/rows").scores()["alone"].value.mean
    assert axes.lines[-1].get_ydata()[-1] == pytest.approx(100 * alone)


@pytest.mark.slow
def test_a_grid_over_one_methods_option_leaves_baselines_alone_and_is_one_curve(cli):
    methods = "methods: {FedAvg: {method: FedAvg}, $q$-loss: {method: GCE}}\nseeds: [1]\n"
    Path("mine.yaml").write_text(DATA + methods + "grid: {method.q: [0.9, 0.3]}")
    assert cli("compare --config mine.yaml --workers 1 --method.train.rounds 1")[0] == 0
    assert fb.Run("runs/mine/q-0.3/q-loss/seed-1").config["method"]["init_args"]["q"] == 0.3
    comparison = fb.Comparison.open("runs/mine")
    ((name, settings),) = find_sweeps(comparison).items()
    plot = sweep_plot(comparison, name, settings)
    curve = plot.axes[0].containers[1].lines[0].get_xydata().tolist()
    assert curve == [
        [q, 100 * comparison.scores(f"q {q}")["$q$-loss"].value.mean] for q in (0.3, 0.9)
    ]
    assert plot.legends[0].get_texts()[1].get_parse_math()
    for kind, start in (("pdf", b"%PDF"), ("png", b"\x89PNG")):
        assert Path(f"runs/mine/plots/across-the-settings-q.{kind}").read_bytes()[:4] == start
