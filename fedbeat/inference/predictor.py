"""Predicting with a finished run on new inputs."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedbeat.data.preparing import prepare_samples
from fedbeat.data.readers.objects import read_objects
from fedbeat.data.samples import Samples
from fedbeat.data.source import Source, encode, format_list
from fedbeat.data.study.mapping_file import read_mappings
from fedbeat.errors import require
from fedbeat.inference.serving import announce_model, load_serving_network
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.runs.run import Run

log = logging.getLogger(__name__)


class Predictor:
    """A run's classifier, with the preprocessing that it was trained with.

    Its inputs are any path that `--data.source` takes, a Dataset, an array, a list of texts or of
    Pillow images, or for a table a DataFrame or a list of dicts. Labels are not needed.

    Args:
        run: A run or its folder.
        client: Whose model to use: the one that `adapt` kept for this client, or its own weights.
            If no model is shared, a column `client` in the inputs may name one for each row.
        options: Options of `FederatedData` that say how to read a table, such as `encoding`,
            `text_column` or `mapping`, where they are not those of the run.

    Attributes:
        classes: The class names.
    """

    def __init__(self, run: Run | str | Path, client: str | None = None, **options: Any) -> None:
        self._model = model = TrainedModel.of(run)
        self._client = None if client is None else str(client)
        self._network = cache(partial(load_serving_network, model))
        self.classes = list(model.description.classes)
        self._root = model.run.config["data"]["root"]
        self._schema = model.description.schema
        layout = self._schema.layout_like(self._schema.rules.layout_for_new_inputs())
        mappings = read_mappings(options.pop("mapping", None), layout.mappings)
        mappings = mappings.only_of(self._client) if self._client else mappings
        self._layout = replace(layout, mappings=replace(mappings, is_settled=True), **options)
        if self._client or not model.is_personal:
            self._network(self._client)  # A wrong client fails now, and not at the first call.
        announce_model(model, self._client)

    def __call__(
        self, inputs: object, probabilities: bool = False, threshold: float | None = None
    ) -> list[dict[str, Any]]:
        """Return each input's `label`, the `confidence`, and its file or id if it has one.

        An image that cannot be read gets None for its label and its confidence.

        Args:
            probabilities: Also give `p_<class>` for each class.
            threshold: With two classes, choose the second from this probability on.
        """
        require(
            threshold is None or (len(self.classes) == 2 and 0 <= threshold <= 1),
            "A threshold is a probability from 0 to 1, and needs two classes.",
        )
        source = self._read(inputs)
        predicted = self._probabilities(source)
        if threshold is None:
            labels = predicted.argmax(1)
        else:
            labels = (predicted[:, 1] >= threshold).astype(int)
        columns = ["label", "confidence"]
        if probabilities:
            columns += [f"p_{name}" for name in self.classes]
        predictions = []
        for row, by_class in enumerate(predicted.astype(float).round(6).tolist()):
            label = labels[row]
            cells = [self.classes[label], by_class[label], *(by_class if probabilities else [])]
            if np.isnan(by_class[0]):
                cells = [None] * len(columns)
            prediction = dict(zip(columns, cells, strict=True))
            predictions.append({**source.keys_of(row, taken=columns), **prediction})
        return predictions

    def probabilities(self, inputs: object) -> np.ndarray:
        """Return probabilities, [N, C], in the order of `classes`. An unreadable image gets NaN."""
        return self._probabilities(self._read(inputs))

    def _read(self, inputs: object) -> Source:
        return replace(read_objects(inputs, self._root, self._layout), labels=None)

    def _probabilities(self, source: Source) -> np.ndarray:
        samples = prepare_samples(source, self._schema, self._root)
        probabilities = np.full((len(source), len(self.classes)), np.nan, np.float32)
        for client, client_samples in self._split_by_client(source, samples).items():
            if len(client_samples):
                logits = self._model.apply(self._network(client), client_samples)
                rows = client_samples.rows.numpy()
                probabilities[rows] = self._model.target.predict(logits).numpy()
        return probabilities

    def _split_by_client(self, source: Source, samples: Samples) -> Mapping[str | None, Samples]:
        """Group the samples by the client whose network predicts them. None is the joint one."""
        if self._client and "client" in source.fields:
            _, names = encode(source.fields["client"])
            if others := [name for name in names if name != self._client]:
                shown = format_list(others, len(others))
                log.warning("The rows of %s also get the model of client %s.", shown, self._client)
        if self._client or not self._model.is_personal or "client" not in source.fields:
            return {self._client or self._model.owner(None): samples}
        owners, names = encode(source.fields["client"][samples.rows.numpy()])
        return {name: samples[torch.from_numpy(owners == i)] for i, name in enumerate(names)}
