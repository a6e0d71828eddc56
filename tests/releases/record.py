"""Record what the installed fedbeat stores and offers, for later releases to be tested against.

    python -m tests.releases.record

It writes `<version>.tar.xz`, with run folders on made-up data.
"""

import csv
import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import fedbeat as fb
from fedbeat.cli.main import main
from tests.own import read_rows, write_patients, write_reviews, write_rows

HERE = Path(__file__).parent.absolute()
TABLE = "--data.source patients.csv"
ONE_THREAD = "--trainer.devices 1 --trainer.threads 1"
PLANS = {
    "JointTransition": ("warmup", "joint"),
    "FedBeat": ("warmup", "estimate", "correct"),
    "FedMD": ("public", "private", "collaborate"),
}


def short(method):
    rounds = (f"--method.{plan}.rounds 2" for plan in PLANS[method])
    return " ".join([f"--method {method}", *rounds])


REVIEWS = "--data.source reviews.csv --data.clients 2"
PUBLIC = "--data.public_share 0.25 --network MLP --network.hidden [8]"
STEPS = "--trainer.server_optimizer adam --trainer.compress int8 --network MLP --network.hidden [8]"
DECLARED = '--data.classes ["=ill","-1"] --data.categorical [ward]'
# By run folder: the flags of `fit`, and the input to predict.
RUNS = {
    "table": (TABLE, "new.csv"),
    "text": (f"{REVIEWS} {short('JointTransition')}", "reviews.csv"),
    "image": (f"--data.source photos {short('FedBeat')} --method.ensemble 2", "photos"),
    "fedmd": (f"{TABLE} {PUBLIC} {short('FedMD')}", "patients.csv"),
    "stopped": (f"{TABLE} --data.test patients.csv", "new.csv"),
    "terms": (REVIEWS, "reviews.csv"),
    "trees": (f"{TABLE} --method BoostedTrees", "new.csv"),
    "steps": (f"{TABLE} {short('JointTransition')} {STEPS}", "new.csv"),
    "secure": (f"{TABLE} {short('JointTransition')} --trainer.privacy.secure true", "new.csv"),
    "epsilon": (f"{TABLE} {DECLARED} --trainer.privacy.epsilon 8", "new.csv"),
}
# After how many rounds these are stopped. Each is then in the middle of a stage.
STOPPED = {"stopped": 3, "trees": 1, "steps": 1, "secure": 1}
SITES = ("north", "south", "east")
COMPARISON = """
data: {source: patients.csv, test_share: 0.2}
network: {class_path: MLP, init_args: {hidden: []}}
methods:
  FedAvg: {method: FedAvg, method.train.rounds: 2}
  GCE: {method: GCE, method.train.rounds: 2}
seeds: [1, 2]
"""


class Stop:
    """A callback that presses Ctrl-C after so many rounds."""

    def __init__(self, after: int):
        self.left = after

    def on_round_end(self, row):
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


def stop(after):
    callback = {"class_path": "tests.releases.record.Stop", "init_args": {"after": after}}
    return f"--trainer.callbacks {json.dumps(callback, separators=',:')}"


def run(line, status=0):
    try:
        main(line.split())
    except SystemExit as exit:
        assert exit.code == status, line


def write_data():
    write_patients("patients.csv", count=120)
    rows = read_rows("patients.csv")
    for site in SITES:
        write_rows(f"{site}.csv", [row for row in rows if row["client"] == site])
    write_rows("new.csv", [{"dose": dose, "age": "", "ward": "A"} for dose in range(90, 150, 5)])
    write_reviews("reviews.csv", count=30)
    random = np.random.default_rng(0)
    for number in range(40):
        name, level = (("dark", 0), ("light", 150))[number % 2]
        path = Path("photos", SITES[number % 4 // 2], name, f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(level, level + 100, (4, 4), dtype=np.uint8)).save(path)


def federation(prefix, *flags, status=0):
    """Run a coordinator to its end, and its sites for as long."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = f"--address 127.0.0.1:{probe.getsockname()[1]} --trainer.threads 1"
    lines = [
        f"serve --sites 3 --run_dir {prefix}coordinator {' '.join(flags)}",
        *(f"join --data.source {name}.csv --run_dir {prefix}{name}" for name in SITES),
    ]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    coordinator, *sites = (
        subprocess.Popen(
            [sys.executable, "-m", "fedbeat", *f"{each} {shared}".split()], env=environment
        )
        for each in lines
    )
    try:
        assert coordinator.wait(600) == status
        assert status or not any(each.wait(60) for each in sites)
    finally:
        for each in (coordinator, *sites):
            each.kill()
            each.wait()


def predictions(run_dir, inputs, client=None):
    return fb.Predictor(run_dir, client).probabilities(inputs).round(6).tolist()


def columns(path):
    with Path(path).open(newline="") as file:
        return next(csv.reader(file))


def record_runs():
    """Write the folders. Returns what each predicts, once it is finished."""
    expected = {}
    for name, (flags, inputs) in RUNS.items():
        stopping = stop(STOPPED[name]) if name in STOPPED else ""
        run(f"fit {flags} {ONE_THREAD} {stopping} --run_dir {name}", status=130)
        assert fb.Run(name).summary["finished"] != (name in STOPPED), name
        shutil.copytree(name, "scratch")
        run(f"fit {ONE_THREAD} --run_dir scratch")
        expected[name] = {"flags": flags, "input": inputs, "gives": predictions("scratch", inputs)}
        shutil.rmtree("scratch")
    shutil.copytree("table", "adapted")
    run("adapt adapted")
    expected["adapted"] = {"input": "new.csv", "gives": predictions("adapted", "new.csv", "north")}
    federation("")
    federation("stopped-", stop(3), status=130)
    expected["north"] = {"input": "new.csv", "gives": predictions("north", "new.csv")}
    return expected


def record_outputs():
    """A comparison and a reviewed audit. Returns the columns of every table that is written."""
    Path("comparison.yaml").write_text(COMPARISON)
    run("compare --config comparison.yaml --run_dir comparison --workers 1")
    run("predict table --input patients.csv --output predictions.csv")
    run("audit table --output audit.csv")
    rows = read_rows("audit.csv")
    for row in rows[:5]:
        row["corrected"] = row["suggested"]
    rows[5]["corrected"] = "drop"
    write_rows("reviewed.csv", rows)
    tables = ("predictions", "audit", "table/metrics", "comparison/table", "comparison/runs")
    return {name: columns(f"{name}.csv") for name in tables}


def pack(archive):
    """With paths relative to the archive, and nothing that names this machine or its user."""
    for path in [*Path().rglob("*.yaml"), *Path().rglob("*.json")]:
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(Path().iterdir()):
            tar.add(
                path, filter=lambda info: info.replace(uid=0, gid=0, uname="", gname="", deep=False)
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_data()
        recorded = {"runs": record_runs(), "columns": record_outputs()}
        Path("expected.json").write_text(json.dumps(recorded))
        pack(HERE / f"{fb.__version__}.tar.xz")
        os.chdir(HERE)
