"""`serve` and `join` use secure sums, unless every party says otherwise."""

from pathlib import Path

import pytest

from fedbeat.cli.sites import with_secure_default


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ("{}", "", "true"),
        ("trainer: {privacy: null}", "--trainer.privacy.epsilon 3", "true"),
        ("trainer: {privacy: {epsilon: 3}}", "", "true"),
        ("trainer: {privacy: {secure: false}}", "", "false"),
        ("trainer: {privacy: {secure: false}}", "--trainer.privacy.secure true", "true"),
        ("{}", "--trainer.privacy.secure=false", "false"),
        ("{}", '--trainer.privacy {"secure":false}', "false"),
        ("{}", "--trainer.privacy null", "true"),
    ],
)
def test_only_a_stated_false_turns_secure_sums_off(config, flags, expected):
    Path("c.yaml").write_text(config)
    *_, flag, value = with_secure_default(["--config", "c.yaml", *flags.split()])
    assert (flag, value) == ("--trainer.privacy.secure", expected)
