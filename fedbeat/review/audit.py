"""Ranking each client's labels by the probability that they are wrong."""

import logging
import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedbeat.data.description.anomalies import find_client_anomalies
from fedbeat.data.options import FederatedData, Place
from fedbeat.data.population import Population
from fedbeat.data.source import name_of
from fedbeat.data.verdicts.lines import COLUMNS, DROP
from fedbeat.data.verdicts.notation import Notation
from fedbeat.errors import require, require_at_least
from fedbeat.files import write_csv
from fedbeat.inference.label_scores import ScoredLabels, ScoredOutcomes, ScoredRows, score_labels
from fedbeat.inference.output_paths import require_safe_output
from fedbeat.inference.run_data import is_unchanged, load_run_data
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.notices import capture_warnings
from fedbeat.overwriting import Outputs
from fedbeat.reports.gallery import Suspect
from fedbeat.review.budget import draw_rows
from fedbeat.review.findings import Findings, commonest_mistake
from fedbeat.review.miscodings import describe_miscodings
from fedbeat.review.page import write_review_page
from fedbeat.review.votes import Votes, join_votes
from fedbeat.runs.run import Run
from fedbeat.seeding import numpy_generator

log = logging.getLogger(__name__)

SUSPECTS_ON_A_PAGE = 1000

Line = dict[str, Any]


@dataclass(frozen=True)
class Audit:
    """The clients' labels, most suspect first.

    Args:
        rows: For each sample, its `row` in the source, its `client`, its `label`, the `suggested`
            one, the `score`, and its file or id if it has one. A label that a person has checked
            scores 0. If any label cannot be true, `impossible` gives the reason.
        noise_rates: Each client's mean score, by which clients can be compared. It is NaN if the
            client's columns are too unlike the others' for the model to apply.
        votes: What the votes say, if any item has several.
    """

    rows: list[Line] = field(repr=False)
    noise_rates: dict[str, float]
    run: Run
    votes: Votes | None = field(repr=False)
    _population: Population = field(repr=False)
    _scored: dict[str, ScoredRows] = field(repr=False)

    @cached_property
    def findings(self) -> Findings | None:
        """The share of wrong labels: `overall`, and in `clients` and `classes` by name."""
        return Findings.of(self._population, self._scored, self.votes) if self._scored else None

    @property
    def is_calibrated(self) -> bool:
        """Whether the scores have been learnt from checks."""
        return all(scored.is_calibrated for scored in self._scored.values())

    @cached_property
    def notation(self) -> Notation:
        """How labels and verdicts are written."""
        return Notation.of(self._population.source, self._population.classes)

    @cached_property
    def miscodings(self) -> dict[str, str]:
        """For each client whose outcomes all seem coded in another way, the sign and the remedy."""
        return describe_miscodings(self.run, self._population, self._scored)

    @property
    def impossible(self) -> dict[str, str]:
        """Why a label cannot be true, by where its row is in the user's files."""
        where = self._population.source.where
        return {where(row["row"]): row["impossible"] for row in self.rows if row.get("impossible")}

    @property
    def outvoted(self) -> list[str]:
        """The clients whose labels were left out of training."""
        return [name for name, scored in self._scored.items() if scored.is_outvoted]

    @property
    def worth_checking(self) -> dict[str, int]:
        """The number of labels that score above one half, by label, without zeros."""
        return dict(Counter(row["label"] for row in self.rows if row["score"] > 0.5))

    @property
    def disputed_shares(self) -> tuple[float, float] | None:
        """The shares of training labels and of held-out labels that the model disputes.

        The further apart the shares are, the more wrong labels the model has memorised. This is
        None unless the audit has rows of both kinds.
        """
        counts = self._disputes
        seen, unseen = (counts[:, 1] / counts.sum(1)).tolist()
        return (seen, unseen) if counts.sum(1).all() else None

    @property
    def disputed_unseen(self) -> tuple[float, int]:
        """The share of labels that the model disputes among rows it never saw, and those rows."""
        agreed, disputed = self._disputes[1].tolist()
        return disputed / max(agreed + disputed, 1), agreed + disputed

    def commonest_mistake(self, client: str) -> tuple[str, str] | None:
        """Return a client's commonest (true class, label), or None if all mistakes are rare."""
        scored, population = self._scored[client], self._population
        if not isinstance(scored, ScoredLabels):
            return None
        given = population.checks.given[scored.rows].where(scored.is_checked, scored.labels)
        return commonest_mistake(scored, given, population.classes)

    @cached_property
    def _disputes(self) -> torch.Tensor:
        counts = torch.zeros(2, 2, dtype=torch.long)  # [is unseen, is disputed]
        for scored in self._scored.values():
            counts += (2 * scored.is_unseen + scored.is_disputed).bincount(minlength=4).view(2, 2)
        return counts

    @cached_property
    def lines(self) -> list[Line]:
        """The lines of the CSV file: `rows`, with a `fingerprint` and any verdict as `corrected`.

        Rows that earlier reviews dropped come last, so that a file of these lines drops them too.
        If there are verdicts, the columns `given` and `draw` keep their history.
        """
        population, source = self._population, self._population.source
        lines = [{**line, "corrected": ""} for line in self.rows]
        for row in population.dropped:
            client = name_of(source.fields["client"][row]) if "client" in source.fields else ""
            lines.append(
                {
                    **dict.fromkeys(lines[0], ""),
                    **source.keys_of(row, COLUMNS),
                    "row": row,
                    "client": client,
                    "label": self._source_label(row),
                    "score": 0.0,
                    "corrected": DROP,
                }
            )
        assert population.fingerprinter is not None
        for line in lines:
            line["fingerprint"] = str(population.fingerprinter.current[line["row"]])
            if self._verdicts:
                verdict = self._verdicts.get(line["row"], {})
                line |= {name: verdict.get(name, "") for name in ("given", "draw")}
                line["corrected"] = verdict.get("corrected", line["corrected"])
        return lines

    def draw(self, budget: int) -> list[Line]:
        """Return at most `budget` unchecked lines: suspects and a random sample, in random order.

        Each has its `chance` of being drawn, and a `draw` that must come back with its verdict.
        """
        require_at_least("The budget", budget, 1)
        test_rows = {
            row for held in self._population.clients.values() for row in held.test.rows.tolist()
        }
        lines = [
            line for line in self.lines if not line["corrected"] and line["row"] not in test_rows
        ]
        require(lines, "Every label has been checked already.")
        earlier = len(self._verdicts)
        random = numpy_generator(self.run.summary["seed"], "review", earlier + 1, budget)
        drawn = draw_rows(np.array([line["client"] for line in lines]), budget, earlier, random)
        return [
            {**lines[position], "chance": round(chance, 8), "draw": str(draw)}
            for position, chance, draw in drawn
        ]

    def write(
        self,
        path: str | Path,
        with_inputs: bool = False,
        overwrite: bool = False,
        budget: int | None = None,
    ) -> None:
        """Write the lines as CSV, for a reviewer to fill in `corrected`.

        Args:
            with_inputs: Give each line its text or its features' values too.
            overwrite: Replace a file that is not the unchanged output of an audit.
            budget: Write only the lines that `draw` gives.
        """
        source = self._population.source
        require_safe_output(Path(path), self.run, source.name)
        lines = self.lines if budget is None else self.draw(budget)
        if with_inputs:
            lines = [line | source.cells_of(line["row"], [*line, *COLUMNS]) for line in lines]
        with Outputs("audit", overwrite).replacing(Path(path)):
            write_csv(Path(path), lines, private=True)

    def write_page(
        self,
        path: str | Path,
        count: int = SUSPECTS_ON_A_PAGE,
        overwrite: bool = False,
        budget: int | None = None,
    ) -> None:
        """Write a page for reviewing the `count` most suspect labels, or a `budget`'s `draw`.

        The page holds private samples.
        """
        require_safe_output(Path(path), self.run, self._population.source.name)
        to_check = self._suspects(count) if budget is None else self.draw(budget)
        earlier = [line for line in self.lines if line["corrected"] or self._was_relabelled(line)]
        with Outputs("audit", overwrite).replacing(Path(path)):
            write_review_page(
                Path(path), to_check, earlier, self._population, self.run, bool(budget)
            )

    def _suspects(self, count: int) -> list[Line]:
        """Return the most suspect unchecked lines. Each suggests another outcome, or ""."""
        alternatives: dict[int, str] = {}
        for scored in self._scored.values():
            *_, others = scored.name_outcomes()
            alternatives.update(zip(scored.rows.tolist(), others, strict=True))
        lines = [
            line for line in self.lines if not line["corrected"] and line["row"] in alternatives
        ]
        write = self.notation.write
        return [{**line, "suggested": write(alternatives[line["row"]])} for line in lines[:count]]

    @cached_property
    def _verdicts(self) -> dict[int, dict[str, str]]:
        """By row, the cells that the run keeps of each verdict."""
        verdicts = self._population.verdicts
        lines = verdicts.lines if verdicts else []
        return {int(cells["row"]): cells for cells in lines if "corrected" in cells}

    def _was_relabelled(self, line: Line) -> bool:
        """Return whether a corrections file, and not simulated noise, changed the line's label."""
        return self._population.truth is None and line["label"] != self._source_label(line["row"])

    def _source_label(self, row: int) -> str:
        source = self._population.source
        return self.notation.write(source.classes[source.y[row]])

    def gallery(self, count: int = 48) -> list[Suspect]:
        """Return the most suspect samples, for `report`. They are private data."""
        return [
            Suspect(row, self._population.source.shown(row["row"])) for row in self.rows[:count]
        ]


def audit(run: Run | str | Path, data: FederatedData | Place | None = None) -> Audit:
    """Score every label as 1 − P(true = label | x, label), from the model and any checks or votes.

    A number, a time to an event or a set of tags gets its target's `suspicion` for a score.
    A client's scores need only its own samples and the finished run. Only a simulation joins votes
    that different clients have cast.

    Args:
        run: A run or its folder.
        data: The run's data, if it has moved or was a Python object.
    """
    model = TrainedModel.of(run)
    with capture_warnings() as warnings:
        population = load_run_data(model, data)
    is_same_data = is_unchanged(model, population)
    if not is_same_data:  # Otherwise `fit` has already shown these warnings.
        for warning in warnings:
            log.warning("%s", warning)
        log.warning("The data is no longer quite that which the run was trained on.")
    problems = {
        oddity.client: oddity.text
        for oddity in find_client_anomalies(population, model.description)
        if oddity.spoils_predictions
    }
    scored, rows = dict(score_labels(model, population, is_same_data)), []
    noise_rates = dict.fromkeys(scored, math.nan)
    notation = Notation.of(population.source, population.classes)
    for client, problem in problems.items():
        log.warning("%s Until that is mended, its labels are not judged.", problem)
        # Its labels are listed like checked ones: with a score of 0, and no other suggestion.
        rows += _client_rows(client, scored.pop(client).unjudged(), population, notation)
    of_classes = {name: part for name, part in scored.items() if isinstance(part, ScoredLabels)}
    if votes := join_votes(population, of_classes):
        scored |= votes.applied_to(of_classes)
    impossible: dict[int, str] = {}
    for client, of_client in scored.items():
        noise_rates[client] = float(of_client.scores.mean())
        rows += _client_rows(client, of_client, population, notation)
        impossible |= of_client.impossible if isinstance(of_client, ScoredOutcomes) else {}
    for row in rows if impossible else ():
        row["impossible"] = impossible.get(row["row"], "")
    rows.sort(key=lambda row: (-row["score"], row["row"]))
    return Audit(rows, noise_rates, model.run, votes, population, scored)


def _client_rows(
    client: str, scored: ScoredRows, population: Population, notation: Notation
) -> list[Line]:
    """Return one client's part of `Audit.rows`."""
    labels, likeliest, _ = scored.name_outcomes()
    columns = scored.rows.tolist(), labels, likeliest, scored.scores.tolist()
    return [
        {
            "row": row,
            "client": client,
            **population.source.keys_of(row, taken=COLUMNS),
            "label": notation.write(label),
            "suggested": notation.write(suggested),
            "score": score,
        }
        for row, label, suggested, score in zip(*columns, strict=True)
    ]
