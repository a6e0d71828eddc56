import numpy as np
import pytest
import torch

import fedbeat as fb
from fedbeat.data.description.exchange import agree, describe, describe_shared, summarize_client
from fedbeat.data.pipeline import load
from fedbeat.data.readers.dispatch import read
from tests.published import images, write_sentiment140


def test_a_bare_file_gets_no_noise_and_its_own_clients(sites):
    population = load(fb.FederatedData(**sites), 0)
    sizes = {name: len(own.train) + len(own.holdout) for name, own in population.clients.items()}
    assert sizes == {"east": 41, "north": 150, "south": 90, "west": 9}
    pooled = population.pooled
    assert pooled.labels.tolist() == np.load(sites["source"])["y"][pooled.rows].tolist()
    assert pooled.inputs.take(pooled.rows).dtype == torch.uint8
    assert population.truth is None


def test_a_client_holds_out_the_same_samples_alone_as_among_others(sites):
    arrays = np.load(sites["source"])
    np.savez(
        "south.npz", **{name: each[arrays["client"] == "south"] for name, each in arrays.items()}
    )
    alone, among = (
        load(fb.FederatedData(path), 3).clients["south"].holdout
        for path in ("south.npz", sites["source"])
    )
    assert alone.inputs.take(alone.rows).equal(among.inputs.take(among.rows))


def test_scaling_from_the_clients_aggregates_equals_that_of_the_pooled_rows():
    x = np.random.default_rng(0).normal([1e4, 0, 5], [2, 1e-3, 0], size=(700, 3))
    np.savez("d.npz", x=x, y=np.arange(700) % 2, client=x[:, 0] > 1e4 + 2)
    description = describe(load(fb.FederatedData("d.npz", holdout=0), 0))
    np.testing.assert_allclose(description.mean, x.mean(0), rtol=1e-5)
    np.testing.assert_allclose(description.deviation, [*x.std(0)[:2], 1], rtol=1e-4)


def test_clients_that_disagree_on_their_classes_are_named(sites):
    population = load(fb.FederatedData(**sites), 0)
    accounts = {name: summarize_client(population, name) for name in population.clients}
    accounts["west"]["classes"].pop()
    with pytest.raises(fb.UserError, match="Client west has the classes"):
        agree(accounts, describe_shared(population), ask=None)


def test_test_labels_are_matched_by_name():
    np.savez("d.npz", x=np.eye(3), y=[10, 2, 7])
    np.savez("t.npz", x=np.eye(3)[:2], y=[10.0, 7.0])
    population = load(fb.FederatedData("d.npz", "t.npz", clients=1), 0)
    assert population.classes == ("2", "7", "10")
    assert population.test.labels.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.eye(3), "y": [0, 1, 5]}, r"classes that the training data lacks: \['5'\]"),
        (
            {"x": np.eye(2), "y": [0, 1]},
            r"shape \(2,\), but the clients' data holds vectors of shape \(3,\)",
        ),
        ({"x": np.eye(3)}, "has no labels"),
    ],
)
def test_test_data_that_does_not_suit_is_refused(arrays, message):
    np.savez("d.npz", x=np.eye(3), y=[0, 1, 1])
    np.savez("t.npz", **arrays)
    with pytest.raises(fb.UserError, match=message):
        load(fb.FederatedData("d.npz", "t.npz", clients=1), 0)


def test_classes_are_chosen_by_name_or_position():
    population = load(fb.FederatedData("digits", classes=["7", 3]), 0)
    assert population.classes == ("7", "3")
    assert (read("digits").y[population.pooled.rows] == 7).tolist() == (
        population.pooled.labels == 0
    ).tolist()
    assert set(population.test.labels.tolist()) == {0, 1}


@pytest.mark.parametrize(
    ("public", "shared", "extra", "labels"),
    [
        ([0, 1, 2], None, ("0", "1", "2"), [2, 3, 4]),
        ([0, 1, 2], True, ("2",), [0, 1, 2]),
        ([1, 0, 1], None, (), [1, 0, 1]),
    ],
)
def test_one_head_covers_the_private_and_the_public_classes(public, shared, extra, labels):
    np.savez("d.npz", x=images(3, 4, 4), y=[0, 1, 1])
    np.savez("p.npz", x=images(3, 4, 4), y=public)
    population = load(
        fb.FederatedData("d.npz", public="p.npz", clients=1, shared_classes=shared), 0
    )
    assert (population.public_classes, population.public.labels.tolist()) == (extra, labels)


def tweets(path, **options):
    return load(fb.FederatedData(path, test_share=0.1, public_share=0.2, holdout=0, **options), 0)


def test_tweets_are_split_by_sorted_user_and_every_part_holds_both_classes(tmp_path):
    path = write_sentiment140(tmp_path / "tweets.csv", count=2000)
    population, users = tweets(path), read(str(path)).fields["user"]
    parts = [
        population.public,
        *(own.train for own in population.clients.values()),
        population.test,
    ]
    names = [sorted(set(users[part.rows])) for part in parts]
    in_order = [name for own in names for name in own]
    assert in_order == sorted(set(users))
    assert [len(part) for part in parts] == pytest.approx([360, *[144] * 10, 200], abs=35)
    assert all(set(part.labels.tolist()) == {0, 1} for part in parts)


def test_the_vocabulary_holds_no_private_word(tmp_path):
    path = write_sentiment140(tmp_path / "tweets.csv", count=2000)
    population, users = tweets(path), read(str(path)).fields["user"]
    secrets = {word for word in population.tokenizer.vocabulary if word.startswith("secret")}
    assert secrets == {f"secret{user}" for user in users[population.public.rows]}
    assert load(fb.FederatedData(path), 0).tokenizer.vocabulary is None


def test_texts_without_users_lose_their_duplicates_and_are_split_by_row(tmp_path):
    rows = "".join(f"{number // 100},word{number}\n" for number in [*range(200), *range(50)])
    (tmp_path / "texts.csv").write_text("label,text\n" + rows)
    population = tweets("texts.csv")
    parts = population.public, population.pooled, population.test
    assert [len(part) for part in parts] == pytest.approx([36, 144, 20], abs=10)
    assert sorted(torch.cat([part.rows for part in parts])) == list(range(200))


def test_labels_that_look_alike_are_reported_and_two_encodings_of_a_letter_are_one(caplog):
    np.savez("d.npz", x=np.eye(5), y=["cat", "caf\u00e9", "Cat", "cafe\u0301", "cat"])
    assert load(fb.FederatedData("d.npz", clients=1), 0).classes == ("Cat", "café", "cat")
    assert "'Cat' and 'cat' look alike, but count as different classes: row 2" in caplog.text
