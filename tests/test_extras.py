import shlex
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

import fedbeat as fb
from fedbeat.encoders import ImageEncoder
from fedbeat.extras import install_command
from tests.pretrained import resnet
from tests.runs import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize("extra", ["dashboard", "encoders", "onnx", "sites"])
def test_the_command_installs_the_packages_of_the_extra(extra):
    pip, install, *packages = shlex.split(install_command(extra))
    assert (pip, install) == ("pip", "install")
    assert set(map(Requirement, packages)) == set(map(Requirement, EXTRAS[extra]))


def test_a_missing_package_is_named_with_the_command(monkeypatch):
    resnet()
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(fb.UserError, match=r'needs timm: pip install "timm>=.*" "transformers>='):
        ImageEncoder("model")
