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

from fedbeat.data.description.oddities import client_oddities
from fedbeat.data.options import FederatedData
from fedbeat.data.population import Population
from fedbeat.data.source import name_of
from fedbeat.data.verdicts.lines import COLUMNS, DROP
from fedbeat.files import write_csv
from fedbeat.inference.judging import Judged, judged
from fedbeat.inference.loading import is_unchanged, own_data
from fedbeat.inference.outputs import require_harmless
from fedbeat.inference.trained import Trained
from fedbeat.notices import capture_warnings
from fedbeat.overwriting import Outputs
from fedbeat.reports.gallery import Suspect
from fedbeat.review.findings import WORTH_CHECKING, ClientFinding
from fedbeat.review.page import write_review
from fedbeat.runs.run import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Audit:
    """The clients' labels, most suspect first.

    Args:
        rows: For each sample, its `row` in the source, its `client`, its `label`, the `suggested`
            one, the `score`, and its file or id if it has one. A label that a person has checked
            scores 0.
        noise_rates: Each client's estimated share of wrong labels: its mean score. It is NaN
            for a client whose columns are too far from the others' for the model to judge.
    """

    rows: list[dict[str, Any]] = field(repr=False)
    noise_rates: dict[str, float]
    _population: Population = field(repr=False)
    _run: Run = field(repr=False)
    _judged: dict[str, Judged] = field(repr=False)

    @cached_property
    def clients(self) -> dict[str, ClientFinding]:
        """For each client that was judged, the range of its noise, and how it errs."""
        classes = self._population.classes
        return {name: ClientFinding.of(own, classes) for name, own in self._judged.items()}

    @property
    def worth_checking(self) -> dict[str, int]:
        """How many labels are more likely wrong than right, for each label that has any."""
        return dict(Counter(row["label"] for row in self.rows if row["score"] > WORTH_CHECKING))

    @property
    def memorising(self) -> tuple[float, float] | None:
        """The shares of trained-on and of held-out labels that the model disputes, given both.

        The further apart they are, the more wrong labels it has learnt.
        """
        counts = torch.zeros(2, 2)
        for own in self._judged.values():
            cells = 2 * own.is_unseen + (own.predicted != own.labels)
            counts += cells.bincount(minlength=4).view(2, 2)
        seen, unseen = (counts[:, 1] / counts.sum(1)).tolist()
        return (seen, unseen) if counts.sum(1).all() else None

    @cached_property
    def lines(self) -> list[dict[str, Any]]:
        """`rows` with each one's `fingerprint`, and earlier reviews' verdicts under `corrected`.

        Rows that those reviews dropped come last, so that a file of these lines drops them too.
        """
        source, checked = self._population.source, self._population.is_checked
        is_checked = [False] * len(source) if checked is None else checked.tolist()
        lines = [{**row, "corrected": row["label"] * is_checked[row["row"]]} for row in self.rows]
        for row in self._population.dropped:
            known = {"row": row, **source.keys_of(row, COLUMNS), "score": 0.0, "corrected": DROP}
            known["client"] = (
                name_of(source.fields["client"][row]) if "client" in source.fields else ""
            )
            lines.append(
                {**dict.fromkeys(lines[0], ""), **known, "label": source.classes[source.y[row]]}
            )
        assert self._population.fingerprinter is not None
        fingerprints = self._population.fingerprinter.current
        return [{**line, "fingerprint": str(fingerprints[line["row"]])} for line in lines]

    def write(self, path: str | Path, with_inputs: bool = False, overwrite: bool = False) -> None:
        """Write the lines as CSV, for a reviewer to fill in `corrected`.

        Args:
            with_inputs: Give each line its text or its features' values too.
            overwrite: Replace a file that is not the unchanged output of an audit.
        """
        source, lines = self._population.source, self.lines
        require_harmless(Path(path), self._run, source.name)
        if with_inputs:
            lines = [line | source.cells_of(line["row"], taken=list(line)) for line in lines]
        with Outputs("audit", overwrite).replacing(Path(path)):
            write_csv(Path(path), lines, private=True)

    def write_page(self, path: str | Path, count: int = 1000, overwrite: bool = False) -> None:
        """Write a page to review the `count` most suspect labels on. It holds their samples."""
        require_harmless(Path(path), self._run, self._population.source.name)
        alternatives: dict[int, int] = {}
        for own in self._judged.values():
            best = own.logits.add(own.log_columns).scatter(1, own.labels[:, None], -math.inf)
            alternatives |= dict(zip(own.rows.tolist(), best.argmax(1).tolist(), strict=True))
        classes, source = self._population.classes, self._population.source
        unchecked = (e for e in self.lines if not e["corrected"] and e["row"] in alternatives)
        suspects = [
            Suspect({**e, "suggested": classes[alternatives[e["row"]]]}, source.shown(e["row"]))
            for e in islice(unchecked, count)
        ]
        earlier = [e for e in self.lines if e["corrected"] or self._was_changed(e)]
        with Outputs("audit", overwrite).replacing(Path(path)):
            write_review(Path(path), suspects, earlier, classes, self._run.data["run_id"])

    def _was_changed(self, line: dict[str, Any]) -> bool:
        """By corrections that gave another `label`, and no verdict."""
        source, truth = self._population.source, self._population.truth
        return truth is None and line["label"] != source.classes[source.y[line["row"]]]

    def gallery(self, count: int = 48) -> list[Suspect]:
        """The most suspect samples themselves, for `report`. They are private data."""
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
    trained = Trained.of(run)
    with capture_warnings() as warnings:
        population = own_data(trained, data)
    if not (is_same := is_unchanged(trained, population)):  # Otherwise `fit` has given them.
        for each in (*warnings, "The data is no longer quite that which the run was trained on."):
            log.warning("%s", each)
    oddities = client_oddities(population, trained.description)
    spoilt = {each.client: each.text for each in oddities if each.spoils_predictions}
    rows, rates, sound = [], {}, {}
    for client, own in judged(trained, population, is_same):
        if client in spoilt:
            log.warning("%s Until that is mended, its labels are not judged.", spoilt[client])
            own, rates[client] = replace(own, is_checked=torch.ones_like(own.is_checked)), math.nan
        else:
            sound[client], rates[client] = own, float(own.scores.mean())
        rows += _rows(client, own, population)
    ranked = sorted(rows, key=lambda row: (-row["score"], row["row"]))
    return Audit(ranked, rates, population, trained.run, sound)


def _rows(client: str, own: Judged, population: Population) -> list[dict[str, Any]]:
    columns = (each.tolist() for each in (own.rows, own.labels, own.belief.argmax(1), own.scores))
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
