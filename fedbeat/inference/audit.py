"""Ranking each client's labels by the probability that they are wrong."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from fedbeat.data.description.oddities import client_oddities
from fedbeat.data.options import FederatedData
from fedbeat.data.pipeline import load
from fedbeat.data.population import Population
from fedbeat.data.readers.corrections import DROP
from fedbeat.data.readers.dispatch import is_at_hand
from fedbeat.data.samples import Samples
from fedbeat.errors import require
from fedbeat.files import write_csv
from fedbeat.inference.outputs import require_harmless
from fedbeat.inference.trained import Trained
from fedbeat.modules.beliefs import disputed_share, even_columns, posterior
from fedbeat.modules.transition_estimator import TransitionEstimator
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
    """

    rows: list[dict[str, Any]] = field(repr=False)
    noise_rates: dict[str, float]
    _population: Population = field(repr=False)
    _run: Run = field(repr=False)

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
    rows, rates = [], {}
    oddities = client_oddities(population, trained.description)
    spoilt = {each.client: each.text for each in oddities if each.spoils_predictions}
    for client, own in _scored(trained, population, is_unchanged):
        if client in spoilt:
            log.warning("%s Until that is mended, its labels are not judged.", spoilt[client])
            own = [{**row, "suggested": row["label"], "score": 0.0} for row in own]
        rows += own
        rates[client] = math.nan if client in spoilt else fmean(row["score"] for row in own)
    ranked = sorted(rows, key=lambda row: (-row["score"], row["row"]))
    return Audit(ranked, rates, population, trained.run)


def _scored(
    trained: Trained, population: Population, is_unchanged: bool
) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    classes = trained.description.classes
    models = lru_cache(1)(lambda owner: (trained.network(owner), _estimator(trained, owner)))
    for client, holdings in population.clients.items():
        parts = vars(holdings).values()
        labels = torch.cat([part.labels for part in parts])
        samples = Samples(holdings.train.inputs, torch.cat([p.rows for p in parts]), (labels,))
        network, estimator = models(trained.owner(client))
        logits = trained.outputs(network, samples.with_targets())
        private = trained.load(trained.stage, client)
        if (
            "out_of_fold" in private and is_unchanged
        ):  # From models that did not train on these samples.
            logits[: len(holdings.train)] = private["out_of_fold"]
        if (transition := private.get("transition")) is not None:
            log_columns = transition.log().T[labels]
        elif estimator is not None:
            log_columns = trained.outputs(estimator.log_columns, samples)
        else:
            log_columns = even_columns(labels, len(classes), disputed_share(logits, labels))
        belief = posterior(logits, log_columns)
        scores = belief.scatter(1, labels[:, None], 0).sum(1)
        columns = (each.tolist() for each in (samples.rows, labels, belief.argmax(1), scores))
        yield (
            client,
            [
                {
                    "row": row,
                    "client": client,
                    **population.source.keys_of(row, taken=COLUMNS),
                    "label": classes[label],
                    "suggested": classes[suggested],
                    "score": min(score, 1.0),
                }
                for row, label, suggested, score in zip(*columns, strict=True)
            ],
        )


def _estimator(trained: Trained, client: str | None) -> TransitionEstimator | None:
    if (stage := trained.last_stage_with("estimator")) is None:
        return None
    saved = trained.model(stage, client)
    estimator = TransitionEstimator(**saved["hyper_parameters"])
    estimator.load_state_dict(saved["state_dict"])
    return estimator.eval()
