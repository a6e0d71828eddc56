"""With real processes. `pytest -m slow` adds the longer trials."""

import ssl
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from websockets import InvalidStatus
from websockets.sync.client import connect

import fedbeat as fb
from fedbeat.sites.connection.gate import CHALLENGE, PATH, key_proof_headers
from fedbeat.sites.keys import load_site_key, make_keys
from tests.runs import (
    assert_same_weights,
    fit,
    small_fedbeat,
    small_fedmd,
    weights,
)
from tests.sites.federations import NAMES, SLOWLY, config_of

ONE_ROUND = fb.Plan(rounds=1, batch_size=16, lr=0.03)
# A site whose clock is an hour fast.
FAST_CLOCK = """
import time, fedbeat.cli.main as cli
now, time.time = time.time, lambda: now() + 3600
cli.main()
"""
# A site that answers its first rounds of training in one wrong way after another.
FAULTY = """
import time, torch, fedbeat as fb, fedbeat.cli.main as cli
train = fb.Averaging.train
def faulty(self, client, message):
    reply = train(self, client, message)
    tensors, scalars, name = dict(reply.tensors), dict(reply.scalars), next(iter(reply.tensors))
    match client.round:
        case 1: tensors[name] = tensors[name] * torch.nan
        case 2: tensors[name] = tensors[name][1:]
        case 3: scalars["count"] = 10**6
        case 4: tensors["more"] = torch.rand(2**19)
        case 5: raise KeyError("a private word")
        case 6: time.sleep(13)
        case _: scalars["count"] = 0
    return fb.Message(tensors, scalars)
faulty.__name__, fb.Averaging.train = "train", faulty
cli.main()
"""


@pytest.mark.slow
def test_fedbeat_over_tls_equals_the_simulation_and_lets_nothing_else_in(federation):
    federation.opt_out()
    method = small_fedbeat(warmup=ONE_ROUND, estimate=ONE_ROUND, correct=ONE_ROUND, threshold=0.1)
    make_keys(Path("keys"), NAMES, ["127.0.0.1"])
    make_keys(Path("other"), ["west"], ["127.0.0.1"])
    Path("other/west/ca.crt").write_bytes(Path("keys/east/ca.crt").read_bytes())
    Path("west.npz").write_bytes(Path("east.npz").read_bytes())
    config = config_of(method, test="test.npz")
    federation.serve(config, "--keys", "keys/coordinator")
    federation.join("west", "--name", "west", "--keys", "other/west")
    federation.finish("west", status=2)
    assert "has not registered this site's key" in federation.said("west")

    federation.until("coordinator", "Waiting at")
    trust = ssl.create_default_context(cafile="keys/east/ca.crt")
    opening = partial(connect, f"wss://{federation.address}{PATH}", ssl=trust, proxy=None)
    with pytest.raises(InvalidStatus, match="401") as refusal, opening():
        pass
    signed = key_proof_headers(
        refusal.value.response.headers[CHALLENGE], load_site_key(Path("keys/east"))
    )
    with opening(additional_headers=signed):
        pass
    with pytest.raises(InvalidStatus, match="401"), opening(additional_headers=signed):
        pass  # A proof serves once.

    for name in NAMES:
        clock = {"program": ("-c", FAST_CLOCK)} if name == "east" else {}
        federation.join(name, "--keys", f"keys/{name}", **clock)
    federation.finish("coordinator", *NAMES)
    simulated = fit(method, fb.FederatedData("all.npz", "test.npz"))
    for folder in ("coordinator", *NAMES):
        assert_same_weights(folder, simulated)
    assert fb.Run("coordinator").test_accuracy == simulated.test_accuracy
    assert federation.said("east").count("warming up.") == 1
    assert not list(Path("coordinator").glob("*/clients"))
    theirs = [(r["label"], r["score"]) for r in fb.audit(simulated).rows if r["client"] == "east"]
    assert [(row["label"], row["score"]) for row in fb.audit("east").rows] == theirs
    assert fb.Predictor("east")("test.npz") == fb.Predictor(simulated)("test.npz")
    assert fb.report("coordinator", "east", output="report.html").exists()


@pytest.mark.slow
def test_fedmd_equals_the_simulation_although_the_coordinator_is_killed(federation):
    federation.opt_out()
    plans = dict.fromkeys(("public", "private"), ONE_ROUND)
    method = small_fedmd(participants=[], collaborate=fb.Plan(rounds=3), **plans)
    config = config_of(method, public="public.npz")
    federation.serve(config, "--sites", 3, *SLOWLY)
    for name in NAMES:
        federation.join(
            name, *(["--network", "MLP", "--network.hidden", "[37]"] * (name == "east"))
        )
    federation.until("coordinator", "collaborate, round 3 of 3")
    federation.kill("coordinator")
    federation.serve(config, "--sites", 3)
    federation.finish()
    assert "collaborate, round 2 of 3" not in federation.said("coordinator")

    own = [fb.Participant(fb.Blueprint("MLP", hidden=[37]), name="east")]
    method = small_fedmd(participants=own, collaborate=fb.Plan(rounds=3), **plans)
    simulated = fit(method, fb.FederatedData("all.npz", public="public.npz"))
    at_sites = {key: each for name in NAMES for key, each in weights(name).items()}
    torch.testing.assert_close(at_sites, weights(simulated), rtol=0, atol=0)
    assert not any(
        b"MLP" in f.read_bytes() for f in Path("coordinator").rglob("*.*") if f.is_file()
    )
    assert len(fb.Predictor("east")("test.npz")) == 100


@pytest.mark.slow
def test_a_site_that_is_killed_in_each_stage_is_left_out_and_comes_back(federation):
    federation.opt_out()
    plan = fb.Plan(rounds=25, batch_size=16, lr=0.01)
    method = small_fedbeat(warmup=plan, estimate=plan, correct=plan, threshold=0.1)
    config, flags = config_of(method), ("--keys", "keys/coordinator", "--timeout", 20, *SLOWLY)
    make_keys(Path("keys"), NAMES, ["127.0.0.1"])
    federation.serve(config, *flags)
    for name in NAMES:
        federation.join(name, "--keys", f"keys/{name}")
    for name, step in (("east", 1), ("south", 2), ("east", 3)):
        federation.until(name, f"Step {step} of 4")
        federation.kill(name)
        federation.join(name, "--keys", f"keys/{name}")
    federation.until("east", "correct, round")
    federation.kill("east")
    federation.join("east", "--keys", "keys/east")
    federation.until("coordinator", "correct, round 9 of 25")
    federation.kill("coordinator")
    before, said = fb.Run("coordinator").metrics, federation.said("coordinator")
    federation.serve(config, *flags)
    federation.finish()
    assert "Client east is left out of round" in said
    rows = fb.Run("coordinator").metrics
    assert (len(rows), rows[: len(before) - 1]) == (76, before[:-1])
    assert "correct, round 25" in federation.said("east")
    assert fb.Run("east").checkpoint("extract", "east").exists()
    assert_same_weights("east", "coordinator")


@pytest.mark.slow
def test_a_site_that_misses_a_whole_phase_of_fedmd_goes_on_with_its_own_network(federation):
    federation.opt_out()
    plans = {"public": fb.Plan(rounds=15), "private": ONE_ROUND, "collaborate": fb.Plan(rounds=25)}
    config = config_of(small_fedmd(participants=[], **plans), public="public.npz")
    federation.serve(config, "--sites", 3, "--timeout", 10, *SLOWLY)
    for name in NAMES:
        federation.join(name)
    federation.until("east", "public, round 3")
    federation.kill("east")
    federation.until("coordinator", "collaborate, round 2 of 25")
    federation.join("east")
    federation.finish()
    assert "collaborate, round 25" in federation.said("east")
    public, private, last = (
        torch.load(fb.Run("east").checkpoint(stage, "east"))["state_dict"] for stage in plans
    )
    torch.testing.assert_close(private, public, rtol=0, atol=0)
    assert not all(map(torch.equal, last.values(), private.values()))
    assert len(fb.Predictor("east")("test.npz")) == 100


@pytest.mark.slow
def test_bad_and_late_replies_are_refused_by_name_and_never_counted(federation):
    federation.opt_out()
    method = fb.FedAvg(fb.Plan(rounds=12))
    config = {**config_of(method, holdout=0, public="public.npz"), "network": "MLP"}
    federation.serve(config, "--sites", 3, "--timeout", 10, "--max_reply_mb", 1, *SLOWLY)
    for name in NAMES:
        federation.join(name, **({"program": ("-c", FAULTY)} if name == "east" else {}))
    federation.finish()
    said = federation.said("coordinator")
    faults = (
        "not finite",
        "wrong name, shape",
        "claims 1000000",
        "--max_reply_mb",
        "failed",
        "in time",
    )
    for number, fault in enumerate(faults, 1):
        (line,) = [
            each
            for each in said.splitlines()
            if f"warning: Client east is left out of round {number} " in each
        ]
        assert fault in line
    assert "a private word" not in said and "a private word" in federation.said("east")
    away = fb.Availability(absences=[fb.Absence("east", 1)])
    data = fb.FederatedData("all.npz", public="public.npz", holdout=0, availability=away)
    assert_same_weights("coordinator", fit(method, data, "MLP"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("shape", "Client east has the shape [1, 8, 7]"),
        ("class", "only site east has '17'"),
        ("code", "--allow tests.toys.Relay"),
    ],
)
def test_a_mismatch_ends_every_party_and_names_the_site(federation, fault, message):
    federation.opt_out()
    x, y = (np.load("east.npz")[name] for name in "xy")
    np.savez(
        "east.npz", x=x[:, :, : 8 - (fault == "shape")], y=y + 10 * (y == 7) * (fault == "class")
    )
    method = "tests.toys.Relay" if fault == "code" else "FedAvg"
    federation.serve({"method": method}, "--sites", 3)
    for name in NAMES:
        federation.join(name, "--name", name)
    federation.finish(status=2)
    assert all(message in federation.said(name) for name in federation.processes)


@pytest.mark.slow
def test_another_version_is_sent_away_and_the_default_method_runs_with_the_rest(federation):
    federation.opt_out()
    older = "import fedbeat, fedbeat.cli.main as cli; fedbeat.__version__ = '0.0.1'; cli.main()"
    method = fb.JointTransition(ONE_ROUND, joint=fb.Plan(rounds=2))
    federation.serve(config_of(method), "--sites", 3)
    federation.join("east", program=("-c", older))
    federation.finish("east", status=2)
    federation.until("coordinator", "runs fedbeat 0.0.1")
    assert "this site runs fedbeat 0.0.1" in federation.said("east")
    for name in NAMES:
        federation.join(name)
    federation.finish()
    simulated = fit(method, fb.FederatedData("all.npz"))
    assert_same_weights("east", simulated)
    assert fb.audit("east").noise_rates["east"] == fb.audit(simulated).noise_rates["east"]


@pytest.mark.slow
def test_a_run_waits_for_the_only_site_and_plays_its_round_again(federation):
    federation.opt_out()
    method = fb.FedAvg(fb.Plan(rounds=12))
    federation.serve(config_of(method), "--sites", 1, "--timeout", 30, *SLOWLY)
    federation.join("north")
    federation.until("coordinator", "train, round 3 of 12")
    federation.kill("north")
    federation.join("north")
    federation.finish()
    assert_same_weights("north", fit(method, fb.FederatedData("north.npz")))
