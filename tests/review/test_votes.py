"""Finding items, and joining their votes."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import fedbeat as fb
from fedbeat.data.options import PrivateData
from fedbeat.data.pipeline import load
from fedbeat.noise.votes import fewest_wrong, infer_classes
from fedbeat.review.votes import join_votes

NAMED = {"item_column": "song", "annotator_column": "rater"}


def crowd(accuracies=(0.95, 0.8, 0.6, 0.25), items=150, classes=4, seed=0):
    """Return a table in which every rater votes on every song, and each row's true class."""
    random = np.random.default_rng(seed)
    song, rater = np.divmod(np.arange(items * len(accuracies)), len(accuracies))
    truth = random.integers(classes, size=items)[song]
    is_right = random.random(len(song)) < np.array(accuracies)[rater]
    label = np.where(is_right, truth, (truth + random.integers(1, classes, len(song))) % classes)
    table = pd.DataFrame(random.normal(size=(items, 3))[song], columns=["a", "b", "c"])
    return table.assign(song=song, rater=[f"r{number}" for number in rater], label=label), truth


def loaded(table, **options):
    table.to_csv("votes.csv", index=False)
    return load(fb.FederatedData("votes.csv", **options), seed=0)


def joined(population, checks=()):
    """Join the votes with a model that knows nothing. `checks` maps rows to checked labels."""
    checks, scored = dict(checks), {}
    for name, client in population.clients.items():
        rows = torch.cat([client.train.rows, client.holdout.rows])
        labels = [checks.get(row, population.source.y[row]) for row in rows.tolist()]
        scored[name] = SimpleNamespace(
            is_test=torch.zeros(len(rows), dtype=torch.bool),
            rows=rows,
            labels=torch.tensor(labels),
            logits=torch.zeros(len(rows), len(population.classes)),
            is_checked=torch.tensor([row in checks for row in rows.tolist()]),
        )
    return join_votes(population, scored)


def contested_rows(table, **options):
    votes = joined(loaded(table, **options))
    return [] if votes is None else sorted(votes.rows[votes.is_contested].tolist())


def test_reliable_annotators_outweigh_a_majority_of_guessers():
    table, truth = crowd((0.95, 0.9, 0.85, 0.25, 0.25, 0.25, 0.25, 0.25))
    votes = joined(loaded(table, **NAMED))
    majority = table.groupby("song").label.transform(lambda labels: labels.mode()[0])
    accuracy = np.mean(votes.posterior.argmax(1).numpy() == truth[votes.rows])
    assert accuracy > 0.94 > 0.88 > np.mean(majority == truth)
    for name, share in (table.label != truth).groupby(table.rater).mean().items():
        assert votes.annotators[name] == pytest.approx((150, share), abs=0.08)


def test_scores_are_calibrated():
    table, truth = crowd(items=1000)
    votes = joined(loaded(table, **NAMED))
    labels = table.label.to_numpy()[votes.rows]
    scores = 1 - votes.posterior.numpy()[np.arange(len(labels)), labels]
    gaps = np.bincount((10 * scores).astype(int), scores - (labels != truth[votes.rows]))
    assert np.abs(gaps).sum() / len(scores) < 0.05


def test_mistakes_that_the_model_foresees_cast_doubt_on_unanimous_items():
    count = 900
    items, voters = torch.arange(count).repeat_interleave(3), torch.arange(3).repeat(count)
    truth, difficulty = (torch.arange(count) % 2)[items], torch.rand(count)
    votes = truth ^ (torch.rand(len(items)) < 0.45 * difficulty[items] ** 2)
    is_unanimous = (votes.view(count, 3) == truth.view(count, 3)).all(1)

    def doubt(seen_difficulty):
        margin = (4 * (1.1 - seen_difficulty))[items] * (2 * truth - 1)
        logits = torch.stack([torch.zeros_like(margin), margin], 1)
        arguments = items, voters, votes, torch.ones(len(items)), logits, -torch.ones_like(items)
        return infer_classes(*arguments).amin(1)[is_unanimous].mean()

    assert doubt(difficulty) > 2 * doubt(difficulty.flip(0))


def test_checks_settle_their_items_and_show_whom_to_believe():
    table, truth = crowd((1.0, 1.0, 1.0), classes=2)
    table.loc[table.rater != "r0", "label"] = 1 - table.label  # Two raters swap the classes.
    population = loaded(table, **NAMED)
    assert joined(population).annotators["r0"].wrong_share > 0.9
    votes = joined(population, {row: truth[row] for row in range(1, 90, 3)})
    belief = votes.posterior[np.arange(len(truth)), truth[votes.rows]]
    assert (belief[votes.rows < 90] == 1).all() and (belief > 0.5).all()
    assert votes.annotators["r1"].wrong_share > 0.9  # Its corrected votes count as they were cast.


def test_repeating_a_vote_gives_it_no_more_weight():
    table, _ = crowd()
    once = joined(loaded(table, **NAMED))
    again = joined(loaded(pd.concat([table, *[table[table.rater == "r3"]] * 4]), **NAMED))
    first, second = (votes.posterior[votes.rows.argsort()[: len(table)]] for votes in (once, again))
    assert (first - second).abs().mean() < 0.02


def test_fewest_wrong_counts_all_but_the_commonest_class():
    items, votes = torch.tensor([0, 0, 0, 1, 1, 2]), torch.tensor([2, 2, 0, 0, 1, 1])
    assert fewest_wrong(items, votes).tolist() == [0, 0, 1, 0.5, 0.5, 0]


@pytest.mark.parametrize("seed", range(25))
def test_any_votes_give_distributions_that_keep_checks_and_ignore_the_order_of_rows(seed):
    torch.manual_seed(seed)
    count, classes = int(torch.randint(2, 60, ())), int(torch.randint(2, 9, ()))
    items, voters = (
        torch.randint(1 + seed % limit, (count,)).unique(return_inverse=True)[1]
        for limit in (20, 6)
    )
    votes = torch.randint(classes if seed % 5 else 1, (count,))
    truth = torch.randint(classes, (count,))[items]
    checks = torch.where(torch.rand(count) < seed % 3 / 8, truth, -1)
    weights, logits = (checks < 0).float(), torch.randn(count, classes) * 10 ** (seed % 4 - 1)
    arguments, order = (items, voters, votes, weights, logits, checks), torch.randperm(count)
    posterior = infer_classes(*arguments)
    assert posterior.min() >= 0 and torch.allclose(posterior.sum(1), torch.tensor(1.0))
    assert (posterior[items, truth][checks >= 0] == 1).all()
    assert torch.allclose(infer_classes(*(part[order] for part in arguments)), posterior, atol=0.01)
    assert fewest_wrong(items, votes).sum() <= (votes != truth).sum() + 1e-9


def test_no_tensor_outgrows_votes_times_classes():
    count, classes, sizes = 60, 500, []

    class Measure(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    rows = torch.arange(count)
    logits = torch.randn(count, classes)
    with Measure():
        infer_classes(rows // 3, rows % 20, rows * 8, torch.ones(count), logits, rows * 0 - 1)
    assert max(sizes) == count * classes


def test_named_columns_are_no_features_and_keep_an_item_on_one_side():
    table, _ = crowd()
    table = table.assign(a=np.random.default_rng(0).normal(size=len(table)))
    table = table.rename(columns={"rater": "user", "song": "record_id"})
    options = {"item_column": "Record_ID", "annotator_column": "user", "test_share": 0.2}
    population = loaded(table, clients=2, **options)
    assert [column.name for column in population.source.records.columns] == ["a", "b", "c"]
    assert population.source.found_group is None
    side = np.zeros(len(table))
    side[population.pooled.rows], side[population.test.rows] = 1, 2
    by_item = table.assign(side=side, fold=population.fold_draws).groupby("record_id")
    assert set(side) == {0, 1, 2} and (by_item[["side", "fold"]].nunique() == 1).all(axis=None)


def test_a_share_for_testing_drops_no_votes_on_texts():
    table, _ = crowd()
    table = table[["rater", "label"]].assign(text=[f"Song number {n}" for n in table.song])
    population = loaded(table, annotator_column="rater", test_share=0.2, holdout=0)
    assert len(population.pooled) + len(population.test) == len(table)


@pytest.mark.parametrize("option", ["annotator_column", "client_column"])
def test_voters_who_share_a_detailed_input_vote_on_one_item(option):
    table = crowd()[0].drop(columns="song").drop([1, 2, 3])
    assert contested_rows(table, **{option: "rater"}) == list(range(1, len(table)))


def test_single_votes_are_left_alone_where_few_items_have_several():
    table = crowd()[0].query("song < 5 or rater == 'r0'")
    assert sorted(joined(loaded(table, **NAMED)).rows.tolist()) == list(range(20))


def test_clients_that_were_drawn_by_chance_are_no_voters():
    assert contested_rows(crowd()[0].drop(columns=["song", "rater"])) == []


def test_equal_rows_that_never_disagree_are_copies():
    table, truth = crowd()
    table = table.assign(label=truth).drop(columns="song")
    assert contested_rows(table, client_column="rater") == []


@pytest.mark.parametrize("column", ["patient_id", "id"])
def test_visits_and_repeated_ids_are_no_items(column):
    table = crowd()[0].rename(columns={"song": column})
    table["a"] += np.random.default_rng(0).normal(size=len(table))
    assert contested_rows(table, client_column="rater") == []


@pytest.mark.parametrize(("columns", "values"), [(1, 900), (2, 40), (3, 3), (6, 4), (14, 2)])
def test_rows_that_match_by_chance_are_no_items(columns, values):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.integers(values, size=(600, columns))).add_prefix("x")
    table = table.assign(client=random.integers(30, size=600), label=random.integers(2, size=600))
    assert table.duplicated(list(table.columns[:columns])).any()
    assert contested_rows(table) == []


def test_a_blank_row_is_no_item():
    table = crowd()[0].drop(columns="song")
    table[["a", "b", "c"]] = np.random.default_rng(0).normal(size=(len(table), 3))
    table.loc[:1, ["a", "b", "c", "label"]] = [[np.nan, np.nan, 1, 0], [np.nan, np.nan, 1, 1]]
    assert contested_rows(table.iloc[:60], client_column="rater") == []


def test_short_and_stock_texts_are_no_items():
    long = "The scan shows a shadow on the left lung, which has grown since May"
    stock = "No acute findings. Please compare with the earlier images if there are any."
    texts = [long, long, "Normal.", "Normal.", *[stock] * 8, *(f"Case {n}" for n in range(40))]
    table = pd.DataFrame({"text": texts, "client": [0, 1] * 26, "label": [0, 1] * 26})
    assert contested_rows(table) == [0, 1]


def test_images_are_items_unless_they_are_blank():
    x = np.random.default_rng(0).integers(256, size=(40, 8, 8), dtype=np.uint8)
    x[1], x[2:4] = x[0], 255
    np.savez("images.npz", x=x, y=np.arange(40) % 2, rater=np.arange(40) % 4)
    votes = joined(load(fb.FederatedData("images.npz", annotator_column="rater"), 0))
    assert sorted(votes.rows.tolist()) == [0, 1]


def test_empty_cells_name_no_item_and_no_annotator():
    table = crowd()[0].astype({"song": object})
    table.loc[:3, ["song", "rater"]] = None
    votes = joined(loaded(table, **NAMED))
    assert sorted(votes.rows[~votes.is_contested].tolist()) == [0, 1, 2, 3]
    assert {name: rater.votes for name, rater in votes.annotators.items()} == dict.fromkeys(
        ["r0", "r1", "r2", "r3"], 149
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"item_column": "tune"}, "tune"),
        ({"item_column": "song", "features": ["a", "Song"]}, "'song' has two roles"),
        ({"item_column": "song", "annotator_column": "song"}, "'song' has two roles"),
    ],
)
def test_an_unfit_column_is_refused(options, message):
    with pytest.raises(fb.UserError, match=message):
        loaded(crowd()[0], **options)


def test_epsilon_must_protect_whole_items():
    with pytest.raises(fb.UserError, match="group_column song"):
        PrivateData("votes.csv", item_column="song")
    PrivateData("votes.csv", item_column="song", group_column="song")
