from benchmarks.measuring import Setup, measure
from benchmarks.workloads import Workload
from tests.runs import ROOT


def test_the_bare_loop_and_fedbeat_learn_alike(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    workload = Workload("SmallCNN", clients=4, samples=300, cohort=4, rounds=8, source="digits")
    workload.write(tmp_path)
    for loop in ("bare", "ours"):
        assert measure(Setup(loop, 1), workload, tmp_path).accuracy > 0.9
