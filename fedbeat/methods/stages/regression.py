"""The stage that fits a regression without a penalty, in one round of a few exchanges."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.description import Description
from fedbeat.data.inputs.tabular import Records
from fedbeat.errors import require
from fedbeat.federation.client import Client
from fedbeat.federation.message import Message, Tensors
from fedbeat.federation.server import Server, Task
from fedbeat.federation.stage import Stage
from fedbeat.learners.glm.design import Design, Term, expand_rows, features_of, linear_layer
from fedbeat.learners.glm.families import Family, Likelihood
from fedbeat.learners.glm.newton import Iterate, find_independent, maximize
from fedbeat.learners.glm.table import Cohort, tabulate
from fedbeat.methods.stages.building import module_checkpoint, supervised_module
from fedbeat.methods.stages.scoring import report_client_scores, report_out_of_fold, report_test
from fedbeat.networks.mlp import MLP
from fedbeat.noise.compact_logits import compress_logits
from fedbeat.notices import Serious
from fedbeat.runs import coefficients

log = logging.getLogger(__name__)

MAX_ROUND_TRIPS = 15
# The information has the square of this many numbers.
MAX_COEFFICIENTS = 1000
FOLDS = 5
# Above this log-likelihood every row is fitted perfectly, and no step can take a row out again.
SATURATED = -1e-3


@dataclass(frozen=True)
class Fitted:
    """The network's weights, and the fields of `Coefficients`."""

    weights: Tensors = field(default_factory=dict)
    table: dict[str, Any] = field(default_factory=dict)


class Rows(NamedTuple):
    """One client's rows, as `expand_rows` gives them, with their outcomes."""

    cells: np.ndarray
    gaps: np.ndarray
    rare: np.ndarray
    outcomes: np.ndarray

    @property
    def is_complete(self) -> np.ndarray:
        return ~self.gaps.any(1)


@dataclass(frozen=True)
class Regression(Stage[Fitted]):
    """Counts the rows without gaps, chooses the terms, and takes Newton steps from sums.

    At the end each client keeps out-of-fold outputs, to calibrate, score and audit by. They come
    from one Newton step without the fold, on the client, so that no sum over a fold leaves it.
    """

    name: str
    family: Family = field(compare=False)

    state_type = Fitted
    needs_every_client = True

    # On the server

    def round(self, server: Server, state: Fitted) -> Fitted:
        server.require_plain_sums()
        description, outputs = server.description, len(self.family.prefixes)
        design, cohort = self._choose_design(server)
        terms = design.terms[not self.family.has_intercept :]
        require(terms, " ".join(["No column is left to fit.", *design.notes]))
        require(
            outputs * len(terms) <= MAX_COEFFICIENTS,
            f"The model has {outputs * len(terms):,} coefficients, and GLM takes at most "
            f"{MAX_COEFFICIENTS:,}. Choose fewer columns with --data.features or --data.ignore.",
        )
        (start,) = self._sum_at(server, terms, np.zeros((1, outputs * len(terms))))
        is_kept = find_independent(start.information[: len(terms), : len(terms)], cohort.rows)
        kept, index = [terms[at] for at in np.flatnonzero(is_kept)], np.tile(is_kept, outputs)
        require(kept, "No column varies among the rows that are at risk at a client's events.")
        require(
            cohort.rows > index.sum(),
            f"{cohort.rows:,} rows without a gap are too few for {outputs * len(terms):,} "
            f"coefficients. {cohort.gap_advice or 'Choose fewer columns with --data.features.'}",
        )
        start = Likelihood(start[0], start.gradient[index], start.information[index][:, index])
        calibration = description.target.calibration_passes + 1 if description.outcome else 0
        steps = MAX_ROUND_TRIPS - 3 - calibration  # The three are the counts, start and end.
        before = maximize(start, partial(self._sum_at, server, kept), steps)

        final = before.coefficients + before.step()
        weights = self._network_weights(description, kept, final)
        question = {"final": final, "at": before.coefficients, "scales": before.scales}
        like = {**before.sums._asdict(), "products": before.sums.information}
        question |= before.sums._asdict()
        totals = _ask(
            server, self.conclude, kept, question, like, weights, is_grouped=cohort.groups > 0
        )
        products = totals.pop("products")
        last = Iterate(final, Likelihood(**totals), before.scales)
        table = tabulate(self.family, design, kept, cohort, before, last, products)
        for warning in table.warnings:
            log.warning(Serious("%s"), warning)
        return Fitted(weights, vars(table) | {"rows": list(map(list, table.rows))})

    def evaluate(self, server: Server, state: Fitted) -> None:
        if server.description.outcome is None:  # Other targets are scored once calibrated.
            server.test(self.test, Message(state.weights))

    def checkpoint(self, server: Server, state: Fitted) -> dict[str, Any]:
        module = module_checkpoint(_module(server.description), state.weights)
        return module | {coefficients.KEY: state.table}

    def classifier(self, server: Server) -> Message:
        return Message(server.result(self.name).weights)

    def _choose_design(self, server: Server) -> tuple[Design, Cohort]:
        features = list(features_of(server.description))
        sizes = {"holders": features[-1].cells.stop, "gaps": len(features), "rare": len(features)}
        like = {name: torch.zeros(size, dtype=torch.long) for name, size in sizes.items()}
        totals = server.aggregate(self.count_rows, like=like, numbers=["rows", "has_groups"])
        holders, gaps, rare = (totals.tensors[name].numpy() for name in sizes)
        names = [feature.column.name for feature in features]
        rows, groups = (
            totals.scalars["rows"],
            int(holders[0]) if totals.scalars["has_groups"] else 0,
        )
        gaps_by_column = dict(zip(names, gaps.tolist(), strict=True))
        cohort = Cohort(rows, server.description.size - rows, groups, gaps_by_column)
        require(rows, f"Every row has a gap, and GLM leaves such rows out. {cohort.gap_advice}")
        require(groups != 1, "Robust errors need several groups. Check --data.group_column.")
        return Design.choose(server.description, holders, rare > 0, bool(groups)), cohort

    def _sum_at(self, server: Server, terms: list[Term], points: np.ndarray) -> list[Likelihood]:
        """Return all clients' likelihood at each of these coefficients, [M, K]."""
        count, size = points.shape
        like = Likelihood(np.zeros(count), points, np.zeros((count, size, size)))._asdict()
        totals = _ask(server, self.sum_likelihoods, terms, {"points": points}, like)
        return [Likelihood(*sums) for sums in zip(*(totals[name] for name in like), strict=True)]

    def _network_weights(self, schema: Description, terms: list[Term], at: np.ndarray) -> Tensors:
        by_cell = self.family.network_outputs(_basis(terms) @ at.reshape(-1, len(terms)).T)
        weight, bias = (torch.tensor(part).float() for part in linear_layer(schema, by_cell))
        return {"network.head.weight": weight.contiguous(), "network.head.bias": bias}

    # On a client

    def count_rows(self, client: Client, message: Message) -> Message:
        """Count the rows without a gap, and among those the rows or groups that hold each cell."""
        rows = self._rows(client)
        is_used = rows.is_complete
        is_held = rows.cells[is_used] != 0
        if client.has_groups:
            is_held = _sum_by_unit(client, is_used, is_held) > 0
        left_out = int((~is_used).sum())
        client.report("left_out", left_out)
        if left_out and client.description.hides_sizes:  # The server learns only the total.
            log.info("At %s, rows with a gap are left out: %d.", client.name, left_out)
        sums = {"holders": is_held, "gaps": rows.gaps, "rare": rows.rare[is_used]}
        return Message(
            {name: torch.tensor(flags.sum(0)) for name, flags in sums.items()},
            {"rows": int(is_used.sum()), "has_groups": int(client.has_groups)},
        )

    def sum_likelihoods(self, client: Client, message: Message) -> Message:
        """Return the likelihood of the rows without a gap at each of the message's `points`."""
        rows, asked = self._rows(client), _arrays(message.group("asked"))
        x, y = rows.cells[rows.is_complete] @ asked["basis"], rows.outcomes[rows.is_complete]
        sums = zip(*(self.family.likelihood(x, y, at) for at in asked["points"]), strict=True)
        return Message(_tensors(Likelihood(*map(np.stack, sums))._asdict()))

    def conclude(self, client: Client, message: Message) -> Message:
        """Return the final likelihood and, with groups, the products of the groups' scores."""
        rows, asked = self._rows(client), _arrays(message.group("asked"))
        inputs, is_used = rows.cells @ asked["basis"], rows.is_complete
        x, y, final = inputs[is_used], rows.outcomes[is_used], asked["final"]
        sums = self.family.likelihood(x, y, final)
        products = np.zeros_like(sums.information)
        if message.scalars["is_grouped"]:
            scores = _sum_by_unit(client, is_used, self.family.scores(x, y, final))
            products = scores.T @ scores
        total = Likelihood(*(asked[name] for name in Likelihood._fields))
        outputs = self._out_of_fold(client, inputs, Iterate(asked["at"], total, asked["scales"]))
        if client.description.outcome:
            client.save({"out_of_fold": outputs})
        else:
            if total.log_likelihood < SATURATED:
                client.save({"out_of_fold": compress_logits(outputs, client.train.labels)})
                report_out_of_fold(client, outputs, client.description.target)
            report_client_scores(client, self.load_classifier(client, message))
        return Message(_tensors(sums._asdict() | {"products": products}))

    def test(self, client: Client, message: Message) -> None:
        report_test(client, self.load_classifier(client, message), client.test)

    def load_classifier(self, client: Client, message: Message) -> nn.Module:
        weights = {name: w for name, w in message.tensors.items() if name.startswith("network.")}
        return client.module(_module(client.description), weights)

    def _out_of_fold(self, client: Client, inputs: np.ndarray, fit: Iterate) -> torch.Tensor:
        """Return each row's outputs, [N, W], by the model without this client's part of a fold."""
        rows, folds = self._rows(client), client.folds(FOLDS).numpy()

        def sum_over(is_chosen: np.ndarray) -> Likelihood:
            return self.family.likelihood(
                inputs[is_chosen], rows.outcomes[is_chosen], fit.coefficients
            )

        whole = sum_over(rows.is_complete)
        predictors = np.zeros((len(inputs), len(self.family.prefixes)))
        for fold in np.unique(folds):
            rest = sum_over(rows.is_complete & (folds != fold))
            refitted = fit.without(Likelihood(*map(np.subtract, whole, rest)))
            predictors[folds == fold] = (
                inputs[folds == fold] @ refitted.reshape(-1, inputs.shape[1]).T
            )
        return torch.tensor(self.family.network_outputs(predictors)).float()

    def _rows(self, client: Client) -> Rows:
        def read() -> Rows:
            description, (records, outcomes) = client.description, client.as_read()
            if records is None:
                columns = [feature.column for feature in features_of(description)]
                records = Records(
                    columns, client.train.inputs.take(client.train.rows).double().numpy()
                )
            return Rows(*expand_rows(description, records), outcomes)

        return client.cached("rows", read)


def _ask(
    server: Server,
    task: Task,
    terms: Sequence[Term],
    question: dict[str, np.ndarray],
    like: dict[str, np.ndarray],
    weights: Tensors | None = None,
    **scalars: Any,
) -> dict[str, np.ndarray]:
    """Send the terms and a question's arrays, and return totals that are shaped as in `like`."""
    asked = Message.of_groups(asked=_tensors(question | {"basis": _basis(terms)}))
    message = Message({**asked.tensors, **(weights or {})}, scalars)
    return _arrays(server.aggregate(task, message, like=_tensors(like)).tensors)


def _basis(terms: Sequence[Term]) -> np.ndarray:
    return np.column_stack([term.weights for term in terms])


def _sum_by_unit(client: Client, is_used: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sum the used rows' values, [N, K], over each of the client's groups."""
    units = client.units
    sums = torch.zeros(int(units.max()) + 1, values.shape[1], dtype=torch.float64)
    return sums.index_add_(0, units[is_used], torch.tensor(values).double()).numpy()


def _module(description: Description) -> Blueprint:
    shape, width = list(description.shape), description.target.width
    network = Blueprint(MLP, input_shape=shape, num_classes=width, hidden=[])
    return supervised_module(description, network)


def _tensors(arrays: dict[str, np.ndarray]) -> Tensors:
    return {name: torch.tensor(array).double().contiguous() for name, array in arrays.items()}


def _arrays(tensors: Tensors) -> dict[str, np.ndarray]:
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
