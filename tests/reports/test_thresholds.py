"""Thresholds for a recall or a precision, checked by what `predict` then chooses."""

import numpy as np
import pytest
import torch
from sklearn import metrics

from fedbeat.reports.evaluation import Goal, Scores
from fedbeat.reports.thresholds import ROUND_GOALS, describe_goal, find_operating_point
from fedbeat.targets.class_metrics import ranking_counts
from fedbeat.targets.classes import Classes, two_class_logits
from fedbeat.targets.target import PredictionOptions


def scores_of(logits, labels, positive):
    counts, _ = ranking_counts(logits, labels)["score_counts"]
    return Scores("test rows", {"score_counts": counts.tolist(), "scored": len(labels)}, positive)


@pytest.mark.parametrize("positive", [0, 1])
def test_a_threshold_reaches_its_goal_and_gives_little_away(positive):
    random = np.random.default_rng(0)
    log_odds = np.append(random.normal(0, 3, 3000), np.zeros(50))  # Some lie on a bin's edge.
    labels = torch.tensor(log_odds + random.logistic(size=len(log_odds)) > 0).long()
    logits = two_class_logits(torch.tensor(log_odds).float()[:, None], 1)
    scores, is_positive = scores_of(logits, labels, positive), labels == positive
    precisions, recalls, _ = metrics.precision_recall_curve(is_positive, logits[:, positive])
    for goal in [*ROUND_GOALS, Goal("recall", 1), *(Goal("recall", n / 50) for n in range(1, 50))]:
        point = find_operating_point(scores, goal)
        options = PredictionOptions([0, 1], threshold=float(point.cells()["--threshold"]))
        flagged = np.array(Classes(2).prediction_columns(logits, options)["label"]) == positive
        _, false_alarms, _, hits = metrics.confusion_matrix(is_positive, flagged).ravel()
        assert (point.true_positives, point.false_positives) == (hits, false_alarms)
        recall, precision = hits / int(is_positive.sum()), hits / flagged.sum()
        if goal.metric == "recall":
            assert goal.share <= recall < goal.share + 0.04
        else:
            assert precision >= goal.share
            assert recall > recalls[precisions >= goal.share].max() - 0.04


def test_a_precision_that_no_threshold_reaches_is_said_to_be_out_of_reach():
    scores = scores_of(torch.zeros(4, 2), torch.tensor([0, 0, 0, 1]), 1)
    sentence = describe_goal(scores, ["no", "yes"], Goal("precision", 0.5))
    assert sentence == "No threshold reaches precision 50% of 'yes' on 4 test rows."
