"""A linear model with an L2 penalty, which reaches the pooled optimum whatever the clients' skew.

The penalty falls step by step until the out-of-fold loss rises. Each step starts from the last
one's weights and curvature, so it needs only a few gradients. All folds are one problem for L-BFGS.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.description.small_counts import count_token_holders
from fedbeat.federation.aggregation.sparse_rows import densify_to_last_row, select_rows, sparse_rows
from fedbeat.federation.message import Message, Tensors
from fedbeat.learners import lbfgs
from fedbeat.learners.exact import UNIT, round_total, sum_in_units
from fedbeat.learners.learner import Learner, Query
from fedbeat.learners.linear.inputs import Vectors, input_blocks
from fedbeat.learners.linear.terms import Bags, choose_terms, text_network
from fedbeat.learners.rows import FOLDS, Rows
from fedbeat.networks.blend import Blend
from fedbeat.networks.texts import TextLinear

# The penalty is the λ of (λ/2)·‖W‖², beside a loss that is summed over rows. Each step of the path
# divides it by this factor.
PENALTY_FACTOR = 10**0.5
MIN_PENALTY = 5e-4
# The bias has a λ of its own, just large enough to keep it finite.
BIAS_PENALTY = 1e-3
# Above this number of inputs, clients send only the diagonal of their second moments.
MAX_FULL_MOMENTS = 1024
# The weights of all folds' models together, which limits the terms of texts.
MAX_WEIGHTS = 8_000_000
# A penalty is done with once a step would gain less than this, in nats a row.
TOLERANCE = 2e-5
# What a client sums over its rows, beside the gradient.
SUMS = "training_loss", "validation_loss", "hessian", "row_count"


@dataclass(frozen=True)
class LinearFit:
    """The path of penalties so far.

    Args:
        inputs: What the first exchange found. `axes` and `scales` are the eigenvectors and
            eigenvalues of XᵀX. Wide inputs have no axes, and `scales` is the diagonal of XᵀX about
            the `means`. Texts also have their terms' `ids` and `idf`.
        search: The fields of the L-BFGS search, or nothing once it is over. Its point is the
            weights, [1 + D, FOLDS + 1, O], with the bias first and the model of all rows last.
        latest: At the search's best point, the mean out-of-fold `loss` and the mean `hessian`.
        penalties: Those that are still to try, the current one first.
        losses: The out-of-fold loss under each penalty that has been tried.
        weights: Those with the least loss, whose penalty is `penalty`.
        evaluations: The gradients so far.
        penalty_evaluations: Those under the current penalty.
    """

    inputs: Tensors = field(default_factory=dict)
    search: dict[str, Any] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    penalties: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    weights: Tensor | None = None
    penalty: float = 0.0
    evaluations: int = 0
    penalty_evaluations: int = 0

    @property
    def terms(self) -> Tensors:
        return {name: self.inputs[name] for name in ("ids", "idf") if name in self.inputs}

    @property
    def width(self) -> int:
        """The number of columns that `inputs_by_client` gives. Texts have an empty first one."""
        return len(self.inputs["scales"]) - (not self.terms)

    @property
    def products(self) -> Tensor | None:
        """XᵀX without the bias, [D, D], unless the inputs are too wide."""
        if "axes" not in self.inputs:
            return None
        axes = self.inputs["axes"][1:].double()
        return axes * self.inputs["scales"] @ axes.T


@dataclass(frozen=True)
class Linear(Learner[LinearFit]):
    """Logistic regression, on vectors or on the TF-IDF vectors of texts.

    Args:
        max_evaluations: The most gradients in all, and `max_per_penalty` under one penalty.
    """

    max_evaluations: int = 300
    max_per_penalty: int = 40

    name, title, state_type = "linear", "the linear model", LinearFit

    @property
    def max_exchanges(self) -> int:
        return self.max_evaluations + 1  # The moments come first.

    def rough(self) -> "Linear":
        return replace(self, max_evaluations=self.max_evaluations // 4, max_per_penalty=2)

    # On the server

    def start(self, seed: int) -> LinearFit:
        return LinearFit()

    def restart(self, fit: LinearFit, penalty: float) -> LinearFit:
        """Return a state that fits one penalty from a finished fit's weights, as for new labels."""
        assert fit.weights is not None
        return LinearFit(fit.inputs, vars(lbfgs.Search(fit.weights)), penalties=[penalty])

    def query(self, state: LinearFit, is_first_of_round: bool) -> Query | None:
        if not state.inputs:
            return Query(Message(), self._moments_like())
        if not state.search:
            return None
        weights = state.search["trial"]
        terms = state.terms if is_first_of_round or not state.evaluations else {}
        message = Message({"weights": weights, **Message.of_groups(terms=terms).tensors})
        like = {"weights": torch.empty_like(weights, dtype=torch.long)}
        return Query(message, like | {name: torch.empty((), dtype=torch.long) for name in SUMS})

    def update(self, state: LinearFit, totals: Tensors) -> LinearFit:
        if not state.inputs:
            return self._first_fit(totals)
        loss, validation_loss, hessian, rows = (int(totals[name]) * UNIT for name in SUMS)
        search, is_better = lbfgs.record_trial(
            lbfgs.Search(**state.search), loss, totals["weights"] * UNIT, _ridge(state.penalties[0])
        )
        latest = {"loss": validation_loss / max(rows, 1), "hessian": hessian / max(rows, 1)}
        state = replace(
            state,
            search=vars(search),
            latest=latest if is_better else state.latest,
            evaluations=state.evaluations + 1,
            penalty_evaluations=state.penalty_evaluations + 1,
        )
        state = self._with_next_trial(state) if is_better else state
        tolerance = TOLERANCE * self.problem.target.dispersion(state.latest["loss"])
        has_converged = state.search["expected_gain"] < tolerance * max(rows, 1) * FOLDS
        is_spent = state.penalty_evaluations >= self.max_per_penalty
        if has_converged or is_spent or state.evaluations >= self.max_evaluations:
            return self._with_next_penalty(state)
        return state

    def model(self, state: LinearFit) -> Message:
        assert state.weights is not None
        return Message({"weights": state.weights, **Message.of_groups(terms=state.terms).tensors})

    def network(self, state: LinearFit) -> tuple[dict[str, Any], Tensors]:
        assert state.weights is not None
        coefficients = self.problem.target.network_outputs(state.weights[:, -1])
        network, weights = linear_network(coefficients, state.terms, self.problem.description)
        return network.init_args, weights

    @property
    def network_class(self) -> type[nn.Module]:
        return TextLinear if self.problem.description.kind == "text" else Blend

    def metrics(self, state: LinearFit) -> dict[str, Any]:
        return {"penalty": state.penalty, "linear_loss": min(state.losses)} if state.losses else {}

    def _moments_like(self) -> Tensors:
        description = self.problem.description
        if description.tokenizer and description.kind == "text":
            return {"texts": torch.empty(description.tokenizer.size)}
        width = 1 + description.shape[0]
        shape = (width, width) if width <= MAX_FULL_MOMENTS else (width,)
        return {"moments": torch.empty(shape, dtype=torch.float64)}

    def _first_fit(self, totals: Tensors) -> LinearFit:
        """Return zero weights, and the second moments that stand in for the Hessian."""
        rows, outputs = self.problem.description.size, self.problem.target.outputs
        if "texts" in totals:
            terms, squares = choose_terms(
                totals["texts"], rows, MAX_WEIGHTS // self.model_count // outputs
            )
            # If n texts hold a term with about equal values, its sum is √(n · sum of squares).
            means = (squares * totals["texts"][terms["ids"]]).sqrt() / rows
            scales = nn.functional.pad(squares - rows * means**2, (1, 0), value=rows)
            inputs = {**terms, "means": means, "scales": scales}
        elif (moments := round_total(totals["moments"])).ndim == 2:
            inputs = dict(zip(("scales", "axes"), torch.linalg.eigh(moments), strict=True))
        else:
            inputs = {"means": torch.zeros(len(moments) - 1), "scales": moments}
        inputs = {name: part if name == "ids" else part.float() for name, part in inputs.items()}
        inputs["scales"] = inputs["scales"].clamp(min=0)
        # The path starts at ten times the mean squared length of a row, where weights are small.
        highest = max(100, 10 * float(inputs["scales"].sum()) / rows)
        exponents = range(min(8, round(math.log(highest, PENALTY_FACTOR))), -8, -1)
        penalties = [PENALTY_FACTOR**k for k in exponents if PENALTY_FACTOR**k >= MIN_PENALTY]
        weights = torch.zeros(len(inputs["scales"]), self.model_count, outputs)
        return LinearFit(inputs, vars(lbfgs.Search(weights)), penalties=penalties)

    def _with_next_trial(self, state: LinearFit) -> LinearFit:
        inputs, penalty = state.inputs, state.penalties[0]
        curvatures = (max(state.latest["hessian"], 1e-3) * inputs["scales"] + penalty)[
            :, None, None
        ]

        def precondition(gradient: Tensor) -> Tensor:
            if "axes" in inputs:
                along_axes = torch.tensordot(inputs["axes"].T, gradient, 1)
                return torch.tensordot(inputs["axes"], along_axes / curvatures, 1)
            centred = gradient.clone()
            centred[1:].flatten(1).addr_(inputs["means"], gradient[0].flatten(), alpha=-1)
            step = centred.div_(curvatures)
            step[0] -= torch.tensordot(inputs["means"], step[1:], 1)
            return step

        search = lbfgs.plan_step(lbfgs.Search(**state.search), _ridge(penalty), precondition, 10.0)
        return replace(state, search=vars(search))

    def _with_next_penalty(self, state: LinearFit) -> LinearFit:
        """Keep the current penalty's weights if they are the best, and go on to the next or end."""
        losses = [*state.losses, state.latest["loss"]]
        if losses[-1] < min(state.losses, default=math.inf):
            state = replace(state, weights=state.search["point"], penalty=state.penalties[0])
        state = replace(state, losses=losses, penalties=state.penalties[1:], penalty_evaluations=0)
        min_gain = 1e-4 * self.problem.target.dispersion(min(losses))
        is_flat = len(losses) > 2 and min(losses[-2:]) > min(losses[:-2]) - min_gain
        has_turned = losses[-1] > 1.01 * min(losses)
        if (
            is_flat
            or has_turned
            or not state.penalties
            or state.evaluations >= self.max_evaluations
        ):
            return replace(state, search={})
        return self._with_next_trial(state)

    # On a client

    def statistics(self, rows: Rows, query: Message) -> Tensors:
        if "weights" not in query.tensors:
            return _count_terms(rows) if rows.description.kind == "text" else _second_moments(rows)
        weights = densify_to_last_row(query.tensors, "weights")
        blocks = input_blocks(rows, query.group("terms"))
        gradient, totals = None, torch.zeros(len(SUMS), dtype=torch.long)
        for span, inputs in blocks:
            derivatives = self.problem.target.derivatives(
                _scores(inputs, weights), rows.labels[span]
            )
            is_training, is_counted = rows.is_training[:, span], rows.is_counted[span]
            errors = (derivatives.gradient * is_training).transpose(0, 1).flatten(0, 1)
            of_block = inputs.gradient_in_units(errors)
            gradient = of_block if gradient is None else gradient.add_(of_block)
            losses = derivatives.loss * is_training, derivatives.loss * rows.is_validation[:, span]
            parts = (
                *losses,
                derivatives.hessian[:, -1] * is_counted / len(derivatives.hessian),
                is_counted.float(),
            )
            totals += torch.stack([sum_in_units(part.flatten()) for part in parts])
        assert gradient is not None
        gradient = gradient.view(-1, *weights.shape[1:])
        sums = dict(zip(SUMS, totals, strict=True))
        if rows.description.kind != "text":
            return {"weights": gradient, **sums}
        in_use = rows.remember("terms in use", lambda: _terms_in_use([bags for _, bags in blocks]))
        # For counting bytes: alone, each client would send the weights of its terms and the bias.
        used_apart = (sum(cast(Bags, bags).used_apart) for _, bags in blocks)
        rows.memory["unbatched sparse rows"] = len(rows.samples) + sum(used_apart)
        return {**select_rows("weights", in_use, gradient), **sums}

    def out_of_fold(self, rows: Rows, model: Message) -> Tensor:
        weights, parts = densify_to_last_row(model.tensors, "weights"), []
        for span, inputs in input_blocks(rows, model.group("terms")):
            folds = rows.folds[span].expand(weights.shape[2], 1, -1)
            parts.append(_scores(inputs, weights).gather(1, folds)[:, 0].T)
        return self.problem.target.network_outputs(torch.cat(parts))


def linear_network(
    coefficients: Tensor, terms: Tensors, description: Description
) -> tuple[Blueprint, Tensors]:
    """Return the network with these weights, [1 + D, C], with the bias first."""
    if terms and description.tokenizer:
        return text_network(coefficients, terms, description.tokenizer.size)
    network = Blueprint(
        Blend, input_shape=[len(coefficients) - 1], num_classes=coefficients.shape[1]
    )
    return network, {
        "linear.weight": coefficients[1:].T.contiguous(),
        "linear.bias": coefficients[0].clone(),
    }


def _ridge(strength: float) -> lbfgs.Penalty:
    def penalty(point: Tensor) -> tuple[float, Tensor]:
        gradient = strength * point
        gradient[0] = BIAS_PENALTY * point[0]
        return float((gradient * point).sum(dtype=torch.float64)) / 2, gradient

    return penalty


def _scores(inputs: Vectors | Bags, weights: Tensor) -> Tensor:
    """Return the raw predictions, [O, models, N], under weights of [1 + D, models, O]."""
    scores = inputs.times(weights.flatten(1)).view(-1, *weights.shape[1:])
    return scores.permute(2, 1, 0).contiguous()


def _second_moments(rows: Rows) -> Tensors:
    batches = (nn.functional.pad(batch, (1, 0), value=1).double() for batch in rows.batches())
    is_full = 1 + rows.description.shape[0] <= MAX_FULL_MOMENTS
    return {
        "moments": reduce(torch.add, (x.T @ x if is_full else x.square().sum(0) for x in batches))
    }


def _count_terms(rows: Rows) -> Tensors:
    counts, rows.memory["unbatched sparse rows"] = Counter[int](), 0
    for texts, groups in zip(rows.samples, rows.groups.split(rows.sizes), strict=True):
        has_groups = len(groups.unique()) < len(groups)
        holders = count_token_holders(texts, groups.numpy() if has_groups else None)
        counts.update(holders)
        rows.memory["unbatched sparse rows"] += len(holders)
    return sparse_rows(
        "texts", torch.tensor(list(counts)), torch.tensor(list(counts.values())).float()
    )


def _terms_in_use(blocks: list[Any]) -> Tensor:
    """Return the rows of the weights that a client's texts touch, that of the bias first."""
    is_used = torch.stack([bags.is_used for bags in blocks]).any(0)
    return is_used.index_fill(0, torch.tensor(0), True).nonzero()[:, 0]
