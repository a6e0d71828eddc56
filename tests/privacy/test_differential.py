"""The accounting, the noise, and what one row can change."""

import math
from dataclasses import replace
from pathlib import Path

import dp_accounting
import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import fedbeat as fb
from fedbeat.data.inputs.batches import Arrays
from fedbeat.data.pipeline import load
from fedbeat.data.population import Holdings
from fedbeat.federation.job import Job
from fedbeat.federation.launching import launch
from fedbeat.federation.private import guard as guards
from fedbeat.federation.private.describing import DescriptionResponder
from fedbeat.federation.private.simulated import create_guards
from fedbeat.federation.private.sums import Sums
from fedbeat.federation.protocol import REFUSAL, Call
from fedbeat.methods.stages.private import network
from fedbeat.privacy import noise, scaling
from fedbeat.privacy.accountant import Budget, epsilon_of
from fedbeat.privacy.agreement import PrivacyAgreement
from fedbeat.privacy.noise import Bounded
from tests.hospitals import patients
from tests.own import write_patients, write_reviews
from tests.pages import page_text
from tests.published import images, write_parquet
from tests.runs import Wiretap, fit, killed

ONE = fb.Plan(rounds=1)
SMALL = fb.Blueprint("SmallCNN", channels=[4], hidden=0)
TABLE = {"classes": ["no", "yes"], "categorical": ["cp"], "clients": 3}


def private(epsilon=3.0, **options):
    return {"privacy": fb.Privacy(epsilon=epsilon, **options), "devices": 1}


def write_table(path, count, seed=0):
    patients(count, np.random.default_rng(seed)).to_csv(path, index=False)
    return path


@pytest.mark.parametrize(
    ("epsilon", "delta", "steps", "rate"),
    [(3, 1e-5, 260, 0.03), (8, 1e-8, 50, 0.2)],
)
def test_the_accountant_of_sampled_steps_agrees_with_a_second_library(epsilon, delta, steps, rate):
    budget = Budget(epsilon, delta)
    first, rest = budget.noise_for(0.1), budget.noise_for(0.9, steps, rate)
    ours = epsilon_of([(first, 1.0), *[(rest, rate)] * steps], delta)
    theirs = []
    for accountant in (dp_accounting.rdp.RdpAccountant(), dp_accounting.pld.PLDAccountant()):
        accountant.compose(dp_accounting.GaussianDpEvent(first))
        step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(rest))
        theirs.append(accountant.compose(step, steps).get_epsilon(delta))
    assert ours == pytest.approx(theirs[0], rel=0.02)
    assert theirs[1] < ours <= epsilon < 1.08 * ours


@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 1e-2), (1, 1e-5), (8, 1e-8), (100, 1e-12)])
def test_the_exact_bound_agrees_with_a_second_library(epsilon, delta):
    exact = Budget(epsilon, delta).exact
    least_noise = dp_accounting.get_sigma_gaussian(epsilon, delta)
    assert least_noise < exact.noise_for(1.0) < 1.001 * least_noise
    assert epsilon_of([(least_noise, 1.0)], delta) == pytest.approx(epsilon, rel=1e-6)
    assert exact.allows([(least_noise * 1.00001, 1.0)])
    assert not exact.allows([(least_noise * 0.99999, 1.0)])


def test_full_batch_steps_compose_as_a_second_library_finds_numerically():
    exact = Budget(1, 1e-5).exact
    first, rest = exact.noise_for(0.1), exact.noise_for(0.9, 100)
    accountant = dp_accounting.pld.PLDAccountant()
    accountant.compose(dp_accounting.GaussianDpEvent(first))
    theirs = accountant.compose(dp_accounting.GaussianDpEvent(rest), 100).get_epsilon(1e-5)
    assert epsilon_of([(first, 1.0), *[(rest, 1.0)] * 100], 1e-5) == pytest.approx(theirs, rel=1e-4)
    assert 0.998 < theirs <= 1


class Releasing:
    """A transport to sites whose task releases this vector."""

    def __init__(self, values, sites=1, run="run", **privacy):
        self.terms = PrivacyAgreement(
            fb.Privacy(**{"epsilon": 3, **privacy}), list("abcdefghij"[:sites])
        )
        self.guard_of, self.reply = (
            create_guards(self.terms, Path(), run),
            Bounded({"sum": values}),
        )

    def deliver(self, call, visits):
        return (self.answer(call, each.recipient, each.message) for each in visits)

    def answer(self, call, name="a", message=None):
        return self.guard_of(name).answer(call, message or fb.Message(), lambda *_: self.reply)

    def total(self, noise, round=1, names=None):
        call, like = Call("s", "t", round, 1, noise=noise), {"sum": self.reply.tensors["sum"]}
        return Sums(self.terms, self).total(call, fb.Message(), names or self.terms.sites, like)[
            "sum"
        ]


def test_the_noise_is_normal_with_the_stated_deviation_and_no_seed_leads_to_it():
    draws = []
    for run in "12":
        lightning.seed_everything(0, verbose=False)
        draws.append(Releasing(torch.zeros(50_000), run=run).total(noise=7.0))
        assert stats.kstest(draws[-1], "norm", (0, 7)).pvalue > 1e-6
    assert abs(np.corrcoef(*draws)[0, 1]) < 0.03


def test_a_share_of_the_noise_never_leaves_without_a_mask():
    site = Releasing(torch.zeros(5), sites=3, secure=True)
    assert not site.answer(Call("s", "t", 1, 1, noise=5.0)).tensors


def test_a_question_that_comes_again_costs_nothing_and_the_budget_is_never_exceeded():
    half = Budget(3, 1e-5).exact.noise_for(0.5)
    first = Releasing(torch.zeros(5)).total(half)
    site = Releasing(torch.ones(5))  # It has restarted.
    assert torch.equal(site.total(half), first)
    assert not torch.equal(site.total(half, round=2), first)
    for asked in (half, 1e-9, 1e-200, -1.0, math.nan):
        assert REFUSAL in site.answer(Call("s", "t", 3, 1, noise=asked)).scalars
    assert 2.99 < epsilon_of(site.guard_of("a").ledger.releases()[0], 1e-5) <= 3


def test_nothing_leaves_that_has_no_bound():
    site = Releasing(torch.zeros(5))
    site.reply = fb.Message({"sum": torch.ones(5)}, {"count": 7, "_figures": {"loss": [1.0, 1]}})
    assert site.answer(Call("s", "t", 1, 1)) == fb.Message(scalars={"_figures": {}})
    assert "has no bound" in site.answer(Call("s", "t", 1, 2, noise=50.0)).scalars[REFUSAL]


def test_a_task_without_noise_does_not_even_tell_that_it_failed():
    guard = Releasing(torch.zeros(5)).guard_of("a")
    reply = guard.answer(Call("s", "t", 1, 1), fb.Message(), lambda *_: 1 / 0)
    assert reply == fb.Message(scalars={"_figures": {}})


def test_dates_that_could_be_read_two_ways_need_their_order_declared():
    rows = pd.DataFrame({"seen": ["03/04/2024", "13/04/2024"] * 9, "label": list("ab") * 9})
    rows.to_csv("own.csv", index=False)
    with pytest.raises(fb.UserError, match="date_order day_first"):
        fit(
            fb.Auto(), fb.FederatedData("own.csv", classes=list("ab"), clients=1), trainer=private()
        )


def test_images_inside_a_table_need_their_size_declared(tmp_path):
    write_parquet(tmp_path / "own.parquet", images(8, 6, 6, 3), [0, 1] * 4, list("ab"))
    data = fb.FederatedData("own.parquet", classes=list("ab"), clients=1)
    with pytest.raises(fb.UserError, match="no image may decide the size"):
        fit(fb.FedAvg(ONE), data, SMALL, trainer=private())


def test_units_are_sampled_whole_and_independently():
    units = torch.arange(2000).repeat_interleave(2)
    draws = torch.stack([noise.poisson_sample(units, 0.25) for _ in range(300)])
    assert torch.equal(draws[:, ::2], draws[:, 1::2])
    sizes = draws[:, ::2].sum(1).float()
    assert sizes.mean() == pytest.approx(500, abs=7)
    assert sizes.var() == pytest.approx(2000 * 0.25 * 0.75, rel=0.5)


class Recording:
    """In place of a guard: gives the reply before its noise."""

    def answer(self, call, message, work):
        return work(message, {})


def releases_of(kind, method, monkeypatch):
    """A function from a client's rows to every reply of a run, with the run's real messages."""
    options = {"clients": 1, "holdout": 0}
    if kind in ("table", "groups"):
        rows = patients(60, np.random.default_rng(0)).assign(patient=np.arange(60) // 4)
        rows["age"] = rows.age.astype(float)
        rows.loc[:3, ["age", "thalach"]] = [[3e38, -3e38], [1e-30, np.nan], [-1e20, 0], [0, 1e9]]
        (rows if kind == "groups" else rows.drop(columns="patient")).to_csv("own.csv", index=False)
        extra = {"group_column": "patient"} if kind == "groups" else {}
        data = fb.FederatedData("own.csv", **TABLE | options | extra)
    elif kind == "texts":
        write_reviews("own.csv")
        texts = pd.read_csv("own.csv")
        texts.loc[0, "text"] = " ".join(map(str, range(900))) + " great" * 50
        texts.to_csv("own.csv", index=False)
        data = fb.FederatedData("own.csv", classes=["good", "bad"], **options)
    elif kind == "vectors":
        x = np.random.default_rng(0).normal(0, 0.01, (60, 5)).astype(np.float32)
        x[:2] = [[3e38], [-1e18]]
        np.savez("own", x=x, y=np.arange(60) % 3)
        data = fb.FederatedData("own.npz", classes=["0", "1", "2"], **options)
    else:
        data = fb.FederatedData("digits", samples_per_client=60, **options)
    monkeypatch.setattr("fedbeat.methods.auto.PRIVATE_ROUNDS", 5)
    monkeypatch.setattr(network.PrivateNetwork, "steps_per_round", 2)
    chosen = SMALL if kind == "images" else None
    run = fit(method, data, chosen, tap := Wiretap(), private(100))
    population = load(data, 0)
    described = fb.Description.from_plain(run.data["description"])
    noised = [(stage, task, sent) for stage, task, _, sent, reply in tap.messages if reply.tensors]
    asked = {each[1]: each for each in noised}
    asked["first slope"] = next(each for each in noised if each[1] == "slope")
    ranges = {"centres": [1.0], "reach": [2.0], "is_alike": kind == "vectors"}

    def replies(kept):
        ((name, own),) = population.clients.items()
        fewer = replace(
            population, clients={name: Holdings(own.train[kept], own.holdout, own.test)}
        )
        job = Job.prepare(method, data, chosen, 0, {}, fewer, described)
        worker = launch(fb.FederatedTrainer("cpu", 1), job, Path(), Recording())[0]
        found = {key: worker.answer(Call(s, t, 1, 1), name, m) for key, (s, t, m) in asked.items()}
        tasks = ("size", "magnitudes", "offsets", "distances") if described.kind == "vector" else ()
        opening, sent = (
            DescriptionResponder(lambda _: Recording(), (), fewer),
            fb.Message(scalars=ranges),
        )
        found |= {task: opening.answer(Call("", task, 0, 1), name, sent) for task in tasks}
        return {task: reply.tensors["sum"].double() for task, reply in found.items()}

    return replies


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *((kind, fb.Auto()) for kind in ("table", "groups", "texts", "vectors")),
        ("vectors", fb.GCE(ONE)),
        ("groups", fb.SCE(ONE)),
        ("images", fb.FedAvg(ONE)),
        ("images", fb.JointTransition(ONE, ONE)),
    ],
)
def test_one_unit_however_extreme_moves_each_release_by_at_most_one_and_the_order_not_at_all(
    kind, method, monkeypatch
):
    replies, size = releases_of(kind, method, monkeypatch), 4 if kind == "groups" else 1
    whole, largest = replies(torch.arange(60)), {}
    for unit in range(5):
        for task, each in replies(torch.arange(60) // size != unit).items():
            largest[task] = max(largest.get(task, 0), float((whole[task] - each).norm()))
            assert each.isfinite().all() and whole[task].isfinite().all()
    torch.testing.assert_close(replies(torch.arange(60).flip(0)), whole, rtol=0, atol=1e-4)
    assert {"count", "try_temperatures"} & set(largest)
    if kind == "table":  # The extreme rows are clipped to just 1, with their weights on the knots.
        assert largest["first slope"] == pytest.approx(1, abs=1e-4)
    assert max(largest.values()) <= 1 + 1e-4 and largest["first slope"] > 0.1


def test_a_curve_is_straight_between_its_knots_and_flat_beyond_them():
    model = fb.Additive([3], 1, slots=[0, 2]).requires_grad_(False)
    model.linear.weight.zero_(), model.linear.bias.zero_()
    knots = torch.linspace(-8, 8, 33)
    model.curves.copy_(torch.cat([knots**2, 1000 * knots])[:, None])
    x = torch.tensor([[1.0, 5, 0], [1.25, 5, 0], [-1e30, 5, 0], [0, 5, 0.1], [0, 5, 1e30]])
    assert model(x).flatten().tolist() == pytest.approx([1, (1 + 2.25) / 2, 64, 100, 8000], 1e-4)


def test_a_risk_at_both_ends_of_a_number_is_learnt(monkeypatch):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"ward": random.choice(list("ab"), 3000), "dose": random.normal(size=3000)})
    rows.assign(label=np.where(rows.dose.abs() > 1, "yes", "no")).to_csv("own.csv", index=False)
    monkeypatch.setattr("fedbeat.methods.auto.PRIVATE_ROUNDS", 5)
    options = {"categorical": ["ward"], "clients": 1, "test_share": 0.2}
    run = fit(fb.Auto(), fb.FederatedData("own.csv", **TABLE | options), trainer=private())
    assert run.figure("auroc") > 0.95  # A straight line gives 0.5.


def lower_bound(inside, outside, delta=1e-5):
    """On ε, at 99.9%, from one test that tells the two sets of scores apart."""
    cut, count = (np.mean(inside) + np.mean(outside)) / 2, len(inside)
    hits, alarms = (int((np.array(each) > cut).sum()) for each in (inside, outside))
    least_hits = stats.binomtest(hits, count).proportion_ci(0.999).low
    most_alarms = stats.binomtest(alarms, count).proportion_ci(0.999).high
    return math.log(max(least_hits - delta, 1e-9) / most_alarms)


@pytest.mark.parametrize("has_noise", [True, False])
def test_canary_rows_show_in_the_model_only_without_the_noise(has_noise, monkeypatch):
    """Each canary has a feature of its own, and is in the data or not by the toss of a coin."""
    count, random = 400, np.random.default_rng(0)
    inside = random.permutation(count) < count // 2
    x = np.concatenate([np.zeros((count, count)), 1000 * np.eye(count)[inside]]).astype(np.float32)
    np.savez("own", x=x, y=np.arange(len(x)) >= count)
    if not has_noise:
        monkeypatch.setattr(guards, "secret_normal", torch.zeros)
    monkeypatch.setattr("fedbeat.methods.auto.PRIVATE_ROUNDS", 2)
    data = fb.FederatedData("own.npz", classes=["False", "True"], clients=1)
    run = fit(fb.Auto(), data, trainer=private(1.0))
    scores = torch.load(run.checkpoint("linear"))["state_dict"]["network.linear.weight"].diff(
        dim=0
    )[0]
    bound = lower_bound(scores[inside].tolist(), scores[~inside].tolist())
    assert bound < run.summary["privacy"]["epsilon"] <= 1 if has_noise else bound > 3


def test_a_table_is_learnt_scaled_used_and_resumed_within_its_epsilon(cli):
    data = fb.FederatedData(write_table("own.csv", 3000), write_table("test.csv", 500, 1), **TABLE)

    def run(callbacks=None):
        return fit(fb.Auto(), data, None, callbacks, private(8.0, secure=True), run_dir="run")

    killed(run, "linear", 3, "slope")
    run(tap := Wiretap())
    done = fb.Run("run")
    assert done.figure("auroc") > 0.85 and done.figure("calibration_error") < 0.1
    privacy, described = (
        done.summary["privacy"],
        fb.Description.from_plain(done.data["description"]),
    )
    assert 7.9 < privacy.pop("epsilon") <= 8 and privacy == {"delta": 1e-5, "secure": True}
    scales = {column.name: rest for column, *rest in described.scales}
    assert scales["chol"] == pytest.approx([240, 40], abs=20)
    assert "typical" not in Path("run/data.json").read_text()
    assert all(set(reply.scalars) <= {"content", "_figures"} for *_, reply in tap.messages)
    assert not any(reply.scalars["_figures"] for *_, reply in tap.messages)
    assert f"{done.test_accuracy:.1%}" in cli("test run")[1]
    assert cli("predict run --input test.csv")[0] == cli("report run")[0] == 0
    card = page_text().rpartition("Model card")[2]
    assert f"ε = {fb.Run('run').summary['privacy']['epsilon']:.3f}" in card
    assert "simulated on one machine" in card and "ε does not cover them" in card
    assert cli("audit run")[0] == 0 and pd.read_csv("audit.csv").score.max() <= 0.5
    status, _, warnings = cli("adapt run")
    assert status == 0 and "outside the run's privacy guarantee" in warnings
    assert cli("export run")[0] == 0


def test_wrong_labels_are_corrected_only_where_there_are_any():
    random = np.random.default_rng(0)
    y = random.integers(4, size=4000)
    np.savez("own", x=(4 * np.eye(4)[y] + random.normal(size=(4000, 4))).astype(np.float32), y=y)
    for rate in (0.0, 0.3):
        noisy = fb.PairFlip(rate) if rate else None
        data = fb.FederatedData("own.npz", classes=[0, 1, 2, 3], clients=2, noise=noisy)
        run = fit(fb.Auto(), data, trainer=private(8.0))
        assert np.mean(list(fb.audit(run).noise_rates.values())) == pytest.approx(rate, abs=0.05)


@pytest.mark.parametrize(
    ("method", "data", "more", "reason"),
    [
        (fb.Auto(), {"classes": None}, {}, "--data.classes"),
        (fb.Auto(), {"categorical": None}, {}, """--data.categorical '\\["ward"]'"""),
        (fb.Auto(), {"id_column": "age"}, {}, """--data.ignore '\\["id"]'"""),
        (
            fb.Auto(),
            {"group_column": "ward", "categorical": None},
            {},
            "some of ward are at several",
        ),
        (fb.FedBeat(), {}, {}, "FedBeat has no bound"),
        (type("Own", (fb.FedAvg,), {})(), {}, {}, "Own has no bound"),
        (fb.Auto(), {}, {"trainer": private() | {"compress": "int8"}}, "compress cannot apply"),
        (fb.Auto(), {}, {"init_from": "old"}, "Leave out --init_from"),
        (fb.Auto(), {}, {"network": "Blend"}, "covers the networks SmallCNN and MLP"),
    ],
)
def test_what_epsilon_does_not_cover_is_refused_with_the_remedy(method, data, more, reason):
    write_patients("own.csv", classes=("a", "b"))
    data = fb.FederatedData("own.csv", **{"classes": ["a", "b"], "categorical": ["ward"], **data})
    with pytest.raises(fb.UserError, match=reason):
        fit(method, data, **{"trainer": private(), **more})


def test_an_encoders_features_keep_their_mean_and_get_one_spread_that_makes_rows_of_unit_size():
    x = (torch.randn(4000, 50) + torch.linspace(-1, 1, 50)).relu() * 7
    samples, ones = fb.Samples(Arrays(x), torch.arange(4000)), torch.ones(4000)

    sums = {
        "magnitudes": scaling.count_magnitudes,
        "offsets": scaling.sum_offsets,
        "distances": scaling.sum_distances,
    }

    def measure(task, asked, shape):
        ranges = [torch.tensor([asked["centres"], asked["reach"]])] if "reach" in asked else []
        return sums[task](samples, ones, True, *ranges), 1.0

    found = scaling.scaling_of(measure, 4000, 50, is_alike=True)
    torch.testing.assert_close(found.centres.float(), x.mean(0), rtol=0.01, atol=0.01)
    assert found.spreads.tolist() == pytest.approx([float(x.var(0).mean().sqrt())] * 50, rel=0.03)
