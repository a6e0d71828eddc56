import json
from pathlib import Path

import fedbeat as fb
from fedbeat.reports.dashboard import build_workspace
from tests import wandb_records

COMPARISON = """
data: {source: digits, clients: 2, samples_per_client: 60, public_share: 0.1, noise: Symmetric}
network: MLP
trainer.logger: {class_path: WandbLogger, init_args: {log_model: true}}
methods:
  Ours:
    method: FedBeat
    method.threshold: 0
    method.warmup: &once {rounds: 1}
    method.estimate: *once
    method.correct: *once
  FedMD: {method: FedMD, method.public: *once, method.private: *once, method.collaborate: *once}
settings: {noisy: }
seeds: [7]
"""


def test_every_panel_refers_to_a_key_that_a_real_offline_run_logged(cli):
    Path("trial.yaml").write_text(COMPARISON)
    status, _, error = cli("compare --config trial.yaml --workers 1")
    assert status == 0, error
    ours, fedmd = (entry.path for entry in fb.Comparison.open("runs/trial").entries)
    logged = set().union(*map(wandb_records.keys, (ours, fedmd, "runs/trial")))

    space = build_workspace("someone", "fedbeat", "trial")
    panels = [panel for section in space.sections for panel in section.panels]
    assert len(panels) > 10
    for panel in panels:
        named = [getattr(panel, a, None) for a in ("x", "y", "metrics", "media_keys", "table_name")]
        keys = {k for each in filter(None, named) for k in ([each] if type(each) is str else each)}
        assert keys
        assert keys <= logged
    assert "trial" in space._to_model().model_dump_json()

    records = list(wandb_records.records(ours))
    opened = next(each.run for each in records if each.HasField("run"))
    config = {item.key: json.loads(item.value_json) for item in opened.config.update}
    assert [config[each.name] for each in space.runset_settings.groupby] == ["noisy", "Ours"]
    assert (opened.run_group, config["seed"]) == ("trial", 7)
    models = [each.artifact.name for each in records if each.artifact.type == "model"]
    assert [name.split("-")[1] for name in models] == ["warmup", "extract", "estimate", "correct"]


def test_without_a_login_the_command_says_what_to_do(cli):
    status, _, error = cli("dashboard")
    assert (status, "wandb login" in error) == (2, True)
