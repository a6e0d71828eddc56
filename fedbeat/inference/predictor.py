"""Predicting with a finished run on new inputs."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.preparing import prepare_samples
from fedbeat.data.readers.objects import read_objects
from fedbeat.data.samples import Samples
from fedbeat.data.source import Source, encode
from fedbeat.data.study.mapping_file import read_mappings
from fedbeat.errors import UserError, require, require_at_least
from fedbeat.inference.explaining.probe import column_slots
from fedbeat.inference.explaining.reasons import find_reasons, reason_names
from fedbeat.inference.serving import announce_model, load_serving_network, load_serving_target
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.listing import format_list
from fedbeat.runs.run import Run
from fedbeat.targets.target import PredictionOptions, Target

log = logging.getLogger(__name__)


class Predictor:
    """A run's model, with the preprocessing that it was trained with.

    Its inputs are any path that `--data.source` takes, a Dataset, an array, a list of texts or of
    Pillow images, or for a table a DataFrame or a list of dicts. Labels are not needed.

    Args:
        run: A run or its folder.
        client: Whose model to use: the one that `adapt` kept for this client, or its own weights.
            If no model is shared, a column `client` in the inputs may name one for each row. A
            number's interval is also that of the client, named in either way.
        options: Options of `FederatedData` that say how to read a table, such as `encoding`,
            `text_column` or `mapping`, where they are not those of the run.

    Attributes:
        classes: The names of the classes, or of the labels. Other targets have none.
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
        self,
        inputs: object,
        probabilities: bool = False,
        threshold: float | None = None,
        times: Sequence[float] | float = (),
        reasons: int = 0,
    ) -> list[dict[str, Any]]:
        """Return each input's prediction, after its file or id if it has one.

        Classes give `label` and `confidence`. A number gives `value`, with a 90% interval from
        `low` to `high`. Survival gives `risk`, where higher means sooner. Several labels give
        `label`, as `a|b`. An image that cannot be read gets None for each of these.

        Args:
            probabilities: Also give `p_<name>` for each class or label.
            threshold: Choose the second of two classes, or any of several labels, from this
                probability on.
            times: For survival, also give `survival_<time>`: the probability of no event by then.
            reasons: Also give so many columns that moved the prediction most, as `reason_1` and so
                on. `effect_1` is by how much it raised the prediction that `effect_on` names.
        """
        options = PredictionOptions(self.classes, probabilities, threshold, _as_times(times))
        self._require_suitable(options)
        require_at_least("--reasons", reasons, 0)
        reasons = reasons and min(reasons, len(column_slots(self._schema)))
        source = self._read(inputs)
        by_client = self._prepare(source)
        outputs, is_readable = self._outputs(source, by_client)
        reason_columns = self._reason_columns(source, by_client, reasons) if reasons else {}
        predictions: list[dict[str, Any]] = [{}] * len(source)
        for target, rows in self._rows_by_target(source):
            columns = target.prediction_columns(outputs[rows], options)
            columns |= {name: cells[rows].tolist() for name, cells in reason_columns.items()}
            for row, *cells in zip(rows.tolist(), *columns.values(), strict=True):
                named = zip(columns, cells, strict=True)
                prediction = dict(named) if is_readable[row] else dict.fromkeys(columns)
                predictions[row] = source.keys_of(row, taken=list(columns)) | prediction
        if unbounded := sum(prediction.get("high") == np.inf for prediction in predictions):
            log.warning(
                "%s of the intervals are infinite, since too few rows were there to calibrate "
                "them. A network calibrates on its held-out rows: raise --data.holdout.",
                f"{unbounded:,}",
            )
        return predictions

    def probabilities(self, inputs: object) -> np.ndarray:
        """Return probabilities, [N, C], in the order of `classes`. An unreadable image gets NaN."""
        self._require_suitable(PredictionOptions(probabilities=True))
        source = self._read(inputs)
        outputs, is_readable = self._outputs(source, self._prepare(source))
        probabilities = self._model.target.predict(outputs).numpy()
        probabilities[~is_readable] = np.nan
        return probabilities

    def _require_suitable(self, options: PredictionOptions) -> None:
        """Refuse an option that does not apply to what the run predicts, or is out of range."""
        target = self._model.target
        is_given = {
            "probabilities": options.probabilities,
            "threshold": options.threshold is not None,
            "times": bool(options.times),
        }
        suitable = " and ".join(f"--{name}" for name in target.prediction_options)
        for name in is_given:
            require(
                not is_given[name] or name in target.prediction_options,
                f"--{name} does not apply to this run, whose target is `{target.kind}`. "
                + (f"It takes {suitable}." if suitable else "Leave it out."),
            )
        require(
            options.threshold is None or 0 <= options.threshold <= 1,
            "A threshold is a probability from 0 to 1.",
        )

    def _read(self, inputs: object) -> Source:
        return replace(read_objects(inputs, self._root, self._layout), labels=None)

    def _prepare(self, source: Source) -> Mapping[str | None, Samples]:
        return self._split_by_client(source, prepare_samples(source, self._schema, self._root))

    def _reason_columns(
        self, source: Source, by_client: Mapping[str | None, Samples], count: int
    ) -> dict[str, np.ndarray]:
        """Return the columns of `reason_names`, each with N texts or numbers."""
        names = reason_names(count)
        cells = np.full((len(source), len(names)), None)
        for client, samples in by_client.items():
            if len(samples):
                serving = self._network(client), load_serving_target(self._model, client)
                cells[samples.rows.numpy()] = find_reasons(self._model, *serving, samples, count)
        return dict(zip(names, cells.T, strict=True))

    def _outputs(
        self, source: Source, by_client: Mapping[str | None, Samples]
    ) -> tuple[Tensor, np.ndarray]:
        """Return the network's outputs, [N, W], and whether each row could be read, [N]."""
        outputs = torch.full((len(source), self._model.width), torch.nan)
        for client, client_samples in by_client.items():
            if len(client_samples):
                network = self._network(client)
                outputs[client_samples.rows] = self._model.apply(network, client_samples)
        return outputs.nan_to_num(), ~outputs.isnan().any(1).numpy()

    def _rows_by_target(self, source: Source) -> Iterator[tuple[Target, np.ndarray]]:
        """Group the rows by their client's target, which holds that client's own intervals."""
        model = self._model
        client = self._client or model.run.data.get("site")
        is_joint = not (self._client or model.is_personal)
        target_for = model.target_for if is_joint else partial(load_serving_target, model)
        if client or "client" not in source.fields:
            yield target_for(client), np.arange(len(source))
            return
        owners, names = encode(source.fields["client"])
        is_shared = np.ones(len(source), bool)
        for position, name in enumerate(names):
            if (target := target_for(name)) != model.target:
                is_shared[owners == position] = False
                yield target, np.flatnonzero(owners == position)
        if is_shared.any():
            yield model.target, np.flatnonzero(is_shared)

    def _split_by_client(self, source: Source, samples: Samples) -> Mapping[str | None, Samples]:
        """Group the samples by the client whose network predicts them. None is the joint one."""
        if self._client and "client" in source.fields:
            _, names = encode(source.fields["client"])
            if others := [name for name in names if name != self._client]:
                shown = format_list(others)
                log.warning("The rows of %s also get the model of client %s.", shown, self._client)
        if self._client or not self._model.is_personal or "client" not in source.fields:
            return {self._client or self._model.owner(None): samples}
        owners, names = encode(source.fields["client"][samples.rows.numpy()])
        return {name: samples[torch.from_numpy(owners == i)] for i, name in enumerate(names)}


def _as_times(times: Sequence[float] | float) -> list[float]:
    """Return the distinct times in the order given, and refuse any that is not a time."""
    advice = "Times are numbers from 0 up, in the unit of the run's `time` column."
    try:
        values = np.array(times, float).ravel()
    except (TypeError, ValueError):
        raise UserError(advice) from None
    require((np.isfinite(values) & (values >= 0)).all(), advice)
    return list(dict.fromkeys(values.tolist()))
