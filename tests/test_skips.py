"""In CI, only a test that needs a GPU or a download may skip."""

import re
from pathlib import Path

import pytest

from tests.runs import ROOT, finish, start

TESTS = """
import pytest

@pytest.mark.skipif(True, reason="needs a GPU")
def test_gpu(): ...

def test_download():
    pytest.skip("needs a download")

@pytest.mark.skipif(True, reason="needs Chromium")
def test_marked(): ...

def test_called():
    pytest.skip("needs Squid")
"""


@pytest.mark.slow
def test_other_skips_fail_in_ci(monkeypatch):
    Path("conftest.py").write_text((ROOT / "tests/conftest.py").read_text())
    Path("test_some.py").write_text(TESTS)
    Path("test_module.py").write_text("import pytest; pytest.importorskip('no_such_module')")
    monkeypatch.setenv("CI", "true")
    output = finish(start("--continue-on-collection-errors", program=["-m", "pytest"]), status=1)
    failed = re.findall(r"^(?:FAILED|ERROR) \S*?(\w+)(?:\.py)?(?: |$)", output, re.MULTILINE)
    assert sorted(failed) == ["test_called", "test_marked", "test_module"], output
    assert "2 skipped" in output
