"""The stage that fits a regression without a penalty, in one round of a few exchanges."""

import logging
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
from fedbeat.learners.rows import FOLDS
from fedbeat.methods.stages.building import module_checkpoint, supervised_module
from fedbeat.methods.stages.scoring import report_client_scores, report_out_of_fold, report_test
from fedbeat.networks.mlp import MLP
from fedbeat.noise.compact_logits import compress_logits
from fedbeat.notices import Serious
from fedbeat.runs import coefficients

log = logging.getLogger(__name__)

MAX_ROUND_TRIPS, MIN_STEPS = 15, 6
# The information has the square of this many numbers.
MAX_COEFFICIENTS = 1000
# Above this log-likelihood every row is fitted perfectly, and no step can take a row out again.
SATURATED = -1e-3

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Fitted:
    """The network's weights, and the fields of `Coefficients`."""

    weights: Tensors = field(default_factory=dict)
    table: dict[str, Any] = field(default_factory=dict)


class ExpandedRows(NamedTuple):
    """One client's rows, as `expand_rows` gives them, with their outcomes."""

    cells: np.ndarray
    gaps: np.ndarray
    outcomes: np.ndarray

    def select(self, is_rare: np.ndarray) -> np.ndarray:
        """Return whether each row is used, [N]: it has no gap, and none of the flagged cells."""
        return self.gaps.sum(1) + self.cells[:, is_rare > 0].sum(1) == 0


class Selection(NamedTuple):
    """The terms and the rows that are fitted, and the round trips that it took to choose them.

    Args:
        is_rare: For each cell, whether the rows that hold it are left out.
    """

    design: Design
    cohort: Cohort
    is_rare: np.ndarray
    counting_trips: int


@dataclass(frozen=True)
class Regression(Stage[Fitted]):
    """Counts the usable rows, chooses the terms, and takes Newton steps from sums.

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
        design, cohort, is_rare, counting_trips = self._choose_design(server)
        terms = design.terms_for(self.family.has_intercept)
        require(terms, " ".join(["No column is left to fit.", *design.notes, *cohort.rare_notes]))
        require(
            outputs * len(terms) <= MAX_COEFFICIENTS,
            f"The model has {outputs * len(terms):,} coefficients, and GLM takes at most "
            f"{MAX_COEFFICIENTS:,}. Choose fewer columns with --data.features or --data.ignore.",
        )
        (start,) = self._sum_at(server, is_rare, terms, np.zeros((1, outputs * len(terms))))
        is_kept = find_independent(start.information[: len(terms), : len(terms)], cohort.rows)
        kept, index = [terms[at] for at in np.flatnonzero(is_kept)], np.tile(is_kept, outputs)
        require(kept, "No column varies among the rows that are at risk at a client's events.")
        require(
            cohort.rows > index.sum(),
            f"{cohort.rows:,} rows are too few for {outputs * len(terms):,} coefficients. Choose "
            + " ".join(
                ["fewer columns with --data.features.", *cohort.gap_notes, *cohort.rare_notes]
            ),
        )
        start = Likelihood(start[0], start.gradient[index], start.information[index][:, index])
        calibration = (
            0 if description.predicts_classes else description.target.calibration_passes + 1
        )
        steps = (
            MAX_ROUND_TRIPS - counting_trips - calibration - 2
        )  # The two are the start and the end.
        sum_at = partial(self._sum_at, server, is_rare, kept)
        before = maximize(start, sum_at, max(steps, MIN_STEPS))

        final = before.coefficients + before.step()
        weights = self._network_weights(description, kept, final)
        question = {"final": final, "at": before.coefficients, "scales": before.scales}
        like = {**before.sums._asdict(), "products": before.sums.information}
        question |= {"basis": _basis(kept), "is_rare": is_rare, **before.sums._asdict()}
        totals = _ask(server, self.conclude, question, like, weights, is_grouped=cohort.groups > 0)
        products = totals.pop("products")
        last = Iterate(final, Likelihood(**totals), before.scales)
        table = tabulate(self.family, design, kept, cohort, before, last, products)
        for warning in table.warnings:
            log.warning(Serious("%s"), warning)
        return Fitted(weights, vars(table) | {"rows": list(map(list, table.rows))})

    def evaluate(self, server: Server, state: Fitted) -> None:
        if server.description.predicts_classes:  # Other targets are scored once calibrated.
            server.test(self.test, Message(state.weights))

    def checkpoint(self, server: Server, state: Fitted) -> dict[str, Any]:
        module = module_checkpoint(_module(server.description), state.weights)
        return module | {coefficients.KEY: state.table}

    def classifier(self, server: Server) -> Message:
        return Message(server.result(self.name).weights)

    def _choose_design(self, server: Server) -> Selection:
        """Leave out the rows of rare categories, and count again, until no category is rare."""
        features = list(features_of(server.description))
        is_rare = np.zeros(features[-1].cells.stop, bool)
        is_rare[[cells[-1] for column, *_, cells in features if column.fallback]] = True
        sizes = {"holders": len(is_rare), "gaps": len(features)}
        like = {name: torch.zeros(size, dtype=torch.long) for name, size in sizes.items()}
        numbers, counting_trips = ["rows", "complete", "has_groups"], 0
        while True:
            question = Message.of_groups(asked=_tensors({"is_rare": is_rare}))
            totals = server.aggregate(self.count_rows, question, like=like, numbers=numbers)
            counting_trips += 1
            rows, complete, has_groups = (totals.scalars[name] for name in numbers)
            holders, gaps = (totals.tensors[name].numpy() for name in sizes)
            design = Design.choose(server.description, holders, bool(has_groups))
            if is_rare[design.rare_cells].all():
                break
            is_rare[design.rare_cells] = True
        cohort = Cohort(
            rows=rows,
            groups=int(holders[0]) if has_groups else 0,
            rows_with_gaps=server.description.size - complete,
            gaps={feature.column.name: int(n) for feature, n in zip(features, gaps, strict=True)},
            rare_rows=complete - rows,
            rare_columns=[column.name for column, *_, cells in features if is_rare[cells].any()],
        )
        require(rows, " ".join(["No row is left to fit.", *cohort.gap_notes, *cohort.rare_notes]))
        require(cohort.groups != 1, "Robust errors need several groups. Check --data.group_column.")
        return Selection(design, cohort, is_rare, counting_trips)

    def _sum_at(
        self, server: Server, is_rare: np.ndarray, terms: list[Term], points: np.ndarray
    ) -> list[Likelihood]:
        """Return all clients' likelihood at each of these coefficients, [M, K]."""
        count, size = points.shape
        like = Likelihood(np.zeros(count), points, np.zeros((count, size, size)))._asdict()
        question = {"basis": _basis(terms), "is_rare": is_rare, "points": points}
        totals = _ask(server, self.sum_likelihoods, question, like)
        return [Likelihood(*sums) for sums in zip(*(totals[name] for name in like), strict=True)]

    def _network_weights(self, schema: Description, terms: list[Term], at: np.ndarray) -> Tensors:
        by_cell = self.family.network_outputs(_basis(terms) @ at.reshape(-1, len(terms)).T)
        weight, bias = (torch.tensor(part).float() for part in linear_layer(schema, by_cell))
        return {"network.head.weight": weight.contiguous(), "network.head.bias": bias}

    # On a client

    def count_rows(self, client: Client, message: Message) -> Message:
        """Count the rows that are used, and among those the rows or groups that hold each cell."""
        rows, is_used, _ = self._read(client, message)
        is_held = rows.cells[is_used] != 0
        if client.has_groups:
            is_held = _sum_by_unit(client, is_used, is_held) > 0
        sums = {"holders": is_held, "gaps": rows.gaps}
        counts = {"rows": is_used, "complete": ~rows.gaps.any(1), "has_groups": client.has_groups}
        return Message(
            {name: torch.tensor(flags.sum(0)) for name, flags in sums.items()},
            {name: int(np.sum(flags)) for name, flags in counts.items()},
        )

    def sum_likelihoods(self, client: Client, message: Message) -> Message:
        """Return the likelihood of the rows that are used at each of the message's `points`."""
        rows, is_used, asked = self._read(client, message)
        x, y = rows.cells[is_used] @ asked["basis"], rows.outcomes[is_used]
        sums = zip(*(self.family.likelihood(x, y, at) for at in asked["points"]), strict=True)
        return Message(_tensors(Likelihood(*map(np.stack, sums))._asdict()))

    def conclude(self, client: Client, message: Message) -> Message:
        """Return the final likelihood and, with groups, the products of the groups' scores."""
        rows, is_used, asked = self._read(client, message)
        left_out = int((~is_used).sum())
        client.report("left_out", left_out)
        if left_out and client.description.hides_sizes:  # The server learns only the total.
            log.info("At %s, rows are left out of the regression: %d.", client.name, left_out)
        inputs = rows.cells @ asked["basis"]
        x, y, final = inputs[is_used], rows.outcomes[is_used], asked["final"]
        sums = self.family.likelihood(x, y, final)
        products = np.zeros_like(sums.information)
        if message.scalars["is_grouped"]:
            scores = _sum_by_unit(client, is_used, self.family.scores(x, y, final))
            products = scores.T @ scores
        total = Likelihood(*(asked[name] for name in Likelihood._fields))
        fit, folds = Iterate(asked["at"], total, asked["scales"]), client.folds(FOLDS).numpy()
        outputs = self._out_of_fold(inputs, rows.outcomes, is_used, folds, fit)
        if not client.description.predicts_classes:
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

    def _out_of_fold(
        self, x: np.ndarray, y: np.ndarray, is_used: np.ndarray, folds: np.ndarray, fit: Iterate
    ) -> torch.Tensor:
        """Return each row's outputs, [N, W], by the model without this client's part of a fold."""
        whole = self.family.likelihood(x[is_used], y[is_used], fit.coefficients)
        predictors = np.zeros((len(x), len(self.family.prefixes)))
        for fold in np.unique(folds):
            is_rest = is_used & (folds != fold)
            rest = self.family.likelihood(x[is_rest], y[is_rest], fit.coefficients)
            refitted = fit.without(Likelihood(*map(np.subtract, whole, rest)))
            predictors[folds == fold] = x[folds == fold] @ refitted.reshape(-1, x.shape[1]).T
        return torch.tensor(self.family.network_outputs(predictors)).float()

    def _read(self, client: Client, message: Message) -> tuple[ExpandedRows, np.ndarray, Arrays]:
        """Return the client's rows, whether each is used, and the arrays of the question."""

        def read() -> ExpandedRows:
            description, (records, outcomes) = client.description, client.as_read()
            if records is None:
                columns = [feature.column for feature in features_of(description)]
                records = Records(
                    columns, client.train.inputs.take(client.train.rows).double().numpy()
                )
            return ExpandedRows(*expand_rows(description, records), outcomes)

        rows, asked = client.cached("rows", read), _arrays(message.group("asked"))
        return rows, rows.select(asked["is_rare"]), asked


def _ask(
    server: Server,
    task: Task,
    question: Arrays,
    like: Arrays,
    weights: Tensors | None = None,
    **scalars: Any,
) -> Arrays:
    """Send a question's arrays, and return totals that are shaped as in `like`."""
    asked = Message.of_groups(asked=_tensors(question))
    message = Message({**asked.tensors, **(weights or {})}, scalars)
    return _arrays(server.aggregate(task, message, like=_tensors(like)).tensors)


def _basis(terms: list[Term]) -> np.ndarray:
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


def _tensors(arrays: Arrays) -> Tensors:
    return {name: torch.tensor(array).double().contiguous() for name, array in arrays.items()}


def _arrays(tensors: Tensors) -> Arrays:
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
