"""Inferring each item's true class from several annotators' votes and a model's prediction.

This is the model of Dawid and Skene (1979), fitted by expectation-maximisation, with the
classifier as each item's prior. An annotator's T is shrunk towards the crowd's, and a vote is
judged by a T that was counted without it. That model takes mistakes for independent, though people
tend to err on the same items, so its posterior is then softened.

Shapes use V for votes, I for items and C for classes. Of an annotator's T, only the columns that
some vote needs are formed, so no tensor is larger than [V, C].
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

ITERATIONS = 10
# How many votes the crowd's accuracy is worth in an annotator's own.
ACCURACY_PRIOR = 4.0
# How many votes the crowd's T is worth in each row of an annotator's own. The best fit is taken.
TRANSITION_PRIORS = (2.0, 8.0, 32.0, 512.0)
# An item's posterior gets the temperature 1 + this · its number of votes.
TEMPERATURE_PER_VOTE = 0.12
# Once the model foresees dissent with this z-score, a consensus is taken to be wrong this many
# times as often as a careful vote departs from it.
CLEAR_Z_SCORE, SHARED_MISTAKES = 4.0, 0.5
MAX_MODEL_WEIGHT = 2.0
MIN_LOG_PROBABILITY, TINY = -12.0, 1e-6


def infer_classes(
    items: Tensor, voters: Tensor, votes: Tensor, weights: Tensor, logits: Tensor, checks: Tensor
) -> Tensor:
    """Return P(true class | votes, input) for each item, [I, C].

    Args:
        items: Each vote's item, numbered from 0 without gaps, [V].
        voters: Each vote's annotator, numbered from 0 without gaps, [V].
        votes: The classes that were voted for, [V].
        weights: How much each vote counts, from 0 to 1, [V].
        logits: The model's prediction for each vote's input, [V, C].
        checks: The class that a person has found for the vote's item, or -1, [V].
    """
    classes, weights = logits.shape[1], weights[:, None]
    log_model = logits.float().log_softmax(1).clamp(min=MIN_LOG_PROBABILITY)
    log_model = mean_by(items, log_model)
    check_counts = sum_by(items, (checks[:, None] == torch.arange(classes)).float())
    is_settled = check_counts.any(1, keepdim=True)

    def settle(masses: Tensor) -> Tensor:
        masses = torch.where(is_settled, check_counts, masses)
        return masses / masses.sum(1, keepdim=True)

    is_vote = one_hot(votes, classes).bool()
    pairs = (voters * classes + votes).unique(return_inverse=True)[1]
    posterior = settle(sum_by(items, is_vote * weights) + log_model.exp())
    model_weight, bias = 1.0, torch.zeros(classes)
    for _ in range(ITERATIONS):
        log_columns = _log_columns(posterior[items] * weights, is_vote, voters, pairs)
        model_weight, bias = _refit_prior(log_model, posterior, model_weight, bias)
        log_joint = model_weight * log_model + bias + sum_by(items, weights * log_columns)
        posterior = settle(log_joint.softmax(1))
    posterior = settle((log_joint / (1 + TEMPERATURE_PER_VOTE * sum_by(items, weights))).softmax(1))
    # Votes of those who guess say nothing about how hard the items are.
    accuracy = mean_by(voters, posterior[items, votes, None])[voters]
    care = ((classes * accuracy - 1) / (classes - 1)).clamp(min=0)
    return settle(_doubt_consensus(posterior, log_model, items, is_vote * weights * care))


def fewest_wrong(items: Tensor, votes: Tensor) -> Tensor:
    """Return each vote's share in the least number of votes that must be wrong, [V].

    At best an item's commonest class is right. Classes that tie for that share the blame.
    """
    pairs = (items * (votes.max() + 1) + votes).unique(return_inverse=True)[1]
    agreeing = pairs.bincount()[pairs]
    most = torch.zeros_like(items).scatter_reduce(0, items, agreeing, "amax")[items]
    is_leading = (agreeing == most).double()
    return 1 - is_leading * most / sum_by(items, is_leading)[items]


def sum_by(groups: Tensor, values: Tensor) -> Tensor:
    """Sum `values`, [V, ...], within `groups`, [V], which are numbered from 0."""
    return values.new_zeros(int(groups.max()) + 1, *values.shape[1:]).index_add_(0, groups, values)


def mean_by(groups: Tensor, values: Tensor) -> Tensor:
    """Average `values`, [V, C], within `groups`, [V]. They are numbered from 0 without gaps."""
    return sum_by(groups, values) / groups.bincount()[:, None]


def _log_columns(masses: Tensor, is_vote: Tensor, voters: Tensor, pairs: Tensor) -> Tensor:
    """Return log P(vote | true class, annotator), [V, C], as the other votes estimate it.

    Args:
        masses: The posterior of each vote's item, times the vote's weight, [V, C].
        is_vote: The votes, one-hot, [V, C].
        pairs: Numbers the combinations of annotator and vote that occur, [V].
    """

    def sum_of_others(groups: Tensor, values: Tensor) -> Tensor:
        return (sum_by(groups, values)[groups] - values).clamp(min=0)

    classes, everyone = masses.shape[1], torch.zeros_like(voters)
    hits, weights = masses * is_vote, masses.sum(1, keepdim=True)
    accuracy = (hits.sum() + 1) / (weights.sum() + 2)
    right = sum_of_others(voters, hits.sum(1, keepdim=True)) + ACCURACY_PRIOR * accuracy
    wrong = sum_of_others(voters, weights - hits.sum(1, keepdim=True))
    skill = right / (wrong + ACCURACY_PRIOR * (1 - accuracy)) * (1 - accuracy) / accuracy

    # The crowd's T is shrunk towards uniform noise, by one vote for each entry.
    uniform = torch.where(is_vote, accuracy, (1 - accuracy) / (classes - 1))
    class_totals = sum_of_others(everyone, masses) + classes
    labels = is_vote.byte().argmax(1).unique(return_inverse=True)[1]
    crowd = (sum_of_others(labels, masses) + classes * uniform) / class_totals
    diagonal = (sum_of_others(everyone, hits) + classes * accuracy) / class_totals
    # An annotator is expected to err like the crowd, with the odds of being right times `skill`.
    expected = torch.where(is_vote, skill * crowd, crowd) / (1 + (skill - 1) * diagonal)

    counts, totals = sum_of_others(pairs, masses), sum_of_others(voters, masses)
    fits = (((counts + prior * expected) / (totals + prior)).log() for prior in TRANSITION_PRIORS)
    return max(fits, key=lambda log_columns: float((masses * log_columns).sum()))


def _refit_prior(
    log_model: Tensor, posterior: Tensor, weight: float, bias: Tensor
) -> tuple[float, Tensor]:
    """Move softmax(weight · log_model + bias) towards the posterior. Both are [I, C].

    The weight takes a bounded Newton step, and the bias, [C], a step of iterative scaling.
    """
    prior = (weight * log_model + bias).softmax(1)
    centred = log_model - (prior * log_model).sum(1, keepdim=True)
    step = (posterior * centred).sum() / ((prior * centred.square()).sum() + 1)
    weight = float((weight + step.clamp(-0.2, 0.2)).clamp(0, MAX_MODEL_WEIGHT))
    prior = (weight * log_model + bias).softmax(1)
    return weight, bias + ((posterior.sum(0) + 1) / (prior.sum(0) + 1)).log()


def _doubt_consensus(posterior: Tensor, log_model: Tensor, items: Tensor, votes: Tensor) -> Tensor:
    """Move belief from each item's likeliest class to the model's other candidates.

    Some items look like another class to most people, and no disagreement shows that mistake. The
    sign that mistakes follow the item, and are no mere slips, is that the model foresees them.

    Args:
        posterior: [I, C], like `log_model` and the result.
        votes: One-hot, times their weights, [V, C].
    """
    belief, consensus = posterior.max(1, keepdim=True)
    is_other = torch.arange(posterior.shape[1]) != consensus
    counts, groups = sum_by(items, votes), consensus[:, 0].unique(return_inverse=True)[1]
    dissent, sizes = counts * is_other, counts.sum(1, keepdim=True)
    usual_dissent = sum_by(groups, dissent) / sum_by(groups, sizes).clamp(min=TINY)
    foresight = log_model - mean_by(groups, log_model)[groups]
    covariances = ((dissent - sizes * usual_dissent[groups]) * foresight).sum(1)
    z_score = covariances.sum() / covariances.norm().clamp(min=TINY)

    shared = SHARED_MISTAKES * (z_score / CLEAR_Z_SCORE).clamp(0, 1)
    mean_doubt = shared * dissent.sum() / sizes.sum().clamp(min=TINY)
    rivals = log_model.exp() * is_other
    doubts = mean_doubt * rivals / rivals.sum(1).mean()
    doubts /= (2 * doubts.sum(1, keepdim=True)).clamp(min=1)  # At most half of the belief moves.
    moved = doubts * (belief - posterior)
    return (posterior + moved).scatter_add(1, consensus, -moved.sum(1, keepdim=True))
