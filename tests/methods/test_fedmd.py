from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import fedbeat as fb
from fedbeat.methods.stages.corrected_collaboration import extracted_counts
from tests.published import write_glove, write_sentiment140
from tests.runs import Wiretap, assert_same_weights, fit, small_fedmd, weights

DIGITS = fb.FederatedData("digits", clients=3, samples_per_client=30, public_share=0.2)


@pytest.fixture(scope="module")
def tapped(tmp_path_factory):
    tap, method = Wiretap(), small_fedmd(with_control=True, with_pooled=True, correct=False)
    return fit(method, DIGITS, callbacks=[tap], run_dir=tmp_path_factory.mktemp("run")), tap


def test_only_class_scores_leave_a_client(tapped):
    run, tap = tapped
    assert {stage for stage, *_ in tap.messages} == set(run.finished)
    for stage, task, _, _, reply in tap.messages:
        shapes = {name: each.shape for name, each in reply.tensors.items()}
        assert shapes == ({"logits": (30, 10)} if (stage, task) == ("collaborate", "score") else {})
        assert set(reply.scalars) == {"_figures"}
        for name, (total, count) in reply.scalars["_figures"].items():
            if name.endswith(("loss", "accuracy", "agreement", "brier")):
                assert np.isscalar(total) and np.isscalar(count)
            else:
                listed = ("recall", "f1", "gaps", "shares", "scored", "confusion", "score_counts")
                assert task == "hand_over" and name.endswith(listed)


def test_each_round_aligns_all_clients_on_one_fresh_sample(tapped):
    samples = [sent.tensors["rows"].tolist() for _, sent, _ in tapped[1].of("collaborate", "score")]
    assert samples[0] == samples[1] == samples[2] != samples[3] == samples[4] == samples[5]
    assert len(set(samples[0])) == 30


def test_varied_alignment_images_are_the_same_at_every_client():
    pixels = [fb.Participant("tests.toys.Pixels")]  # Its logits are its input.
    data = replace(DIGITS, public_labels=False)

    def scores(**options):
        tap = Wiretap()
        fit(small_fedmd(participants=pixels, **options), data, callbacks=[tap])
        return [reply.tensors["logits"] for *_, reply in tap.of("collaborate", "score")[:3]]

    plain, varied = scores(), scores(augment=fb.Augment(shift=1, flip=True))
    assert torch.equal(varied[0], varied[1]) and torch.equal(varied[0], varied[2])
    assert not torch.equal(varied[0], plain[0])


def test_clients_digest_the_mean_of_their_logits(tapped):
    scores = [reply.tensors["logits"] for *_, reply in tapped[1].of("collaborate", "score")[:3]]
    _, sent, _ = tapped[1].of("collaborate", "learn")[0]
    torch.testing.assert_close(sent.tensors["consensus"], sum(scores) / 3)


def test_the_score_is_the_mean_over_clients_after_collaboration_and_not_the_bound(tapped):
    run, _ = tapped
    clients = run.summary["stages"]["collaborate"]["clients"].values()
    assert run.finished == ["public", "private", "collaborate", "control", "pooled"]
    assert run.test_accuracy == pytest.approx(fmean(own["test_accuracy"] for own in clients))


@pytest.mark.parametrize("stage", ["public", "private", "collaborate", "pooled"])
def test_each_clients_checkpoint_loads_as_its_own_network(tapped, stage):
    modules = [
        fb.DistillStudent.load_from_checkpoint(tapped[0].checkpoint(stage, c)) for c in "012"
    ]
    assert [type(each.network) for each in modules] == [fb.SmallCNN, fb.MLP, fb.SmallCNN]


def test_each_phase_starts_where_it_should_and_the_control_takes_the_same_private_steps(tapped):
    name, found = "network.features.2.num_batches_tracked", weights(tapped[0])
    steps = {stage: found[f"{stage}/clients/0/final.ckpt", name] for stage in tapped[0].finished}
    # Two rounds each, in batches of 32: 287 public, 27 own, 30 aligned and 81 pooled samples.
    assert steps == {"public": 18, "private": 20, "collaborate": 24, "control": 22, "pooled": 24}


def test_a_yardstick_runs_only_when_asked_and_needs_no_change_of_config(tapped):
    assert fit(small_fedmd(correct=False), DIGITS, run_dir="run").finished == [
        "public",
        "private",
        "collaborate",
    ]
    for stage in ("pooled", "control"):
        fit(small_fedmd(correct=False), DIGITS, run_dir="run", stage=stage)
    assert_same_weights("run", tapped[0])


def test_each_client_has_its_own_optimiser_and_each_step_its_own_state():
    class Peek:
        def on_round_end(self, row):
            if (row["stage"], row["round"]) == ("collaborate", 2):
                paths = (f"run/collaborate/clients/{client}/round-2.2.ckpt" for client in "01")
                self.adam, self.sgd = (torch.load(path)["optimizers"] for path in paths)

    peek = Peek()
    fit(
        small_fedmd(digest=fb.Plan(epochs=3, optimizer="Adam")), DIGITS, None, [peek], run_dir="run"
    )
    assert (peek.adam["train"][0]["step"], peek.adam["digest"][0]["step"]) == (2, 6)
    assert set(peek.sgd["train"][0]) == {"momentum_buffer"}


@pytest.mark.parametrize(
    ("consensus", "weight", "expected"),
    [
        (fb.Consensus(), 1, [0.75, 0.25]),  # The root of 9 : 1 times 1 : 1.
        (fb.Consensus("probabilities"), 1, [0.7, 0.3]),
        (fb.Consensus("probabilities"), 3, [0.8, 0.2]),
        (fb.Consensus("probabilities", sharpen=2), 1, [49 / 58, 9 / 58]),
    ],
)
def test_the_consensus_can_be_weighted_and_sharpened(consensus, weight, expected):
    first, second = map(consensus.vote, (torch.tensor([[0.9, 0.1]]).log(), torch.full((1, 2), 4.0)))
    mean = (weight * first + second) / (weight + 1)
    assert consensus.to_logits(mean).softmax(1)[0].tolist() == pytest.approx(expected)


def test_the_consensus_weights_clients_by_their_samples_and_their_own_weight(sites):
    tap, data = Wiretap(), fb.FederatedData(**sites, public=sites["test"], holdout=0)
    participants = [fb.Participant("MLP", name="north", weight=0.1), fb.Participant("MLP")]
    method = small_fedmd(participants=participants, consensus=fb.Consensus(weights="samples"))
    fit(method, data, callbacks=[tap])
    scores = [reply.tensors["logits"] for *_, reply in tap.of("collaborate", "score")[:4]]
    expected = np.average(scores, axis=0, weights=[15, 90, 41, 9])
    sent = tap.of("collaborate", "learn")[0][1]
    np.testing.assert_allclose(sent.tensors["consensus"], expected, atol=1e-5)


def test_clients_learn_classes_they_never_saw_from_unlabelled_public_data():
    split = fb.SomeClasses(6)
    data = replace(DIGITS, clients=10, split=split, public_share=0.5, public_labels=False)
    plan = fb.Plan(rounds=2, epochs=10, optimizer="Adam", lr=0.01)
    method = fb.FedMD(
        private=plan,
        collaborate=replace(plan, epochs=1),
        digest=replace(plan, epochs=3, batch_size=64),
        revisit_first=True,
        with_control=True,
    )
    stages = fit(method, data, "MLP").summary["stages"]
    assert stages["control"]["test_accuracy"] < 0.6 < 0.7 < stages["collaborate"]["test_accuracy"]


def test_clients_leave_for_a_while_or_for_good():
    absences = [fb.Absence(0, first=2, last=2), fb.Absence(1, stage="collaborate")]
    tap, data = Wiretap(), replace(DIGITS, availability=fb.Availability(absences=absences))
    run = fit(small_fedmd(collaborate=fb.Plan(rounds=3)), data, callbacks=[tap])
    assert [client for client, *_ in tap.of("collaborate", "learn")] == list("02202")
    before, after = (torch.load(run.checkpoint(stage, "1")) for stage in ("private", "collaborate"))
    torch.testing.assert_close(before["state_dict"], after["state_dict"], rtol=0, atol=0)


def test_clients_drop_out_at_random_at_the_given_rate():
    present = fb.Availability(dropout=0.3).is_present
    rounds = np.array([[present(str(c), 0, "s", r) for c in range(20)] for r in range(100)])
    assert rounds.mean() == pytest.approx(0.7, abs=0.03)
    assert rounds.any(0).all() and not rounds.all(0).any()


@pytest.mark.parametrize(("correct", "least"), [(False, 18_000), (True, 16_000)])
def test_a_round_stays_within_the_cap_on_bytes_and_uses_most_of_it(correct, least):
    run = fit(small_fedmd(alignment=200, max_bytes=20_000, correct=correct), DIGITS)
    rounds = [row for row in run.metrics if row["stage"] == "collaborate"]
    assert all(least < row["bytes_up"] + row["bytes_down"] <= 20_000 for row in rounds)


def test_text_models_learn_three_classes_and_load_without_glove(tmp_path):
    glove = write_glove(tmp_path / "glove.txt.gz")
    path = write_sentiment140(tmp_path / "tweets.csv", count=900, labels=(0, 2, 4))
    text = fb.Text(stem=True, glove=str(glove))
    data = fb.FederatedData(path, clients=2, test_share=0.1, public_share=0.4, text=text)
    networks = [fb.Blueprint("TextLSTM", glove=True), fb.Blueprint("TextMLP")]
    public = fb.Plan(rounds=2, epochs=3, optimizer="Adam", lr=0.01)
    run = fit(small_fedmd(participants=list(map(fb.Participant, networks)), public=public), data)
    assert run.test_accuracy > 0.9
    glove.unlink()
    module = fb.DistillStudent.load_from_checkpoint(run.checkpoint("collaborate", "0"))
    great = run.data["description"]["tokenizer"]["vocabulary"].index("great") + 2
    assert module.network.embedding.weight[great].mean().item() == pytest.approx(3, abs=0.5)


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"alignment": 288}, DIGITS, "288 is larger than the public data, which has 287"),
        ({"max_bytes": 100, "correct": False}, DIGITS, "one alignment sample needs 1,800"),
        ({}, replace(DIGITS, public_share=0), "needs public data"),
        (
            {
                "participants": [
                    fb.Participant(),
                    fb.Participant(fb.Blueprint("MLP", num_classes=7)),
                ]
            },
            DIGITS,
            r"Client 1: The network MLP gives \[7\] scores a sample, but the labels need 10",
        ),
        ({"participants": [fb.Participant(name="x")]}, DIGITS, r"\['x'\] are not clients"),
        ({"participants": [fb.Participant(plan={"lr": -1})]}, DIGITS, "lr must be above 0"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, options, data, message):
    with pytest.raises(fb.UserError, match=message):
        fit(small_fedmd(**options), data, run_dir="run")
    assert not (tmp_path / "run").exists()


def test_the_consensus_can_weigh_clients_by_their_quality():
    tap, noise = Wiretap(), fb.Symmetric(1.0, clients=[0])
    steps = fb.Plan(rounds=3, epochs=5, optimizer="Adam", lr=0.003)
    options = {"public": steps, "collaborate": fb.Plan(rounds=2)}
    method = small_fedmd(consensus=fb.Consensus(weights="quality"), participants=[], **options)
    fit(method, replace(DIGITS, noise=noise), "MLP", callbacks=[tap])
    replies = {client: reply for client, _, reply in tap.of("collaborate", "score")[3:]}
    quality = {client: reply.scalars["worth"] ** 0.25 for client, reply in replies.items()}
    assert quality["0"] < min(quality["1"], quality["2"]) / 4
    total = sum(quality[c] ** 4 * reply.tensors["logits"] for c, reply in replies.items())
    consensus = tap.of("collaborate", "learn")[-1][1].tensors["consensus"]
    torch.testing.assert_close(consensus, total / sum(each**4 for each in quality.values()))


def test_only_the_surer_half_of_each_predicted_class_is_counted():
    chances = torch.tensor([0.99, 0.9, 0.8, 0.6, 0.3, 0.1])
    logits = torch.stack([chances, 1 - chances], 1).log()
    labels = torch.tensor([0, 1, 0, 0, 0, 1])
    assert extracted_counts(logits, labels).tolist() == [[1, 1], [0, 1]]


def different_mlps(**options):
    plan = fb.Plan(rounds=4, epochs=3, optimizer="Adam", lr=0.003)
    participants = [fb.Participant(fb.Blueprint("MLP", hidden=h)) for h in ([64], [48, 48], [96])]
    return fb.FedMD(
        participants, private=replace(plan, rounds=1), collaborate=plan, digest=plan, **options
    )


UNLABELLED = fb.FederatedData("digits", clients=3, public_share=0.3, public_labels=False)


@pytest.mark.parametrize("revisit_first", [False, True])
def test_different_networks_share_a_transition_and_correct_their_labels(revisit_first):
    data = replace(UNLABELLED, noise=fb.PairFlip(0.35))
    plain = fit(different_mlps(correct=False, revisit_first=revisit_first), data)
    corrected = fit(different_mlps(revisit_first=revisit_first), data)
    assert corrected.test_accuracy > plain.test_accuracy + 0.03
    estimate = np.array(corrected.arrays["estimated_transition"])
    assert np.roll(estimate, -1, 1).diagonal().mean() == pytest.approx(0.35, abs=0.1)


def test_true_labels_are_left_as_they_are():
    run = fit(different_mlps(), UNLABELLED)
    assert run.figure("disputed") < 0.01 and run.figure("relabelled") < 0.01


def test_a_rare_class_with_true_labels_is_not_taken_for_noise():
    x, digit = load_digits(return_X_y=True)
    np.savez("d.npz", x=(x[:, 16:32] / 16).astype("float32"), y=(digit == 8).astype(int))
    method = fb.FedMD(collaborate=fb.Plan(rounds=6, epochs=2, optimizer="Adam", lr=0.001))
    run = fit(method, replace(UNLABELLED, source="d.npz"), fb.Blueprint("MLP", hidden=[32]), seed=1)
    assert np.diagonal(run.arrays["estimated_transition"]).min() > 0.9


def test_a_client_with_worse_labels_overrules_more_of_them_and_the_audit_says_so():
    run = fit(different_mlps(), replace(UNLABELLED, noise=fb.Symmetric(0.5, clients=[0])))
    clients = run.details("collaborate")["clients"]
    assert clients["0"]["relabelled"] > 0.3 and clients["1"]["relabelled"] < 0.05
    rates = fb.audit(run).noise_rates
    assert rates["0"] > 0.3 and rates["1"] < 0.05


def test_the_correction_sends_only_a_table_of_counts():
    tap = Wiretap()
    fit(small_fedmd(), DIGITS, callbacks=[tap])
    for task in ("count", "learn"):
        for *_, reply in tap.of("collaborate", task):
            assert {name: each.shape for name, each in reply.tensors.items()} == {
                "counts": (10, 10)
            }
            assert 14 <= reply.tensors["counts"].sum() < 27


@pytest.mark.parametrize(("correct", "is_corrected"), [(None, False), (True, True)])
def test_a_loss_of_the_users_own_is_corrected_only_if_asked(correct, is_corrected):
    method = small_fedmd(loss=fb.Blueprint("LogitAdjustedCrossEntropy"), correct=correct)
    assert ("relabelled" in fit(method, DIGITS).metrics[-1]) == is_corrected
