import json
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from tests.runs import ROOT

NOTEBOOKS = [pytest.param(path, id=path.stem) for path in sorted(ROOT.glob("notebooks/*.ipynb"))]


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS)
def test_a_notebook_runs_and_shows_a_picture(path, tmp_path, monkeypatch):
    kernel = tmp_path / "jupyter/kernels/this"
    kernel.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "this"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    # Two cores in one notebook, so that its own classes have to reach other processes.
    monkeypatch.setenv("OMP_NUM_THREADS", "2" if "new-method" in path.name else "1")
    notebook = NotebookClient(nbformat.read(path, 4), timeout=400, kernel_name="this").execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any("failed" in str(output.get("text", "")) for output in outputs)
