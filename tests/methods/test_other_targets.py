"""Networks, FedMD, updates and `adapt` for a number, a time to an event and several labels."""

from dataclasses import dataclass
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedbeat as fb
from fedbeat.federation.warm_start import WarmStart
from fedbeat.inference.adapting.terminal import print_choices
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.inference.update_comparison import compare_models
from tests.runs import Wiretap, assert_same_weights, fit, killed

KINDS = ("number", "survival", "labels")
PLAN = fb.Plan(rounds=2, batch_size=64, optimizer="Adam", lr=0.03)
SMALL = fb.Blueprint(fb.MLP, hidden=[4])


def table(kind, rows=200, seed=0, south_shift=0.0, tags=("high", "left")):
    """Return two clients' rows, whose outcome follows 2a − b, plus a shift at the second client."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 2)).round(2), columns=["a", "b"])
    frame["client"] = np.resize(["north", "south"], rows)
    signal = 2 * frame.a - frame.b + south_shift * (frame.client == "south")
    if kind == "number":
        return frame.assign(label=(50 + signal + random.normal(size=rows)).round(2))
    if kind == "survival":
        time = random.exponential(20 * np.exp(-signal / 2))
        return frame.assign(time=time.clip(0.1, 40).round(1), event=(time < 40).astype(int))
    has_tag = pd.DataFrame({"high": signal > 0, "left": frame.b < 0, "far": frame.a.abs() > 1})
    return frame.assign(
        label=["|".join(t for t in tags if row[t]) for _, row in has_tag.iterrows()]
    )


def data_of(kind, frame=None, name="rows.csv", **options):
    (table(kind) if frame is None else frame).to_csv(name, index=False)
    return fb.FederatedData(name, target=kind, **{"holdout": 0.3, **options})


def small_fedmd(**options):
    wider = fb.Blueprint(fb.MLP, hidden=[6])
    participants = [fb.Participant(SMALL), fb.Participant(wider)]
    return fb.FedMD(participants, PLAN, PLAN, PLAN, **options)


def test_a_stock_trainer_fits_the_module_by_the_targets_loss():
    x = torch.linspace(-1, 1, 16)[:, None]
    tags = torch.cat([x > 0, x < 0], 1).float()
    outcome = {"kind": "labels", "names": ["right", "left"]}
    module = fb.Supervised(nn.Linear(1, 2), fb.Blueprint(torch.optim.SGD, lr=1), outcome=outcome)
    loader = DataLoader(TensorDataset(x, tags), batch_size=16)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(max_epochs=15, accelerator="cpu", **quiet)
    trainer.fit(module, loader, loader)
    loss = nn.functional.binary_cross_entropy_with_logits(module(x), tags, reduction="sum") / 16
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(loss.item(), rel=1e-5)
    assert loss < np.log(2)


@pytest.mark.parametrize("kind", KINDS)
def test_fedavg_keeps_the_round_of_least_held_out_loss_and_its_checkpoint_loads(kind):
    plan = fb.Plan(rounds=3, batch_size=64, optimizer="Adam", lr=0.5)
    run = fit(fb.FedAvg(plan, keep_best=True), data_of(kind), SMALL)
    rounds = [row for row in run.metrics if row["stage"] == "train"]
    best = min(rounds, key=lambda row: row["holdout_loss"])
    assert run.summary["stages"]["train"]["chosen_round"] == best["round"]
    module = fb.Supervised.load_from_checkpoint(run.checkpoint("train"), weights_only=True)
    model, x = TrainedModel(run), torch.randn(3, 2)
    assert torch.equal(module(x), model.network()(x))
    assert model.target.kind == kind and model.target != model.description.target


@dataclass(frozen=True)
class Mine(fb.Method):
    def stages(self, description, network):
        raise AssertionError("It is refused before this.")


@pytest.mark.parametrize("method", [fb.FedBeat(), fb.GCE(), fb.Calibrated(), Mine()], ids=type)
def test_a_method_that_needs_classes_is_refused_before_anything_is_written(method):
    with pytest.raises(fb.UserError, match=r"needs one class for each row.*--method Auto"):
        fit(method, data_of("number"), run_dir="run")
    assert not Path("run").exists()


def test_fedmd_refuses_the_options_that_are_for_classes():
    with pytest.raises(fb.UserError, match=r"--method.correct, --method.criterion would need"):
        fit(small_fedmd(correct=True, criterion="kl"), data_of("number", public_share=0.3))


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "number")) for kind in KINDS]
)
def test_fedmds_consensus_is_the_mean_output_and_each_client_calibrates_its_own(kind):
    wiretap = Wiretap()
    run = fit(small_fedmd(), data_of(kind, public_share=0.3), callbacks=[wiretap])
    votes = [reply.tensors["logits"] for _, _, reply in wiretap.of("collaborate", "score")[:2]]
    _, sent, _ = wiretap.of("collaborate", "learn")[0]
    torch.testing.assert_close(sent.tensors["consensus"], (votes[0] + votes[1]) / 2)
    model = TrainedModel(run)
    assert model.target_for("north") != model.target_for("south")


def test_fedmd_takes_more_steps_on_few_public_rows_unless_told_otherwise():
    run = fit(fb.FedAvg(PLAN), data_of("number", public_share=0.3), SMALL)
    description = TrainedModel(run).description
    public, _, collaborate, control, _ = fb.FedMD().stages(description, SMALL)
    for stage in (public, collaborate, control):
        assert stage.plan.epochs_for(description) == 10  # The most: a pass is two steps.
    assert fb.FedMD(collaborate=PLAN).stages(description, SMALL)[2].plan == PLAN


def test_predicting_warns_of_intervals_that_too_few_held_out_rows_leave_infinite(caplog):
    run = fit(fb.Local(PLAN), data_of("number", holdout=0.03), SMALL)
    assert fb.Predictor(run, "north")([{"a": 0, "b": 1}])[0]["high"] == np.inf
    assert "1 of the intervals are infinite" in caplog.text


def test_an_update_matches_tags_by_name_and_refuses_another_target():
    old = fit(fb.FedAvg(PLAN), data_of("labels"), SMALL, run_dir="old")
    more_tags = data_of("labels", table("labels", tags=("far", "high", "left")), "new.csv")
    new = TrainedModel(fit(fb.FedAvg(PLAN), more_tags, SMALL, init_from="old"))
    assert list(new.description.classes) == ["far", "high", "left"]
    fresh = {
        name: weight * 0 for name, weight in new.read_checkpoint("train")["state_dict"].items()
    }
    start = WarmStart(old).weights_for(fresh, new.description)["network.head.weight"]
    earlier = TrainedModel(old).network().head.weight
    assert torch.equal(start[1:], earlier) and not start[0].any()

    with pytest.raises(fb.UserError, match=r"Give --data.target labels, or leave out --init_from"):
        fit(fb.Auto(), data_of("number", name="number.csv"), init_from="old", run_dir="refused")
    assert not Path("refused").exists()


@pytest.mark.slow
def test_an_update_is_compared_in_the_users_units_though_the_scale_has_changed():
    frame = table("number", 400, south_shift=6)
    plan = fb.Plan(rounds=6, optimizer="Adam", lr=0.03)
    flat = frame[:200].assign(label=frame.label[:200] / 10)
    old = fit(fb.FedAvg(plan), data_of("number", flat), SMALL, run_dir="old")
    new = fit(fb.FedAvg(plan), data_of("number", frame, "new.csv"), SMALL, init_from="old")
    update = compare_models(TrainedModel(new), TrainedModel(old))
    assert (update.metric, update.verdict) == ("rmse", "better")
    assert update.old == pytest.approx(0.9 * 53, rel=0.05)  # It predicts a tenth of about 53.
    assert update.new == pytest.approx(new.figure("holdout_rmse"), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "method", "stage", "task"),
    [
        ("survival", fb.FedAvg(PLAN), "train", "train"),
        ("number", small_fedmd(), "collaborate", "learn"),
    ],
    ids=["FedAvg", "FedMD"],
)
def test_a_killed_run_goes_on_to_the_same_weights_and_calibration(kind, method, stage, task):
    data = data_of(kind, public_share=0.2)
    whole = fit(method, data, SMALL, run_dir="whole")
    killed(lambda callbacks: fit(method, data, SMALL, callbacks, run_dir="killed"), stage, 2, task)
    resumed = fit(method, data, SMALL, run_dir="killed")
    assert_same_weights("whole", "killed")
    assert TrainedModel(resumed).target_for("north") == TrainedModel(whole).target_for("north")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_adapting_to_a_shifted_client_keeps_its_predictions_calibrated(kind, capsys):
    data = data_of(kind, table(kind, 1000, south_shift=3), holdout=0.1)
    run = fit(fb.Auto(trees=False), data)
    choices = fb.adapt(run)
    assert choices["south"].kept != "joint" and choices["south"].gain["adapted"].low > 0
    print_choices(choices)
    assert "Kept:" in capsys.readouterr().out

    unseen = table(kind, 2000, seed=1, south_shift=3).query("client == 'south'")
    options = {"survival": {"times": [5]}, "labels": {"probabilities": True}}.get(kind, {})
    predicted = pd.DataFrame(fb.Predictor(run, "south")(unseen, **options), unseen.index)
    if kind == "number":
        assert unseen.label.between(predicted.low, predicted.high).mean() == pytest.approx(
            0.9, abs=0.04
        )
        assert (predicted.high - predicted.low).mean() == pytest.approx(2 * 1.645, rel=0.15)
    elif kind == "survival":
        assert predicted.survival_5.mean() == pytest.approx((unseen.time > 5).mean(), abs=0.05)
    else:
        assert predicted.p_high.mean() == pytest.approx(
            unseen.label.str.contains("high").mean(), abs=0.03
        )
