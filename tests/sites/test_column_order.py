"""Nothing that sites sum depends on the order of one site's columns, classes or categories."""

from pathlib import Path

import numpy as np
import pytest
import torch

import fedbeat as fb
from fedbeat.federation.private import guard
from tests.hospitals import patients
from tests.runs import weights
from tests.sites.federations import NAMES
from tests.sites.test_privacy import METHOD, serve, site

PRIVACY = {"open": None, "secure": fb.Privacy(secure=True), "epsilon": fb.Privacy(epsilon=50)}


def assert_order_does_not_matter(privacy, method, columns=None, **options):
    """Train twice. The second time, the last site has its columns and its rows reversed."""
    runs = []
    for number in range(2):
        for seed, name in enumerate(NAMES):
            rows = patients(60, np.random.default_rng(seed)).assign(**columns or {})
            is_reversed = number and name == NAMES[-1]
            (rows.iloc[::-1, ::-1] if is_reversed else rows).to_csv(f"{name}.csv", index=False)
        sites = [site(name, folder=f"{name}{number}") for name in NAMES]
        runs.append(serve(sites, privacy, f"run{number}", method, classes=["yes", "no"], **options))
    first, second = (run.data["description"] for run in runs)
    assert first["columns"] == second["columns"] and first["classes"] == second["classes"]
    for scale in ("mean", "deviation"):
        assert second[scale] == pytest.approx(first[scale], rel=1e-5)
    torch.testing.assert_close(weights(runs[1]), weights(runs[0]), rtol=1e-3, atol=1e-4)
    return first


@pytest.fixture(autouse=True)
def _without_noise(monkeypatch):
    monkeypatch.setattr(guard, "secret_normal", torch.zeros)
    monkeypatch.setattr("fedbeat.methods.auto.PRIVATE_ROUNDS", 1)


@pytest.mark.parametrize(
    "privacy", ["open", pytest.param("secure", marks=pytest.mark.slow), "epsilon"]
)
def test_a_table_gives_the_same_scaling_and_model(privacy):
    full_batch = fb.FedAvg(fb.Plan(rounds=1, batch_size=100))
    described = assert_order_does_not_matter(PRIVACY[privacy], full_batch)
    assert 40 < described["mean"][0] < 65  # The ages are from 30 to 74.


@pytest.mark.slow
def test_columns_beside_a_text_give_the_same_pairs_of_words():
    assert_order_does_not_matter(PRIVACY["epsilon"], fb.Auto(), {"text": "seen today"})
    assert len(fb.audit(f"{NAMES[-1]}1").noise_rates) == 1


def test_a_public_table_is_the_same_to_all_sites():
    for seed, name in enumerate([*NAMES, "public"]):
        rows = patients(30, np.random.default_rng(seed))
        (rows.iloc[:, ::-1] if seed == 1 else rows).to_csv(f"{name}.csv", index=False)
    run = serve([site(name) for name in NAMES], None, method=METHOD, public=Path("public.csv"))
    assert run.data["description"]["public_size"] == 30
