"""Ranking each client's labels by the probability that they are wrong."""

import logging
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from fedbeat.data.description.anomalies import find_client_anomalies
from fedbeat.data.options import FederatedData
from fedbeat.data.population import Population
from fedbeat.data.source import name_of
from fedbeat.data.verdicts.lines import COLUMNS, DROP
from fedbeat.files import write_csv
from fedbeat.inference.label_scores import ScoredLabels, score_labels
from fedbeat.inference.output_paths import require_safe_output
from fedbeat.inference.run_data import is_unchanged, load_run_data
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.notices import capture_warnings
from fedbeat.overwriting import Outputs
from fedbeat.reports.gallery import Suspect
from fedbeat.review.findings import WORTH_CHECKING, ClientFinding
from fedbeat.review.page import write_review_page
from fedbeat.runs.run import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Audit:
    """The clients' labels, most suspect first.

    Args:
        rows: For each sample, its `row` in the source, its `client`, its `label`, the `suggested`
            one, the `score`, and its file or id if it has one. A label that a person has checked
            scores 0.
        noise_rates: Each client's estimated share of wrong labels, which is its mean score. The
            rate is NaN if the client's columns are too unlike the others' for the model to apply.
    """

    rows: list[dict[str, Any]] = field(repr=False)
    noise_rates: dict[str, float]
    _population: Population = field(repr=False)
    _run: Run = field(repr=False)
    _scored: dict[str, ScoredLabels] = field(repr=False)

    @cached_property
    def clients(self) -> dict[str, ClientFinding]:
        """The summary of each client whose labels could be scored."""
        classes = self._population.classes
        return {name: ClientFinding.of(scored, classes) for name, scored in self._scored.items()}

    @property
    def worth_checking(self) -> dict[str, int]:
        """The number of labels that are more likely wrong than right, by class, without zeros."""
        return dict(Counter(row["label"] for row in self.rows if row["score"] > WORTH_CHECKING))

    @property
    def disputed_shares(self) -> tuple[float, float] | None:
        """The shares of training labels and of held-out labels that the model disputes.

        The further apart the shares are, the more wrong labels the model has memorised. This is
        None unless the audit has rows of both kinds.
        """
        counts = torch.zeros(2, 2)  # [is unseen, is disputed]
        for scored in self._scored.values():
            is_disputed = scored.logits.argmax(1) != scored.labels
            counts += (2 * scored.is_unseen + is_disputed).bincount(minlength=4).view(2, 2)
        seen, unseen = (counts[:, 1] / counts.sum(1)).tolist()
        return (seen, unseen) if counts.sum(1).all() else None

    @cached_property
    def lines(self) -> list[dict[str, Any]]:
        """The lines of the CSV file: `rows`, with a `fingerprint` and any verdict as `corrected`.

        Rows that earlier reviews dropped come last, so that a file of these lines drops them too.
        """
        population, source = self._population, self._population.source
        checked = population.is_checked
        is_checked = [False] * len(source) if checked is None else checked.tolist()
        lines = [
            {**line, "corrected": line["label"] if is_checked[line["row"]] else ""}
            for line in self.rows
        ]
        for row in population.dropped:
            client = name_of(source.fields["client"][row]) if "client" in source.fields else ""
            lines.append(
                {
                    **dict.fromkeys(lines[0], ""),
                    **source.keys_of(row, COLUMNS),
                    "row": row,
                    "client": client,
                    "label": source.classes[source.y[row]],
                    "score": 0.0,
                    "corrected": DROP,
                }
            )
        assert population.fingerprinter is not None
        fingerprints = population.fingerprinter.current
        return [{**line, "fingerprint": str(fingerprints[line["row"]])} for line in lines]

    def write(self, path: str | Path, with_inputs: bool = False, overwrite: bool = False) -> None:
        """Write the lines as CSV, for a reviewer to fill in `corrected`.

        Args:
            with_inputs: Give each line its text or its features' values too.
            overwrite: Replace a file that is not the unchanged output of an audit.
        """
        source, lines = self._population.source, self.lines
        require_safe_output(Path(path), self._run, source.name)
        if with_inputs:
            lines = [line | source.cells_of(line["row"], taken=list(line)) for line in lines]
        with Outputs("audit", overwrite).replacing(Path(path)):
            write_csv(Path(path), lines, private=True)

    def write_page(self, path: str | Path, count: int = 1000, overwrite: bool = False) -> None:
        """Write a page for reviewing the `count` most suspect labels. It holds private samples."""
        require_safe_output(Path(path), self._run, self._population.source.name)
        alternatives: dict[int, int] = {}
        for scored in self._scored.values():
            alternatives.update(
                zip(scored.rows.tolist(), scored.alternatives.tolist(), strict=True)
            )
        classes = self._population.classes
        unchecked = (
            line for line in self.lines if not line["corrected"] and line["row"] in alternatives
        )
        to_check = [
            {**line, "suggested": classes[alternatives[line["row"]]]}
            for line in islice(unchecked, count)
        ]
        earlier = [line for line in self.lines if line["corrected"] or self._was_relabelled(line)]
        with Outputs("audit", overwrite).replacing(Path(path)):
            write_review_page(Path(path), to_check, earlier, self._population, self._run)

    def _was_relabelled(self, line: dict[str, Any]) -> bool:
        """Return whether a corrections file, and not simulated noise, changed the line's label."""
        source, truth = self._population.source, self._population.truth
        return truth is None and line["label"] != source.classes[source.y[line["row"]]]

    def gallery(self, count: int = 48) -> list[Suspect]:
        """Return the most suspect samples, for `report`. They are private data."""
        return [
            Suspect(row, self._population.source.shown(row["row"])) for row in self.rows[:count]
        ]


def audit(run: Run | str | Path, data: FederatedData | None = None) -> Audit:
    """Score every label as 1 − P(true = label | x, label), from the classifier and T.

    A client's scores come from its own samples and the finished model alone.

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
    rows, noise_rates, scored_clients = [], {}, {}
    for client, scored in score_labels(model, population, is_same_data):
        if client in problems:
            log.warning("%s Until that is mended, its labels are not judged.", problems[client])
            noise_rates[client] = math.nan
            # Its labels are listed like checked ones: with a score of 0, and no other suggestion.
            scored = replace(scored, is_checked=torch.ones_like(scored.is_checked))
        else:
            noise_rates[client] = float(scored.scores.mean())
            scored_clients[client] = scored
        rows += _client_rows(client, scored, population)
    rows.sort(key=lambda row: (-row["score"], row["row"]))
    return Audit(rows, noise_rates, population, model.run, scored_clients)


def _client_rows(client: str, scored: ScoredLabels, population: Population) -> list[dict[str, Any]]:
    """Return one client's part of `Audit.rows`."""
    tensors = scored.rows, scored.labels, scored.posterior.argmax(1), scored.scores
    columns = [tensor.tolist() for tensor in tensors]
    return [
        {
            "row": row,
            "client": client,
            **population.source.keys_of(row, taken=COLUMNS),
            "label": population.classes[label],
            "suggested": population.classes[suggested],
            "score": score,
        }
        for row, label, suggested, score in zip(*columns, strict=True)
    ]
