"""Held-out rows are really unseen."""

import numpy as np
import pandas as pd
import pytest

import fedbeat as fb
from fedbeat.data.pipeline import load


def frame(count=400, seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "x": random.normal(size=count),
            "town": random.choice(list("pqr"), count),
            "client": random.choice(list("abc"), count),
            "label": random.choice(["no", "yes"], count),
        }
    )


def sides(table, seed=0, site=None, **options):
    """For each row: 0 to train on, 1 held out, and 2 to test on."""
    table.to_csv("d.csv", index=False)
    population, found = (
        load(fb.FederatedData("d.csv", **options), seed, site),
        np.full(len(table), 2),
    )
    for own in population.clients.values():
        found[own.train.rows], found[own.holdout.rows] = 0, 1
    return pd.Series(found, table.index)


@pytest.mark.parametrize("shared", ["content", "text", "id", "patient_id"])
def test_rows_that_belong_together_stay_on_one_side_across_clients(shared, caplog):
    table, group = frame(600), np.arange(600) % 200
    options = {"group_column": shared} if shared == "patient_id" else {"find_groups": False}
    if shared == "content":
        table[["x", "town"]] = table.loc[group, ["x", "town"]].to_numpy()
    else:
        table[shared] = [f"word {each}" for each in group]
    found = sides(table, test_share=0.2, drop_duplicates=False, **options)
    assert (found.groupby(group).nunique() == 1).all()
    assert found.value_counts(normalize=True).tolist() == pytest.approx([0.72, 0.2, 0.08], abs=0.07)
    assert ": 400. Such rows" in caplog.text


def test_copies_under_other_ids_and_repeated_images_stay_together():
    table = pd.concat([frame(200)] * 2, ignore_index=True).assign(id=np.arange(400))
    found = sides(table).to_numpy()
    assert found[:200].tolist() == found[200:].tolist() and found.any()
    images = np.random.default_rng(0).integers(256, size=(100, 2, 2), dtype=np.uint8)
    np.savez("d.npz", x=np.tile(images, (3, 1, 1)), y=np.arange(300) % 2)
    clients = load(fb.FederatedData("d.npz"), 0).clients.values()
    held, trained = (
        {r % 100 for c in clients for r in getattr(c, p).rows.tolist()}
        for p in ("holdout", "train")
    )
    assert held and not held & trained
    assert len(load(fb.FederatedData("d.npz", drop_duplicates=True, holdout=0), 0).pooled) == 100


@pytest.mark.parametrize("seed", range(3))
def test_a_row_keeps_its_side_at_a_site_with_other_rows_in_another_order(seed):
    table = frame(seed=seed)
    whole = sides(table, seed)
    own = table[table.town != "p"].sample(frac=0.5, random_state=seed).iloc[:, ::-1]
    assert sides(own, seed, "site").equals(whole[own.index])
    assert not sides(table, seed + 1).equals(whole)


def test_few_combinations_are_no_copies_and_every_client_trains():
    found = sides(frame().drop(columns="x"))
    assert found.mean() == pytest.approx(0.1, abs=0.05)
    assert not sides(frame(50).assign(client=np.arange(50)), holdout=0.9).any()
