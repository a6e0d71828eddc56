import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import fedbeat as fb
from fedbeat.noise.likelihood import forward_corrected_losses, sharpened_loss
from fedbeat.noise.transition import confusion_counts, estimate_transition, shift_diagonal_odds
from fedbeat.runs import checkpoints
from tests.runs import Wiretap, assert_same_weights, fit, killed

PLAN = fb.Plan(rounds=4, epochs=2, optimizer="Adam", lr=0.01)
LINEAR = fb.Blueprint("MLP", hidden=[])


def blobs(transition, shares=None, count=1200, clean_client=False):
    """Well separated classes, labelled through T at three clients, and a clean test file."""
    random, classes = np.random.default_rng(0), len(transition)
    true = random.choice(classes, count, p=shares)
    x = 6 * np.eye(classes)[true] + random.normal(size=(count, classes))
    noisy, client = (
        np.array([random.choice(classes, p=transition[y]) for y in true]),
        np.arange(count) % 3,
    )
    np.savez("d.npz", x=x, y=np.where(clean_client & (client == 0), true, noisy), client=client)
    np.savez("t.npz", x=x, y=true)
    return fb.FederatedData("d.npz", "t.npz")


def test_counts_have_predictions_in_rows_and_labels_in_columns():
    counts = confusion_counts(50 * torch.eye(2)[[0, 0, 0, 1]], torch.tensor([0, 1, 1, 1]))
    assert counts.tolist() == [[1, 2], [0, 1]]
    # The first row stops at 0.45 of the way from chance to certainty.
    expected = torch.tensor([[0.725, 0.275], [0.01 / 2.01, 2 / 2.01]])
    torch.testing.assert_close(estimate_transition(counts), expected)


def test_shifting_the_odds_keeps_the_wrong_labels_in_proportion():
    transition = torch.tensor([[0.5, 0.4, 0.1], [0.1, 0.8, 0.1], [0.0, 0.0, 1.0]])
    torch.testing.assert_close(
        shift_diagonal_odds(transition, math.log(3))[0], torch.tensor([0.75, 0.2, 0.05])
    )


@pytest.mark.parametrize(("min_ratio", "expected"), [(1, [0.5, 0.5]), (3, [0.75, 0.6])])
def test_the_odds_fall_to_a_floor_that_never_raises_them(min_ratio, expected):
    lowered = shift_diagonal_odds(torch.tensor([[0.9, 0.1], [0.4, 0.6]]), -10, min_ratio)
    assert lowered.diagonal().tolist() == pytest.approx(expected)


def test_sharpening_does_not_favour_the_larger_class():
    logits = torch.tensor([[0.8, 0.2]] * 4).log().requires_grad_()
    (gradient,) = torch.autograd.grad(sharpened_loss(logits, torch.zeros(4, 2), 3.0), logits)
    torch.testing.assert_close(gradient, torch.zeros(4, 2))


@pytest.mark.parametrize("sharpness", [1.0, 2.5])
def test_the_loss_pulls_towards_the_sharpened_posterior(sharpness):
    random = torch.Generator().manual_seed(0)
    logits, columns = torch.randn(2, 5, 4, generator=random)
    loss = sharpened_loss(logits.requires_grad_(), columns, sharpness)
    beliefs = logits.detach().softmax(1)
    target = (beliefs * columns.exp()) ** sharpness / beliefs.mean(0) ** (sharpness - 1)
    target /= target.sum(1, keepdim=True)
    expected = torch.autograd.grad(cross_entropy(logits, target), logits)
    torch.testing.assert_close(torch.autograd.grad(loss, logits), expected)
    assert torch.isclose(loss, forward_corrected_losses(logits, columns).mean()) == (sharpness == 1)


def test_it_settles_a_chain_of_ties_and_says_what_is_odd(caplog):
    transition = np.eye(10)
    transition[0, :2] = transition[1, 1:3] = 0.45, 0.55
    data = blobs(transition, count=3000)
    run = fit(fb.JointTransition(PLAN, PLAN), data, LINEAR)
    assert run.test_accuracy > 0.95
    np.testing.assert_allclose(run.arrays["estimated_transition"], transition, atol=0.12)
    assert re.search("the classes '0'.* carry another label more often", caplog.text)
    untilted = fit(
        fb.JointTransition(PLAN, PLAN, tilt=0), data, LINEAR, stage="balance", from_run=run.path
    )
    first, second = (
        torch.load(r.checkpoint("balance"))["state"]["counts"] for r in (run, untilted)
    )
    assert first.sum(1).min() > 270 / 2 > second.sum(1).min()  # Each class has about 270.


def test_a_rare_class_stays_rare():
    run = fit(fb.JointTransition(PLAN, PLAN), blobs([[0.9, 0.1], [0.1, 0.9]], [0.93, 0.07]), LINEAR)
    assert min(run.arrays["class_recall"]) > 0.9
    assert run.figure("vanished_classes") == run.figure("disputed_classes") == 0


def test_a_class_that_nothing_supports_is_reported(caplog):
    blobs([[0.85, 0, 0.15], [0, 0.85, 0.15], [0, 0, 1]], [0.5, 0.5, 0])
    run = fit(fb.JointTransition(PLAN, PLAN, tilt=0), fb.FederatedData("d.npz"), LINEAR)
    assert run.figure("vanished_classes") == 1
    assert "the classes '2' are hardly ever predicted" in caplog.text


def test_each_client_learns_its_own_noise():
    run = fit(
        fb.JointTransition(PLAN, PLAN), blobs([[0.7, 0.3], [0.3, 0.7]], clean_client=True), LINEAR
    )
    assert fb.audit(run).noise_rates == pytest.approx({"0": 0, "1": 0.3, "2": 0.3}, abs=0.06)


def test_only_weights_and_counts_leave_a_client(sites):
    tap, short = Wiretap(), fb.Plan(rounds=1)
    run = fit(fb.JointTransition(short, short), fb.FederatedData(**sites), callbacks=tap)
    state = torch.load(run.checkpoint("joint"))["state_dict"]
    for _, _, _, _, reply in tap.messages:
        for name, tensor in reply.tensors.items():
            assert name in (*state, "levels") or tensor.shape in ((), (10,), (10, 10))
        scalars = dict(reply.scalars)
        figures = scalars.pop("_figures")
        assert all(isinstance(each, int | float) for each in scalars.values())
        for total, _ in figures.values():  # Numbers, or one for each class, pair or bin.
            assert torch.tensor(total).shape in ((), (10,), (10, 10), (15,), (2, 10, 40))
    assert fb.JointClassifier.load_from_checkpoint(run.checkpoint("joint")).transition is None


@pytest.mark.parametrize("moment", [("balance", 1, "share"), ("joint", 3, "train")])
def test_the_weights_are_the_same_after_a_kill_and_on_two_workers(sites, moment):
    plan = fb.Plan(rounds=3, participation=0.75)
    parts = fb.JointTransition(plan, plan), fb.FederatedData(**sites)
    killed(lambda callbacks: fit(*parts, callbacks=callbacks, run_dir="cut"), *moment)
    assert_same_weights(fit(*parts, run_dir="cut"), fit(*parts, trainer={"devices": 2}))


@pytest.mark.parametrize(
    ("annealing", "expected"), [(0, [1, 1, 1, 1]), (1, [1, 1.25, 1.5, 1.75]), (6, [1, 2.5, 3, 3])]
)
def test_the_sharpness_rises_with_the_rounds_up_to_a_limit(monkeypatch, annealing, expected):
    seen = []

    def spy(logits, log_columns, sharpness):
        seen.append(sharpness)
        return sharpened_loss(logits, log_columns, sharpness)

    monkeypatch.setattr("fedbeat.modules.joint_classifier.sharpened_loss", spy)
    plan = fb.Plan(rounds=4, max_steps=1)
    method = fb.JointTransition(plan, plan, caution=0, annealing=annealing)
    fit(method, blobs(np.eye(2), count=90), LINEAR)
    assert seen[::3] == expected  # One step at each of three clients.


def test_with_many_classes_no_file_holds_a_whole_table_and_each_t_comes_back_exactly():
    np.savez("many", x=np.random.default_rng(0).normal(size=(1500, 4)), y=np.arange(1500) % 500)
    plan, network = fb.Plan(rounds=1, max_steps=1), fb.Blueprint("MLP", hidden=[])
    run = fit(fb.JointTransition(plan, plan), fb.FederatedData("many.npz", clients=2), network)
    assert sum(path.stat().st_size for path in run.path.rglob("*.ckpt")) < 4 * 500**2
    transition = checkpoints.load(run.checkpoint("joint", "0"))["transition"]
    torch.testing.assert_close(transition.sum(1), torch.ones(500))
    table = torch.rand(300, 1).repeat(1, 300).index_put_((torch.arange(9),) * 2, torch.rand(9))
    checkpoints.save(Path("own.ckpt"), {"state": {"table": table}})
    assert torch.equal(checkpoints.load(Path("own.ckpt"))["state"]["table"], table)
