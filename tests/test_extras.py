import re
import shlex
import sys
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

import fedbeat as fb
from fedbeat.encoders import ImageEncoder
from fedbeat.extras import install_command
from tests.pretrained import resnet
from tests.runs import ROOT


@pytest.mark.parametrize("extra", ["dashboard", "encoders", "onnx", "sites", "stats"])
def test_the_command_installs_the_packages_of_the_extra(extra):
    pip, install, *packages = shlex.split(install_command(extra))
    assert (pip, install) == ("pip", "install")
    optional = [each for each in map(Requirement, requires("fedbeat")) if each.marker]
    wanted = [each for each in optional if each.marker.evaluate({"extra": extra})]
    assert packages and packages == [f"{each.name}{each.specifier}" for each in wanted]


def test_a_missing_package_is_named_with_the_command(monkeypatch):
    resnet()
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(fb.UserError, match=r'needs timm: pip install .*"timm>=.*" "transformers>='):
        ImageEncoder("model")


def test_no_text_tells_users_to_install_fedbeat_from_an_index():
    """No index has it, so pip would fail, or would install a stranger's package of that name."""
    patterns = ("*.md", "docs/**/*.md", "notebooks/*.ipynb", "fedbeat/**/*.py", "configs/**/*.yaml")
    by_name = re.compile(r"fedbeat\[|pip install (-\S+ )*['\"]?fedbeat\b")
    files = (path for pattern in patterns for path in ROOT.glob(pattern))
    assert [path for path in files if by_name.search(path.read_text("utf-8"))] == []
