"""`serve` and `join` use secure sums, unless every party says otherwise."""

from pathlib import Path

import pytest

import fedbeat as fb
from fedbeat.cli.sites import with_secure_default
from fedbeat.sites.wire import version
from tests.own import write_patients


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ("{}", "", "true"),
        ("trainer: {privacy: null}", "--trainer.privacy.epsilon 3", "true"),
        ("trainer: {privacy: {epsilon: 3}}", "", "true"),
        ("trainer: {privacy: {secure: false}}", "", "false"),
        ("trainer: {privacy: {secure: false}}", "--trainer.privacy.secure true", "true"),
        ("{}", "--trainer.privacy.secure=false", "false"),
        ("{format_version: 3, trainer: {privacy: {secure: false, epsilon: 3}}}", "", "true"),
        ("{format_version: 2, trainer: {privacy: {secure: false}}}", "", "true"),
        ("{format_version: 3}", "--trainer.privacy.secure false", "false"),
        ("{}", '--trainer.privacy {"secure":false}', "false"),
        ("{}", "--trainer.privacy null", "true"),
    ],
)
def test_only_a_stated_false_turns_secure_sums_off(config, flags, expected):
    Path("c.yaml").write_text(config)
    *_, flag, value = with_secure_default(["--config", "c.yaml", *flags.split()])
    assert (flag, value) == ("--trainer.privacy.secure", expected)


def test_a_run_without_masks_needs_a_sites_word_unless_its_folder_began_that_run(cli, monkeypatch):
    def open_run(site, *_):
        """Stand in for a coordinator that has opted out."""
        hello = {"verb": "hello", "version": version(), "privacy": None, "id": run_id}
        if "mistake" not in site.answer(fb.Message(scalars=hello)).scalars:
            site.answer(fb.Message(scalars={"verb": "describe", "id": run_id}))
        raise site.outcome

    def describe(*_):
        raise fb.UserError("It would send its counts.")

    monkeypatch.setattr("fedbeat.sites.connection.reconnecting.answer_coordinator", open_run)
    monkeypatch.setattr("fedbeat.sites.site_data.SiteData.describe", describe)
    write_patients("d.csv", count=30)
    join, run_id = "join --name east --data.source d.csv --run_dir east", "begun"
    assert "joins with --trainer.privacy.secure false" in cli(join)[2]
    assert "would send" in cli(join, "--trainer.privacy.secure false")[2]

    monkeypatch.setattr(fb.Run, "data", {"run_id": "begun", "description": {}})
    monkeypatch.setattr(fb.Run, "config", {"trainer": {"privacy": None}})
    for name in ("data.json", "config.yaml"):
        Path("east", name).touch()
    assert "would send" in cli(join, "--labels_are_right")[2]
    assert Path("east/privacy/clients/east/labels-are-right").exists()
    assert "takes part only with" in cli(join, "--trainer.privacy.secure true")[2]
    run_id = "another"
    assert "joins with --trainer.privacy.secure false" in cli(join, "--labels_are_right false")[2]
    assert not Path("east/privacy/clients/east/labels-are-right").exists()
