"""Ranking each client's labels by the probability that they are wrong."""

import logging
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import one_hot

from fedbeat.data.description.oddities import client_oddities
from fedbeat.data.options import FederatedData
from fedbeat.data.pipeline import load
from fedbeat.data.population import Population
from fedbeat.data.readers.corrections import DROP
from fedbeat.data.readers.dispatch import is_at_hand
from fedbeat.errors import require
from fedbeat.files import write_csv
from fedbeat.inference.findings import WORTH_CHECKING, ClientFinding
from fedbeat.inference.judging import Judged, judged
from fedbeat.inference.outputs import require_harmless
from fedbeat.inference.trained import Trained
from fedbeat.results.gallery import Suspect
from fedbeat.results.run import Run

log = logging.getLogger(__name__)

COLUMNS = ("row", "client", "label", "suggested", "score", "corrected")


@dataclass(frozen=True)
class Audit:
    """The clients' labels, most suspect first.

    Args:
        rows: For each sample, its `row` in the source, its `client`, its `label`, the `suggested`
            one, the `score`, and its file or id if it has one.
        noise_rates: Each client's estimated share of wrong labels: its mean score. It is NaN
            for a client whose columns are too far from the others' for the model to judge.
        clients: For each of the others, the range of that share, and how it errs.
        memorising: The shares of trained-on and of held-out labels that the model disputes. The
            further apart, the more wrong labels it has learnt. None unless there are both.
    """

    rows: list[dict[str, Any]] = field(repr=False)
    noise_rates: dict[str, float]
    _population: Population = field(repr=False)
    _run: Run = field(repr=False)
    clients: dict[str, ClientFinding] = field(repr=False)
    memorising: tuple[float, float] | None

    @property
    def worth_checking(self) -> dict[str, int]:
        """How many labels are more likely wrong than right, for each label that has any."""
        return dict(Counter(row["label"] for row in self.rows if row["score"] > WORTH_CHECKING))

    def write(self, path: str | Path) -> None:
        """As CSV, with an empty column `corrected` for the reviewer.

        Rows that earlier corrections dropped come last, so that this file drops them too.
        """
        require_harmless(Path(path), self._run, self._population.source.name)
        rows, source = [{**row, "corrected": ""} for row in self.rows], self._population.source
        for row in self._population.dropped:
            known = {
                "row": row,
                **source.keys_of(row, COLUMNS),
                "label": source.classes[source.y[row]],
            }
            rows.append({**dict.fromkeys(rows[0], ""), **known, "score": 0.0, "corrected": DROP})
        write_csv(Path(path), rows)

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
    data = data or FederatedData.from_plain(trained.run.config["data"])
    data = data.as_begun_in(trained.run.path)
    require(
        is_at_hand(data.source) or str(data.source).startswith("<"),  # `load` explains that one.
        f"The run's data is not at {data.source}. Say where it is now with --data.source.",
    )
    population = load(data, trained.run.summary["seed"], trained.run.data.get("site"))
    population = population.as_described(trained.description)
    require(
        set(population.clients) <= set(trained.clients),
        f"{population.source.name} has other clients than those of {trained.run.path}.",
    )
    then = trained.run.data["fingerprint"]["data.source"]
    if not (is_unchanged := population.fingerprint["data.source"] == then):
        log.warning("The data is no longer quite that which the run was trained on.")
    oddities = client_oddities(population, trained.description)
    spoilt = {each.client: each.text for each in oddities if each.spoils_predictions}
    rows, rates, findings, disputes = [], {}, {}, torch.zeros(2, 2)
    for client, own in judged(trained, population, is_unchanged):
        if client in spoilt:
            log.warning("%s Until that is mended, its labels are not judged.", spoilt[client])
            own = replace(own, belief=one_hot(own.labels, own.belief.shape[1]).double())
            rates[client] = math.nan
        else:
            rates[client] = float(own.scores.mean())
            findings[client] = ClientFinding.of(own, population.classes)
            cells = 2 * own.is_unseen + (own.predicted != own.labels)
            disputes += cells.bincount(minlength=4).view(2, 2)
        rows += _rows(client, own, population)
    ranked = sorted(rows, key=lambda row: (-row["score"], row["row"]))
    seen, unseen = (disputes[:, 1] / disputes.sum(1)).tolist()
    memorising = (seen, unseen) if disputes.sum(1).all() else None
    return Audit(ranked, rates, population, trained.run, findings, memorising)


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
