import os
import signal

import numpy as np
import pytest
import torch

torch.set_num_threads(1)
# A shell's background job ignores Ctrl-C, and the commands that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

EXCUSED_SKIPS = ("needs a GPU", "needs a download")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))


def _fail_if_skipped_in_ci(report):
    """CI installs all that tests need, so a skip there would hide a missing program."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if not reason.endswith(EXCUSED_SKIPS):
            report.outcome, report.longrepr = "failed", f"CI must run this test. {reason}"
    return report


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """No test sees the user's home, W&B login or working directory, or another's random state."""
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("COLUMNS", "120")
    for name in ("WANDB_API_KEY", "WANDB_MODE", "PL_GLOBAL_SEED", "NETRC"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def sites(tmp_path):
    """Noisy digits held by four clients of unequal size, and a test file."""
    from fedbeat.data.readers.dispatch import read

    train, test = read("digits"), read("digits", part="test")
    client = np.repeat(["north", "south", "east", "west"], [150, 90, 41, 9])
    np.savez(tmp_path / "sites.npz", x=train.x[:290], y=train.y[:290], client=client)
    np.savez(tmp_path / "test.npz", x=test.x, y=test.y)
    return {"source": str(tmp_path / "sites.npz"), "test": str(tmp_path / "test.npz")}


@pytest.fixture
def cli(capsys):
    """Run the command in this process. Returns its exit status, output and error output."""
    from fedbeat.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        try:
            main([part for each in arguments for part in str(each).split(" ")])
            status = 0
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run
