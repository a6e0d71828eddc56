import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import fedbeat as fb
from fedbeat.noise.contradiction import (
    Agreement,
    ClassSums,
    Geometry,
    find_contradiction,
    recoding_gain,
)
from tests.runs import Wiretap, assert_same_weights, fit

LINEAR = fb.Auto(trees=False, correct=False)


def sites(sizes, classes=2, width=4, distance=3.0, shares=None):
    """Return inputs, true labels and clients. Any two classes' means are `distance` apart."""
    random = np.random.default_rng(0)
    client = np.repeat([f"c{number}" for number in range(len(sizes))], sizes)
    y = random.choice(classes, len(client), p=shares)
    means = np.linalg.qr(random.normal(size=(width, classes)))[0].T * distance / 2**0.5
    return (means[y] + random.normal(size=(len(y), width))).astype("f4"), y, client


def outvoted(x, y, client, method=LINEAR, **options):
    np.savez("sites.npz", x=x, y=y, client=client)
    return named_by(fit(method, fb.FederatedData("sites.npz", holdout=0), **options))


def named_by(run):
    by_stage = [stage["clients"] for stage in run.summary["stages"].values()]
    return {name for clients in by_stage for name in clients if "outvoted" in clients[name]}


def test_the_others_model_is_scikit_learns_discriminant_without_the_client():
    x, y, client = sites([4000, 4000], width=3)
    x[client == "c0"] += np.float32([5, 0, 0])  # Its offset must not bend the direction.
    is_own = client == "c0"
    total, own = ClassSums.of([x], y, 2), ClassSums.of([x[is_own]], y[is_own], 2)
    others, products = total - own, x.T.astype(float) @ x
    difference = np.diff(others.inputs / others.counts[:, None], axis=0)
    (direction,) = Geometry.of(total, 0, products).whiten(difference, own)
    (expected,) = LinearDiscriminantAnalysis().fit(x[~is_own], y[~is_own]).coef_
    assert direction @ expected / np.linalg.norm(direction) / np.linalg.norm(expected) > 0.999


@pytest.mark.parametrize("looks_like", [{0: 1, 1: 0}, {0: 1, 1: 2, 2: 0}])
def test_the_gain_of_recoding_shuffled_labels_is_standard_normal(looks_like):
    random = np.random.default_rng(0)
    scores, labels = random.normal([0, 5, 9], [1, 2, 3], (70, 3)), np.arange(70) % 7 // 3
    gains = [recoding_gain(scores, random.permutation(labels), looks_like) for _ in range(400)]
    z_scores = [gain / error for gain, error, _ in gains]
    assert (np.mean(z_scores), np.std(z_scores)) == pytest.approx((0, 1), abs=0.15)


def test_a_swapped_client_with_most_of_the_rows_is_the_one_left_out():
    x, y, client = sites([600, 150, 150, 100])
    assert outvoted(x, np.where(client == "c0", 1 - y, y), client) == {"c0"}


@pytest.mark.parametrize("codes", [[1, 0, 2, 3, 4], [1, 2, 3, 4, 0]])
def test_two_exchanged_codes_or_a_shift_are_found_and_random_labels_are_not(codes, caplog):
    x, y, client = sites([200] * 4, classes=5, width=6)
    y = np.where(client == "c1", np.array(codes)[y], y)
    y[client == "c2"] = np.random.default_rng(1).integers(5, size=200)
    assert outvoted(x, y, client) == {"c1"}
    assert "its '1' looks like their '0'" in caplog.text


@pytest.mark.parametrize(
    ("share", "is_true", "expected"),
    [(0.19, True, set()), (0.19, False, {"c3"}), (0.5, False, {"c3"})],
)
def test_one_label_for_all_is_outvoted_unless_it_is_a_registry_of_cases(share, is_true, expected):
    x, y, client = sites([400, 400, 400, 1000], distance=1.5, shares=[1 - share, share])
    candidates = np.flatnonzero((client == "c3") & ((y == 1) | (not is_true)))
    kept = np.concatenate([np.flatnonzero(client != "c3"), candidates[: 150 if is_true else 300]])
    y[client == "c3"] = 1
    assert outvoted(x[kept], y[kept], client[kept]) == expected


@pytest.mark.parametrize(
    ("swapped", "said"),
    [(["c0"], "c0 and c1 contradict each other"), (["c0", "c1"], "Neither side has a majority")],
)
def test_half_of_the_clients_cannot_outvote_the_other_half(swapped, said, caplog):
    x, y, client = sites([150] * 2 * len(swapped))
    assert not outvoted(x, np.where(np.isin(client, swapped), 1 - y, y), client)
    assert said in caplog.text


def test_a_sound_client_is_not_outvoted_by_others_whose_labels_say_nothing():
    random = np.random.default_rng(0)
    for _ in range(30):
        x, client = random.normal(size=(900, 4)).astype("f4"), np.arange(900) % 3
        y = np.where(client == 0, x[:, 0] + x[:, 1] > 0, random.integers(2, size=900))
        total, own = ClassSums.of([x], y, 2), ClassSums.of([x[::3]], y[::3], 2)
        geometry = Geometry.of(total, float((x**2).sum()), x.T @ x)
        assert find_contradiction([x[::3]], y[::3], own, total - own, geometry, 3) in (
            None,
            Agreement(),
        )


def test_one_client_cannot_outvote_another_while_the_third_says_nothing(caplog):
    x, y, client = sites([300] * 3)
    y = np.select([client == "c0", client == "c1"], [1 - y, np.arange(900) % 2], y)
    assert not outvoted(x, y, client) and "contradict" in caplog.text


def test_many_small_clients_are_outvoted_together():
    x, y, client = sites([40] * 60, distance=4)
    swapped = {f"c{number}" for number in range(5)}
    y = np.where(np.isin(client, list(swapped)), 1 - y, y)
    assert outvoted(x, y, client) == swapped


def test_vectors_too_wide_for_their_products_are_judged():
    x, y, client = sites([100] * 3, width=1100, distance=8)
    assert outvoted(x, np.where(client == "c2", 1 - y, y), client) == {"c2"}


def test_a_network_is_judged_by_its_logits():
    x, y, client = sites([200] * 4, classes=3)
    plan = fb.Plan(rounds=1, lr=0.1, epochs=3)
    y = np.where(client == "c1", np.array([1, 0, 2])[y], y)
    assert outvoted(x, y, client, fb.JointTransition(plan, plan)) == {"c1"}


def test_texts_are_judged_alike_in_batches_and_one_client_at_a_time():
    random = np.random.default_rng(0)
    y, client = random.integers(2, size=240), np.repeat(list("abcd"), 60)
    words = np.array([["good", "fine", "film", "plot"], ["poor", "dull", "film", "plot"]])
    texts = [" ".join(random.choice(words[label], 5)) for label in y]
    table = {"text": texts, "label": np.where(client == "b", 1 - y, y), "client": client}
    pd.DataFrame(table).to_csv("texts.csv", index=False)
    data = fb.FederatedData("texts.csv")
    batched, alone = fit(LINEAR, data), fit(LINEAR, data, None, Wiretap(), {"devices": 2})
    assert named_by(batched) == named_by(alone) == {"b"}
    assert_same_weights(batched, alone)
