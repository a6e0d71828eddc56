from dataclasses import replace
from math import inf, log

import pytest
import torch

import fedbeat as fb
from fedbeat.methods.baselines.rhfl import log_confidence, mean_of_peers
from tests.runs import assert_same_weights, fit, killed

PLAN = fb.Plan(rounds=3, epochs=2, optimizer="Adam", lr=0.01)
PARTICIPANTS = [fb.Participant("MLP"), fb.Participant(fb.Blueprint("MLP", dropout=0.2))]
METHOD = fb.RHFL(PARTICIPANTS, PLAN, PLAN, PLAN)


def test_confidence_is_a_clients_share_of_the_relative_falls_in_loss():
    earlier, losses = {"a": 2.0, "b": 2.5, "away": 1.0}, {"a": 1.0, "b": 2.0, "new": 3.0}
    expected = [0.5 * 1 / 1.25, 0.5 * 0.25 / 1.25, 0]
    assert log_confidence(earlier, losses, 0.5).tolist() == pytest.approx(expected)
    assert log_confidence({}, losses, 0.5).tolist() == [0, 0, 0]


def test_a_client_learns_the_weighted_mean_of_the_others():
    probabilities = torch.tensor([[[1.0, 0]], [[0.2, 0.8]], [[0.6, 0.4]]])
    target = mean_of_peers(probabilities, torch.tensor([500, log(3), 0]), client=0)
    assert target[0].tolist() == pytest.approx([0.3, 0.7])
    assert mean_of_peers(probabilities, torch.tensor([0, -inf, -inf]), client=0) is None


def test_clients_learn_classes_that_they_have_never_seen_only_from_their_peers():
    data = fb.FederatedData(
        "digits", clients=10, split=fb.SomeClasses(5), public_share=0.3, public_labels=False
    )
    brief = replace(PLAN, rounds=1, max_steps=1)
    method = replace(METHOD, collaborate=brief, digest=replace(PLAN, epochs=5, batch_size=64))
    run = fit(method, data)
    assert run.summary["stages"]["private"]["test_accuracy"] < 0.55
    assert run.test_accuracy > 0.6


def test_a_killed_run_resumes_on_two_workers_to_the_same_weights(sites):
    data = fb.FederatedData(**sites, public=sites["test"], noise=fb.Symmetric(0.2))
    killed(lambda calls: fit(METHOD, data, None, calls, run_dir="run"), "collaborate", 2, "learn")
    assert_same_weights(fit(METHOD, data, trainer={"devices": 2}, run_dir="run"), fit(METHOD, data))


def test_rhfl_is_refused_without_public_data():
    with pytest.raises(fb.UserError, match="RHFL needs public data"):
        fit(fb.RHFL(), fb.FederatedData("digits"))
