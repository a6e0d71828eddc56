import numpy as np
import onnxruntime
import pytest

import fedbeat as fb
from tests.runs import fit, small_fedbeat, small_fedmd

LONG = fb.Plan(rounds=8, epochs=4, optimizer="Adam", lr=0.01)


def blobs(name, count, distance, flipped=0.0, seed=0):
    random = np.random.default_rng(seed)
    true = random.integers(3, size=count)
    x = (distance * np.eye(12)[true] + random.normal(size=(count, 12))).astype("f4")
    labels = (true + (random.random(count) < flipped) * random.integers(1, 3, count)) % 3
    np.savez(name, x=x, y=labels)
    return x, true


def test_an_overconfident_network_is_calibrated_for_test_predict_and_export():
    blobs("d.npz", 900, 1.2)
    x, true = blobs("t.npz", 2000, 1.2, seed=1)
    data = fb.FederatedData("d.npz", "t.npz", clients=2, holdout=0.4)
    run = fit(fb.Calibrated(fb.FedAvg(LONG)), data)
    assert run.figure("train/calibration_error") > 0.15 and run.figure("calibration_error") < 0.05
    assert run.figure("doubt") == 0 and run.figure("train/test_accuracy") == run.test_accuracy
    found = fb.Predictor(run).probabilities(x)
    loss = -np.log(found[range(2000), true]).mean()
    assert loss == pytest.approx(run.figure("test_loss"), rel=1e-4)
    session = onnxruntime.InferenceSession(fb.export(run, "m.onnx"))
    np.testing.assert_allclose(session.run(None, {"input": x})[0], found, atol=1e-4)
    seen, unseen = fb.audit(run).disputed_shares
    assert seen < unseen - 0.1


@pytest.mark.parametrize("flipped", [0, 0.3])
def test_through_t_the_probabilities_are_those_of_the_true_class(flipped):
    blobs("d.npz", 2400, 3, flipped)
    blobs("t.npz", 1000, 3, seed=1)
    short = fb.Plan(rounds=3, optimizer="Adam", lr=0.003)
    data = fb.FederatedData("d.npz", "t.npz", clients=3, holdout=0.3)
    run = fit(fb.Calibrated(fb.JointTransition(short, short)), data)
    assert run.figure("calibration_error") < 0.05
    assert np.mean(list(fb.audit(run).noise_rates.values())) == pytest.approx(flipped, abs=0.05)


def test_it_wraps_fedbeat_and_refuses_a_network_for_each_client(sites, cli):
    run = fit(fb.Calibrated(small_fedbeat()), fb.FederatedData(**sites), "MLP", run_dir="r")
    assert run.finished[-1] == "calibrate" and cli("test r")[0] == cli("fit --run_dir r")[0] == 0
    with pytest.raises(fb.UserError, match="averages one classifier"):
        fit(fb.Calibrated(small_fedmd()), fb.FederatedData(**sites, public=sites["test"]))
