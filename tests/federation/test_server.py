import pytest
import torch

import fedbeat as fb
from fedbeat.federation.aggregation.checks import ReplySpec
from fedbeat.federation.aggregation.sparse_rows import densify, sparse_rows
from tests import toys
from tests.runs import Wiretap, fit, weights

EVERYONE = ("north", "south", "east", "west")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("raise", "the disk is on fire"),
        ("nan", "not finite"),
        ("shape", "wrong name, shape or type"),
        ("type", "wrong name, shape or type"),
        ("missing", "wrong name, shape or type"),
        ("count", "claims 1000000000 samples"),
    ],
)
def test_a_bad_reply_is_left_out_with_a_warning_that_names_the_client(sites, caplog, fault, reason):
    run = fit(toys.Faulty(fault, ("south",)), fb.FederatedData(**sites))
    assert weights(run)["toy/final.ckpt", "value"] == 3 * 3
    assert "Client south is left out of round 1 of toy" in caplog.text
    assert reason in caplog.text


def test_a_round_without_replies_stops_with_the_clients_traceback(sites):
    with pytest.raises(
        fb.UserError, match=r"(?s)4 of 4 .*toys.py.*KeyError: 'the disk is on fire'"
    ):
        fit(toys.Faulty("raise", EVERYONE), fb.FederatedData(**sites))


def test_a_round_needs_the_minimum_of_replies(sites):
    with pytest.raises(fb.UserError, match="1 of 4 clients failed"):
        fit(toys.Faulty("nan", ("west",)), fb.FederatedData(**sites), trainer={"min_replies": 4})


def test_a_share_of_the_clients_is_drawn_anew_each_round():
    tap = Wiretap()
    plan = fb.Plan(rounds=4, participation=0.3, max_steps=1)
    fit(fb.FedAvg(plan), fb.FederatedData("digits"), "MLP", [tap])
    clients = [client for client, *_ in tap.of("train", "train")]
    assert len(clients) == 4 * 3
    assert len({frozenset(clients[start : start + 3]) for start in range(0, 12, 3)}) > 1


def test_bytes_are_counted_each_way():
    data = fb.FederatedData("digits", clients=3, holdout=0)
    run = fit(fb.FedAvg(fb.Plan(rounds=1)), data, fb.Blueprint("MLP", hidden=[]))
    model = 4 * (64 * 10 + 10)
    assert run.metrics[0]["bytes_down"] == 3 * (model + len("{}"))
    assert 3 * model < run.metrics[0]["bytes_up"] < 3 * (model + 100)


def test_a_round_in_which_everyone_is_away_changes_nothing(sites):
    away = fb.Availability(absences=[fb.Absence(name, 2, 2) for name in EVERYONE])
    data = fb.FederatedData(**sites, availability=away)
    first, second, third = fit(fb.FedAvg(fb.Plan(rounds=3)), data, "MLP").metrics
    assert second["bytes_up"] == 0
    assert first["test_loss"] == second["test_loss"] != third["test_loss"]


@pytest.mark.parametrize(
    ("rows", "shape", "is_sound"),
    [
        ([2, 0], (2, 3), True),
        ([], (0, 3), True),
        ([4], (1, 3), False),
        ([-1], (1, 3), False),
        ([0], (1, 2), False),
        ([0], (2, 3), False),
    ],
)
def test_a_reply_may_hold_only_some_rows_of_a_tensor(rows, shape, is_sound):
    like, tensors = (
        {"x": torch.zeros(4, 3)},
        sparse_rows("x", torch.tensor(rows), torch.ones(shape)),
    )
    assert (ReplySpec(like, ()).find_fault(fb.Message(tensors), 1, 0) is None) == is_sound
    if is_sound:
        assert densify(tensors, like)["x"].tolist() == [
            [float(row in rows)] * 3 for row in range(4)
        ]
