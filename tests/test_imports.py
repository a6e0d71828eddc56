from graphlib import TopologicalSorter

import grimp

import fedbeat as fb
from tests.own import write_patients
from tests.runs import finish, fit, start


def test_no_module_imports_itself_by_any_path():
    """Imports within functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("fedbeat", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_inspect_predict_and_report_on_a_table_wait_for_neither_lightning_nor_torchvision():
    write_patients("own.csv", count=60)
    fit(fb.Auto(trees=False), fb.FederatedData("own.csv"), run_dir="run")
    program = """
import sys, fedbeat.cli.main as cli
cli.main("inspect own.csv --data.ignore [age] --data.noise PairFlip --data.noise.rate 0.1".split())
cli.main("predict run --input own.csv".split())
assert not {"lightning", "torchvision", "matplotlib", "sklearn"} & set(sys.modules)
cli.main("report run".split())
assert not {"lightning", "torchvision", "torchmetrics", "sklearn"} & set(sys.modules)
"""
    assert "Wrote 60 predictions" in finish(start(program=("-c", program)))
