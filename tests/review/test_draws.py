"""Drawing rows to check, and what the verdicts then say of all rows. No model is trained here."""

import numpy as np
import pytest
import torch

from fedbeat.data.verdicts.checks import Checks, Draw, sampling_weights
from fedbeat.data.verdicts.shares import CheckSums, WrongShare, check_terms
from fedbeat.review.budget import draw_rows

ROWS = 2000
CLIENTS = np.arange(ROWS) % 7 // 3
# Rows are sorted by suspicion, so wrong labels gather at the top.
IS_WRONG = np.random.default_rng(0).random(ROWS) < 0.1 + 0.8 * np.exp(-np.arange(ROWS) / 200)


def checked(draws, is_wrong=IS_WRONG):
    given = torch.zeros(len(is_wrong), dtype=torch.long)
    labels = given.clone()
    labels[list(draws)] = torch.from_numpy(is_wrong[list(draws)]).long()
    return Checks.of(labels, given, draws)


def share_of(draws, is_wrong=IS_WRONG):
    return WrongShare.of(CheckSums(*check_terms(checked(draws, is_wrong)).sum(0).tolist()))


def review(earlier, budget, answered, random):
    unchecked = np.setdiff1d(np.arange(ROWS), list(earlier))
    drawn = draw_rows(CLIENTS[unchecked], budget, len(earlier), random)[:answered]
    return earlier | {int(unchecked[position]): draw for position, _, draw in drawn}


def test_any_budget_is_kept_and_the_chances_account_for_every_row():
    random = np.random.default_rng(0)
    for _ in range(200):
        rows, budget = random.integers(1, 600, 2).tolist()
        clients = random.integers(random.integers(1, 30), size=rows) ** 2 // 9
        drawn = draw_rows(clients, budget, 1, random)
        assert len({position for position, _, _ in drawn}) == len(drawn) == min(rows, budget)
        assert sum(1 / chance for _, chance, _ in drawn) == pytest.approx(rows)
        assert all(Draw.parse(str(draw)) == draw for _, _, draw in drawn)


def test_rows_are_drawn_as_often_as_their_chances_say_and_suspects_more_often():
    random, hits, chances = np.random.default_rng(0), np.zeros(400), np.zeros(400)
    for _ in range(400):
        for position, chance, _ in draw_rows(CLIENTS[:400], 40, 1, random):
            hits[position] += 1 / 400
            chances[position] = chance
    assert np.abs(hits - chances).max() < 0.08
    assert chances[:28].min() >= 0.5 and 0.05 < chances[28:].min() <= chances[28:].max() < 0.09


@pytest.mark.parametrize(
    "reviews", [[(200, 200)], [(200, 90)], [(100, 100), (100, 40), (60, 60)]], ids=str
)
@pytest.mark.parametrize("picked", [0, 100])
def test_the_estimate_is_unbiased_and_its_interval_covers_the_truth(reviews, picked):
    random, shares = np.random.default_rng(1), []
    for _ in range(150):
        draws = dict.fromkeys(range(picked), Draw(0))  # The top suspects, checked by hand.
        for budget, answered in reviews:
            draws = review(draws, budget, answered, random)
        shares.append(share_of(draws))
    truth = IS_WRONG.mean()
    assert np.mean([share.estimate for share in shares]) == pytest.approx(truth, abs=0.01)
    assert np.mean([share.low <= truth <= share.high for share in shares]) >= 0.92
    assert np.mean([share.high - share.low for share in shares]) < 0.2


def test_the_weights_of_two_reviews_by_arithmetic():
    first, second = Draw(0, 2, 1, 100), Draw(2, 6, 1, 98)
    weights = sampling_weights([first] * 2 + [second] * 6)
    assert weights == pytest.approx([0.25 * 50 + 0.75] * 2 + [0.75 * 98 / 6] * 6)
    # If the first review gets two more verdicts afterwards, each still stands for all 100 rows.
    assert sum(sampling_weights([first] * 4 + [second] * 6)) == pytest.approx(100)


def test_without_a_draw_only_the_checked_rows_are_known():
    assert share_of({}) == WrongShare(None, 0, 1)
    found = IS_WRONG[:100].sum()
    picked = share_of(dict.fromkeys(range(100), Draw(1)))
    assert picked == WrongShare(None, found / ROWS, 1 - (100 - found) / ROWS)
    everything = share_of(dict.fromkeys(range(ROWS), Draw(1)))
    assert list(vars(everything).values()) == pytest.approx([IS_WRONG.mean()] * 3)


def test_a_client_that_nobody_reviewed_could_have_any_share():
    draws = review({}, 400, 400, np.random.default_rng(0))
    draws = {row: draw for row, draw in draws.items() if CLIENTS[row] != 0}
    is_wrong = CLIENTS == 0
    share = share_of(draws, is_wrong)
    assert share.low == 0 and share.high > is_wrong.mean()


def test_a_review_that_lists_only_the_mistakes_is_no_sample(caplog):
    draws = review({}, 200, 200, np.random.default_rng(0))
    only_wrong = {row: draw for row, draw in draws.items() if IS_WRONG[row]}
    assert not checked(only_wrong).is_drawn.any() and share_of(only_wrong).estimate is None
    assert "write it under `corrected` too" in caplog.text
    with_a_few_right = only_wrong | dict(list(draws.items())[:8])
    assert not checked(with_a_few_right).is_drawn.any()
    first_half = dict(list(draws.items())[:100])
    assert checked(first_half, np.ones(ROWS, bool)).is_drawn.sum() == 100  # Every label is wrong.
