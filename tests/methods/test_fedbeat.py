from math import exp

import numpy as np
import pytest
import scipy.integrate
import scipy.special
import scipy.stats
import torch
from torch import nn

import fedbeat as fb
from fedbeat.data.pipeline import load
from fedbeat.federation.job import with_settled_options
from fedbeat.methods.stages.extraction import Extract, extracted_samples, median_thresholds, perturb
from tests.published import write_sentiment140
from tests.runs import Wiretap, assert_same_weights, fit, small_fedbeat, weights, workplace_of

T = np.array([[0.7, 0.3, 0.0], [0.0, 0.8, 0.2], [0.1, 0.0, 0.9]])


def extraction(x, draws, threshold, variance):
    """What a client extracts with the logits (w·x, 0), where w has mean 1."""
    np.savez("d.npz", x=np.array(x)[:, None], y=np.arange(len(x)) % 2)
    population = load(fb.FederatedData("d.npz", clients=1, holdout=0), 0)
    description = fb.Description("vector", [1], "ab", {"0": len(x)}, mean=[0.0], deviation=[1.0])
    workplace = workplace_of(population, description)
    samples = tuple(vars(population.clients["0"]).values())
    network = fb.Blueprint(nn.Linear, in_features=1, out_features=2, bias=False)
    stage = Extract(
        "extract", fb.Blueprint(fb.NoisyClassifier, network=network), draws, 1, threshold
    )
    message = fb.Message.of_groups(
        mean={"network.weight": torch.tensor([[1.0], [0.0]])},
        variance={"network.weight": torch.tensor([[variance], [0.0]])},
    )
    client = fb.Client(workplace, "0", samples, "extract", (1, 1))
    reply = stage.label(client, message)
    client.end_visit()
    return reply, extracted_samples(fb.Client(workplace, "0", samples, "estimate", (1, 1)), "train")


def test_equation_3_averages_the_softmax_over_draws_of_deviation_root_variance():
    def weighted(w):
        return scipy.special.expit(2 * w) * scipy.stats.norm.pdf(w, 1, 2)

    # 0.675. Averaging logits would give 0.881, and a deviation of 4 would give 0.596.
    expected, _ = scipy.integrate.quad(weighted, -20, 20)
    reply, _ = extraction([2.0, 0.0], draws=2000, threshold=0.5, variance=4.0)
    assert reply.tensors["highest"].argmax().item() == pytest.approx(100 * expected, abs=3)


def test_equation_4_keeps_the_samples_at_or_above_the_threshold():
    # The confidences are 0.881, 0.622, 0.731 and 0.5.
    x = [2.0, 0.5, -1.0, 0.0]
    reply, kept = extraction(x, draws=2, threshold=0.65, variance=0.0)
    assert kept.rows.tolist() == [0, 2]
    assert [target.tolist() for target in kept.targets] == [[0, 0], [0, 1]]
    assert reply.tensors["highest"].nonzero().item() == int(100 / (1 + exp(-2)))
    assert set(reply.tensors) == {"highest", "classes"}
    assert len(extraction(x, draws=2, threshold=0.5, variance=0.0)[1]) == 4


def test_a_draw_leaves_batch_norms_statistics_alone():
    norm = nn.BatchNorm1d(50)
    variance = {name: torch.full_like(each, 100) for name, each in norm.state_dict().items()}
    perturb(norm.named_parameters(), variance, 1.0, torch.Generator())
    assert norm.weight.std() > 5
    assert norm.running_var.eq(1).all()


@pytest.mark.parametrize("stage", ["warmup", "estimate", "correct"])
def test_equations_2_6_and_8_weight_clients_by_their_samples_or_extracted_counts(sites, stage):
    tap, once = Wiretap(), fb.Plan(rounds=1)
    method = small_fedbeat(estimate=once, correct=once, threshold=0.4)
    run = fit(method, fb.FederatedData(**sites, holdout=0), "MLP", [tap])
    counts = {"north": 150, "south": 90, "east": 41, "west": 9}
    if stage == "estimate":
        sizes, counts = counts, {c: r.scalars["count"] for c, _, r in tap.of("extract", "label")}
        assert len({counts[client] / sizes[client] for client in sizes}) > 1
    name = "network.features.1.weight"
    last = {client: reply.tensors[name].numpy() for client, _, reply in tap.of(stage, "train")}
    values, shares = np.array(list(last.values())), [counts[client] for client in last]
    mean = np.average(values, axis=0, weights=shares)
    stored = torch.load(run.checkpoint(stage))
    np.testing.assert_allclose(stored["state_dict"][name], mean, atol=1e-7)
    if stage == "warmup":
        variance = np.average((values - mean) ** 2, axis=0, weights=shares)
        np.testing.assert_allclose(stored["state"]["variance"][name], variance, atol=1e-8)
    else:
        sent = tap.of(stage, "train")[0][1]
        assert sent.tensors[name].equal(weights(run)["warmup/final.ckpt", name])


def blobs(count=3000, lost=0):
    """Three clusters with labels flipped by T. The client `lost` has only samples between them."""
    random = np.random.default_rng(0)
    true = np.arange(count) % 3
    x = 5 * np.eye(3)[true] + random.normal(size=(count, 3))
    noisy = (random.random((count, 1)) > T[true].cumsum(1)).sum(1)
    client = np.resize(["a", "b", "c", "dd"], count).astype("U4")
    x[:lost], noisy[:lost], client[:lost] = 5 / 3, true[:lost], "lost"
    np.savez("blobs.npz", x=x, y=true, noisy=noisy, client=client)
    return fb.FederatedData("blobs.npz", noise=fb.Given("noisy"))


@pytest.mark.parametrize("head", [fb.DenseHead, fb.LowRankHead])
def test_the_estimator_recovers_a_known_asymmetric_t(head):
    estimate = fb.Plan(rounds=6, optimizer="Adam", lr=0.01, schedule="cosine")
    method = small_fedbeat(estimate=estimate, threshold=0.5, head=head, correct=fb.Plan(rounds=1))
    run = fit(method, blobs(), fb.Blueprint("MLP", hidden=[16]))
    arrays, stages = run.details("estimate")["arrays"], run.summary["stages"]
    np.testing.assert_allclose(arrays["estimated_transition"], T, atol=0.05)
    np.testing.assert_allclose(arrays["true_transition"], T, atol=0.04)
    assert stages["estimate"]["transition_error"] < 0.06
    assert stages["extract"]["pseudo_label_accuracy"] > 0.95


def test_a_run_keeps_the_first_releases_threshold_unless_another_is_given():
    fit(small_fedbeat(threshold=0.65), blobs(90), run_dir="run", stage="warmup")
    assert with_settled_options(fb.FedBeat(), "run").threshold == 0.65
    assert with_settled_options(fb.FedBeat(threshold=0.5), "run").threshold == 0.5
    assert with_settled_options(fb.FedBeat(), "unused").threshold is None


def test_a_client_that_extracts_nothing_sits_out_the_estimate_only():
    tap = Wiretap()
    run = fit(small_fedbeat(threshold=0.65), blobs(900, lost=90), callbacks=[tap])
    assert run.summary["stages"]["extract"]["clients"]["lost"]["extracted"] == 0
    counts = {client: reply.scalars["count"] for client, _, reply in tap.of("estimate", "train")}
    assert counts.pop("lost") == 0 < min(counts.values())
    assert "lost" in {client for client, *_ in tap.of("correct", "train")}


def test_when_nobody_extracts_the_error_suggests_a_threshold_that_works(sites):
    data = fb.FederatedData(**sites)
    with pytest.raises(fb.UserError, match=r"highest confidence was 0\.\d+") as error:
        fit(small_fedbeat(threshold=1.0), data, "MLP", run_dir="run")
    suggested = float(str(error.value).split("--method.threshold ")[1].split()[0])
    assert fit(small_fedbeat(threshold=suggested), data, "MLP", run_dir="run").summary["finished"]


def test_the_row_of_a_class_that_nobody_extracts_stays_near_the_identity(caplog):
    blobs(900)
    arrays = dict(np.load("blobs.npz"))
    arrays["y"] = np.where(np.arange(900) % 50 == 0, 3, arrays["noisy"])
    np.savez("blobs.npz", **arrays)
    estimate = fb.Plan(rounds=3, lr=0.05, weight_decay=0.01)
    run = fit(small_fedbeat(estimate=estimate, threshold=0.5), fb.FederatedData("blobs.npz"))
    assert "stay near the identity: 3." in caplog.text
    matrix = fb.TransitionEstimator.load_from_checkpoint(run.checkpoint("estimate"))(torch.eye(3))
    torch.testing.assert_close(matrix[:, 3, 3], torch.full((3,), 0.9))


def test_one_client_has_no_variance_so_its_ensemble_is_its_mean():
    data = fb.FederatedData("digits", clients=1, samples_per_client=200)
    assert_same_weights(fit(small_fedbeat(), data), fit(small_fedbeat(mean_only=True), data))


def test_the_ensemble_and_the_mean_alone_extract_differently(sites):
    data = fb.FederatedData(**sites)
    runs = (fit(small_fedbeat(mean_only=switch), data) for switch in (True, False))
    first, second = (run.details("extract")["arrays"]["extracted_by_threshold"] for run in runs)
    assert first != second


def test_true_labels_and_test_data_steer_nothing(sites):
    method = small_fedbeat(keep_best=True)
    arrays = dict(np.load(sites["source"]))
    np.savez("lied.npz", **{**arrays, "y": np.roll(arrays["y"], 3), "given": arrays["y"]})
    misled = fit(method, fb.FederatedData("lied.npz", "lied.npz", noise=fb.Given("given")))
    assert_same_weights(misled, fit(method, fb.FederatedData(sites["source"])))


def test_the_identity_control_keeps_the_schedule_and_shares_the_warmup(sites):
    data, tap = fb.FederatedData(**sites), Wiretap()
    full = fit(small_fedbeat(), data)
    control = fit(small_fedbeat(identity=True), data, callbacks=[tap], from_run=full.path)
    assert control.finished == ["warmup", "correct"]
    assert {(stage, task) for stage, task, *_ in tap.messages} == {
        ("correct", "train"),
        ("correct", "validate"),
        ("correct", "test_locally"),
    }


def test_fedbeat_takes_text_with_instance_dependent_noise_and_three_classes(tmp_path):
    path = write_sentiment140(tmp_path / "tweets.csv", count=900, labels=(0, 2, 4))
    data = fb.FederatedData(path, clients=3, test_share=0.2, noise=fb.InstanceDependent(0.2))
    plan = fb.Plan(rounds=3, optimizer="Adam", lr=0.02)
    method = fb.FedBeat(warmup=plan, estimate=plan, correct=plan, ensemble=2, threshold=0.5)
    run = fit(method, data, fb.Blueprint("TextBag", pairs=100))
    assert run.summary["noise_rate"] == pytest.approx(0.2, abs=0.05)
    assert run.test_accuracy > 0.85


def test_without_a_threshold_each_predicted_class_keeps_its_surer_half():
    beliefs = torch.tensor([[0.9, 0.1, 0], [0.6, 0.4, 0], [0.7, 0.3, 0], [0.3, 0.36, 0.34]])
    assert median_thresholds(beliefs).tolist() == pytest.approx([0.7, 0.36, float("inf")])


def test_a_network_that_is_never_sure_still_extracts_and_cycles_share_the_rounds(sites):
    barely = fb.Plan(rounds=1, lr=1e-6)
    method = small_fedbeat(threshold=None, warmup=barely, estimate=barely, cycles=2)
    run = fit(method, fb.FederatedData(**sites, holdout=0), "MLP")
    assert 0.5 <= run.figure("extract/extracted") / 290 < 0.6
    assert run.finished[3:] == ["correct", "extract2", "estimate2", "correct2"]
    assert (run.figure("correct/rounds"), run.figure("correct2/rounds")) == (1, 2)
    assert run.details("correct2")["settings"]["after"] == "correct" and fb.audit(run).rows
