"""A finished run, applied to new inputs."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedbeat.data.preparing import as_trained
from fedbeat.data.readers.objects import read_objects
from fedbeat.data.samples import Samples
from fedbeat.data.source import Source, encode, listed
from fedbeat.errors import require
from fedbeat.inference.serving import announce_model, serving
from fedbeat.inference.trained import Trained
from fedbeat.runs.run import Run

log = logging.getLogger(__name__)


class Predictor:
    """A run's classifier, with the preprocessing that it was trained with.

    Its inputs are any path that `--data.source` takes, a Dataset, an array, a list of texts or of
    Pillow images, or for a table a DataFrame or a list of dicts. Labels are not needed.

    Args:
        run: A run or its folder.
        client: Whose model to use: the one that `adapt` has kept for it, or its own weights.
            Where no model is shared, the column `client` of the inputs may say so, row by row.
        options: Options of `FederatedData` that say how to read a table, such as `encoding` or
            `text_column`, where they are not those of the run.

    Attributes:
        classes: The class names.
    """

    def __init__(self, run: Run | str | Path, client: str | None = None, **options: Any) -> None:
        self._trained = trained = Trained.of(run)
        self._client = None if client is None else str(client)
        self._network = cache(partial(serving, trained))
        self.classes = list(trained.description.classes)
        self._root = trained.run.config["data"]["root"]
        self._schema = trained.description.schema
        layout = self._schema.layout_like(self._schema.rules.layout_for_new_inputs())
        self._layout = replace(layout, **options)
        if self._client or not trained.is_personal:
            self._network(self._client)
        announce_model(trained, self._client)

    def __call__(
        self, inputs: object, probabilities: bool = False, threshold: float | None = None
    ) -> list[dict[str, Any]]:
        """For each input in order: its `label`, the `confidence`, and its file or id if any.

        An image that cannot be read gets None for both.

        Args:
            probabilities: Also give `p_<class>` for each class.
            threshold: With two classes, choose the second from this probability on.
        """
        require(
            threshold is None or (len(self.classes) == 2 and 0 <= threshold <= 1),
            "A threshold is a probability from 0 to 1, and needs two classes.",
        )
        source = self._read(inputs)
        found = self._probabilities(source)
        labels = found.argmax(1) if threshold is None else (found[:, 1] >= threshold).astype(int)
        columns = [f"p_{name}" for name in self.classes] * probabilities
        rows = []
        for row, (label, own) in enumerate(zip(labels, found.astype(float).round(6), strict=True)):
            cells = [self.classes[label], own[label].item(), *own[: len(columns)].tolist()]
            names = ("label", "confidence", *columns)
            known = (
                dict.fromkeys(names) if np.isnan(own[0]) else dict(zip(names, cells, strict=True))
            )
            rows.append({**source.keys_of(row, taken=names), **known})
        return rows

    def probabilities(self, inputs: object) -> np.ndarray:
        """[N, C], in the order of `classes`. The row of an unreadable image is NaN."""
        return self._probabilities(self._read(inputs))

    def _read(self, inputs: object) -> Source:
        return replace(read_objects(inputs, self._root, self._layout), labels=None)

    def _probabilities(self, source: Source) -> np.ndarray:
        samples = as_trained(source, self._schema, self._root)
        probabilities = np.full((len(source), len(self.classes)), np.nan, np.float32)
        for client, own in self._by_client(source, samples).items():
            if len(own):
                logits = self._trained.outputs(self._network(client), own)
                probabilities[own.rows.numpy()] = self._trained.target.predict(logits).numpy()
        return probabilities

    def _by_client(self, source: Source, samples: Samples) -> Mapping[str | None, Samples]:
        if self._client and "client" in source.fields:
            others = [name for name in encode(source.fields["client"])[1] if name != self._client]
            if others:
                log.warning(
                    "The rows of %s also get the model of client %s.",
                    listed(others, len(others)), self._client,
                )  # fmt: skip
        if self._client or not self._trained.is_personal or "client" not in source.fields:
            return {self._client or self._trained.owner(None): samples}
        owners, names = encode(source.fields["client"][samples.rows.numpy()])
        return {name: samples[torch.from_numpy(owners == i)] for i, name in enumerate(names)}
