"""The routine: fit, draw rows, check them, and learn from the checks."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedbeat as fb
from fedbeat.data.pipeline import load
from tests.runs import assert_same_weights, fit, small_fedbeat
from tests.sites.federations import NAMES

LINEAR, ONE = fb.Auto(trees=False), {"devices": 1}
OTHER = {"ill": "well", "well": "ill"}


def write_wards(is_wrong, rows=900, path="d.csv", seed=0):
    """Write patients whose class follows from `dose`, and return their true labels."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"dose": random.normal(50, 10, rows).round(1)})
    table["ward"], table["client"] = random.choice(list("ABCD"), rows), np.resize(NAMES, rows)
    true = pd.Series(np.where(table.dose + random.normal(0, 2, rows) > 50, "ill", "well"))
    table["label"] = true.where(~is_wrong(table, random.random(rows)), true.map(OTHER))
    table.to_csv(path, index=False)
    return true.to_numpy()


def mostly_in_ward_a(table, chance):
    return (table.ward == "A") & (chance < 0.8)


def answer(path, true, count=None):
    lines = pd.read_csv(path, dtype=str, keep_default_na=False)
    lines.loc[lines.index[:count], "corrected"] = true[lines.row[:count].astype(int)]
    lines.to_csv(path, index=False)
    return lines


def learnt(method, data, true, budget=120, network=None):
    first = fit(method, data, network, trainer=ONE, run_dir="first")
    fb.audit(first).write("c.csv", budget=budget)
    answer("c.csv", true)
    data = replace(data, corrections="c.csv")
    return first, fit(method, data, network, trainer=ONE, run_dir="second", init_from="first")


def assert_covers(noise, share):
    assert noise["low"] <= share <= noise["high"] < noise["low"] + 0.25


def test_checks_find_mistakes_that_follow_a_column_and_mend_the_unchecked_rows(cli):
    true = write_wards(mostly_in_ward_a)
    is_wrong = pd.read_csv("d.csv").label.to_numpy() != true
    write_wards(lambda table, chance: chance < 0, 400, "t.csv", seed=1)
    _, output, _ = cli("fit --data.source d.csv --data.test t.csv --trainer.devices 1 --run_dir a")
    assert "cannot be told" in output and "fedbeat audit a --budget 200" in output
    assert fb.Run("a").summary["noise"] == {"estimate": None, "low": 0, "high": 1}

    assert cli("audit a --budget 120 --output c.csv")[0] == 0
    assert len(answer("c.csv", true)) == 120
    _, output, error = cli(
        "fit --init_from a --data.corrections c.csv --trainer.devices 1 --run_dir b"
    )
    run = fb.Run("b")
    assert "wrong more often where 'ward' is 'A'" in output + error
    assert "More checking is likely to pay" in output and "does not show which model" in output
    assert "fedbeat audit" not in output
    assert cli(re.search("fedbeat (explain .*)", output)[1])[0] == 0
    assert run.test_accuracy > 0.89 and fb.Run("a").test_accuracy < 0.8
    assert run.figure("true_accuracy") == pytest.approx(run.test_accuracy, abs=0.05)
    assert_covers(run.summary["noise"], is_wrong.mean())

    audit = fb.audit(run)
    lines = pd.DataFrame(audit.lines).query("corrected == ''")
    assert (lines.suggested == true[lines.row]).mean() > 0.96
    assert lines.score.mean() == pytest.approx(is_wrong[lines.row].mean(), abs=0.04)
    assert vars(audit.findings.overall.wrong) == pytest.approx(run.summary["noise"], abs=1e-4)
    assert sum(finding.checked for finding in audit.findings.classes.values()) == 120
    assert cli("report b --output r.html")[0] == 0
    assert "Against true labels, the accuracy is about" in Path("r.html").read_text()


def test_sound_labels_stay_as_they_are_and_more_checking_is_not_advised(cli):
    true = write_wards(lambda table, chance: chance < 0)
    first, second = learnt(LINEAR, fb.FederatedData("d.csv"), true, budget=150)
    assert second.summary["noise"]["low"] == 0 and second.summary["noise"]["high"] < 0.05
    assert not fb.audit(second).worth_checking
    before, after = (fb.Predictor(run).probabilities("d.csv") for run in (first, second))
    assert np.abs(before - after).mean() < 0.01
    assert "unlikely to pay" in cli("fit --run_dir second")[1]


def test_checks_find_the_one_client_that_labels_badly():
    true = write_wards(lambda table, chance: (table.client == "north") & (chance < 0.4))
    _, run = learnt(LINEAR, fb.FederatedData("d.csv"), true)
    shares = {name: finding.wrong for name, finding in fb.audit(run).findings.clients.items()}
    assert shares["north"].estimate == pytest.approx(0.4, abs=0.1) and shares["north"].low > 0.15
    assert max(shares["east"].estimate, shares["south"].estimate) < 0.03


def test_checks_find_mistakes_that_follow_a_word():
    random = np.random.default_rng(0)
    true, has_word = random.choice(["ill", "well"], 600), random.random(600) < 0.3
    cues = {"ill": ["fever", "cough"], "well": ["rested", "fit"]}
    texts = [
        f"{random.choice(cues[label])} {'night' if flag else 'day'} {row}"
        for row, (label, flag) in enumerate(zip(true, has_word, strict=True))
    ]
    labels = np.where(has_word, "ill", true)
    pd.DataFrame({"text": texts, "label": labels}).to_csv("d.csv", index=False)
    first, second = learnt(fb.Auto(), fb.FederatedData("d.csv", clients=3), true)
    assert fb.Predictor(first)(["rested night"])[0]["label"] == "ill"
    assert fb.Predictor(second)(["rested night"])[0]["label"] == "well"


@pytest.mark.parametrize("method", [fb.Auto(), small_fedbeat()], ids=["Auto", "FedBeat"])
def test_networks_unlearn_a_mistake_that_looks_like_the_truth(method):
    random = np.random.default_rng(0)
    true = random.integers(3, size=600)
    x = (4 * np.eye(3)[true] + random.normal(size=(600, 3))).astype("f4")
    np.savez("d.npz", x=x, y=np.where((true == 2) & (random.random(600) < 0.9), 1, true))
    np.savez("t.npz", x=x, y=true)
    data = fb.FederatedData("d.npz", "t.npz", clients=2)
    first, second = learnt(method, data, true.astype(str), network="MLP")
    assert first.test_accuracy < 0.75 and second.test_accuracy > 0.9
    assert_covers(second.summary["noise"], 0.3)
    assert fb.audit(second).is_calibrated


def test_the_first_model_never_sees_a_drawn_verdict_and_a_run_resumes():
    true = write_wards(mostly_in_ward_a, 450)
    first, second = learnt(LINEAR, fb.FederatedData("d.csv"), true, budget=60)
    states = [torch.load(run.checkpoint("blend"))["state_dict"] for run in (first, second)]
    torch.testing.assert_close(*states, rtol=0, atol=0)

    data = fb.FederatedData("d.csv", corrections="c.csv")
    for stage in ("learners", "blend", "checks", "relearn", None):
        resumed = fit(LINEAR, data, trainer=ONE, run_dir="resumed", init_from="first", stage=stage)
    assert_same_weights(second, resumed)
    assert resumed.summary["noise"] == second.summary["noise"]


def test_reviews_add_up_and_outlast_their_files_and_a_mended_source():
    true = write_wards(mostly_in_ward_a, 600)
    table, data = pd.read_csv("d.csv"), fb.FederatedData("d.csv", corrections="c.csv")
    run, checked = fit(LINEAR, fb.FederatedData("d.csv"), trainer=ONE, run_dir="r0"), set()
    for number, count in enumerate([40, 80], 1):
        Path("c.csv").unlink(missing_ok=True)
        fb.audit(run).write("draw.csv", budget=80)
        Path("draw.csv").rename("c.csv")
        rows = answer("c.csv", true, count).row.astype(int)
        assert not checked & set(rows)
        checked |= set(rows[:count])
        run = fit(LINEAR, data, trainer=ONE, run_dir=f"r{number}", init_from=run.path)
    assert run.data["description"]["checked"] == 120
    assert_covers(run.summary["noise"], (table.label != true).mean())

    fb.audit(run).write("all.csv")
    expected = load(replace(data, corrections="all.csv"), 0).checks
    assert expected.weights.sum() == pytest.approx(600)
    table.loc[list(checked), "label"] = true[list(checked)]
    table.to_csv("d.csv", index=False)
    mended = load(replace(data, corrections="all.csv"), 0).checks
    torch.testing.assert_close(vars(mended), vars(expected))
    assert (mended.given != mended.labels).sum() == run.data["description"]["found_wrong"]


def test_a_few_checks_give_the_share_but_teach_nothing_and_calibrate_nothing(cli):
    true = write_wards(mostly_in_ward_a)
    _, run = learnt(LINEAR, fb.FederatedData("d.csv"), true, budget=40)
    assert run.finished == ["learners", "blend"] and not fb.audit(run).is_calibrated
    assert 0.05 < run.summary["noise"]["low"] < 0.2 < run.summary["noise"]["high"] < 0.5
    assert "mended their own rows alone" in cli("fit --run_dir second")[1]


def test_before_any_check_nobody_is_accused_of_what_may_be_the_models_error(cli):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(3000, 3)).round(2), columns=list("abc"))
    table["label"] = np.where(table.a + random.logistic(size=3000) > 6, "rare", "common")
    table["client"] = np.resize(NAMES, 3000)
    table.to_csv("d.csv", index=False)
    audit = fb.audit(fit(LINEAR, fb.FederatedData("d.csv"), trainer=ONE, run_dir="r"))
    assert not audit.worth_checking and all(row["suggested"] == row["label"] for row in audit.rows)
    output = " ".join(cli("audit r")[1].split())
    assert "cannot tell" in output and "there may be many more" in output


def test_differential_privacy_refuses_drawn_checks_with_the_reason(cli):
    true = write_wards(mostly_in_ward_a, 300)
    fb.audit(fit(LINEAR, fb.FederatedData("d.csv"), trainer=ONE)).write("c.csv", budget=30)
    answer("c.csv", true)
    private = "--trainer.privacy.epsilon 1 --data.classes [ill,well] --data.categorical [ward]"
    status, _, error = cli("fit --data.source d.csv --data.corrections c.csv", private)
    assert status == 2 and "ε does not cover learning from checks" in error


def test_different_networks_learn_from_checks():
    true = write_wards(mostly_in_ward_a)
    for path, seed in (("t.csv", 1), ("p.csv", 2)):
        write_wards(lambda table, chance: chance < 0, 400, path, seed)
    plan = fb.Plan(rounds=3, epochs=3, optimizer="Adam", lr=0.01)
    participants = [fb.Participant(fb.Blueprint("MLP", hidden=h)) for h in ([16], [8, 8])]
    method = fb.FedMD(participants, private=plan, collaborate=plan, digest=plan)
    data = fb.FederatedData("d.csv", test="t.csv", public="p.csv", public_labels=False)
    first, second = learnt(method, data, true)
    assert second.finished[-3:] == ["checks", "retrain", "assess"]
    assert first.test_accuracy < 0.8 < 0.87 < second.test_accuracy
    lines = pd.DataFrame(fb.audit(second).lines).query("corrected == ''")
    assert (lines.suggested == true[lines.row]).mean() > 0.9


def test_a_file_without_verdicts_gets_a_warning(caplog):
    write_wards(mostly_in_ward_a, rows=30)
    for verdict, is_warned in (("ill", False), ("", True)):
        Path("c.csv").write_text(f"row,corrected\n3,{verdict}\n")
        load(fb.FederatedData("d.csv", corrections="c.csv"), 0)
        assert ("c.csv has no verdicts" in caplog.text) == is_warned
