"""Federated training behind scikit-learn's interface, for tables that are in memory."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)
from torch import Tensor

from fedbeat.blueprint import Buildable
from fedbeat.data.options import FederatedData, OpenData
from fedbeat.data.preparing import prepare_samples
from fedbeat.data.readers.dispatch import read
from fedbeat.data.readers.layout import USUAL_NAMES, normalize_name
from fedbeat.data.readers.tables.frames import to_arrow
from fedbeat.data.readers.tables.sheet import UNNAMED
from fedbeat.errors import require
from fedbeat.federation.stage import Method
from fedbeat.inference.trained_model import BATCH_SIZE, TrainedModel
from fedbeat.inference.trainer import FederatedTrainer
from fedbeat.methods.auto import Auto
from fedbeat.notices import capture_warnings
from fedbeat.targets.target import TargetKind, resize_outputs

# With fewer rows than this, the small-count rule would leave little of a table.
MIN_ROWS_TO_HIDE = 100
# The readers would give a column of such a name a role, but each column of X is a feature.
RESERVED_NAMES = {"user", *(name for names in USUAL_NAMES.values() for name in names)}


class FederatedEstimator(BaseEstimator):
    """Simulates a federation on the rows of X. It keeps the model, and no rows or run folder.

    Args:
        method: A method that ends with one model for all clients. By default `fedbeat.Auto()`.
        network: As in `FederatedTrainer.fit`.
        data: Options of `FederatedData`, such as `{"categorical": ["postcode"]}`.
        trainer: Options of `FederatedTrainer`. By default it uses one process on the CPU.
        hide_rare: Whether the small-count rule keeps rare categories and nearly constant columns
            out of the model. With `auto`, it does from 100 rows on. With `privacy`, it always does.
        random_state: The seed, a `RandomState`, or None for a seed from NumPy's global generator.
        verbose: Show progress, and log warnings.

    Attributes:
        notices_: The warnings of `fit`, unless they were logged.
        summary_: The run's summary, as in `summary.json`.
    """

    target_kind: ClassVar[TargetKind]

    def __init__(
        self,
        method: Method | None = None,
        network: Buildable | None = None,
        *,
        data: Mapping[str, Any] | None = None,
        trainer: Mapping[str, Any] | None = None,
        hide_rare: bool | Literal["auto"] = "auto",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.method = method
        self.network = network
        self.data = data
        self.trainer = trainer
        self.hide_rare = hide_rare
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: ArrayLike, client: ArrayLike | str | None = None) -> Self:
        """Train on a DataFrame or an array, [N, columns], and the outcomes, [N].

        Args:
            client: Each row's client, [N], or the name of X's column of clients, which is then no
                feature. Without it, all rows are one client's, or those of `data["clients"]`.
        """
        require(self.hide_rare in (True, False, "auto"), "hide_rare is True, False or 'auto'.")
        validate_data(self, X, y, skip_check_array=True)
        data = self._build_data(X, y, client)
        options = {"accelerator": "cpu", "devices": 1, "progress": bool(self.verbose)}
        trainer = FederatedTrainer(**{**options, **(self.trainer or {})})
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31 - 1)
        with TemporaryDirectory(prefix="fedbeat-") as folder, self._quiet() as notices:
            method = self.method or Auto()
            run = trainer.fit(method, data, self.network, seed=int(seed), run_dir=f"{folder}/run")
            model = TrainedModel(run)
            require(
                not model.is_personal,
                "Each client ends with a model of its own, and an estimator holds one. Use "
                "FederatedTrainer and Predictor for this method.",
            )
            self.schema_, self.network_ = model.description.schema, model.network()
            self.targets_ = {name: model.target_for(name) for name in (None, *model.clients)}
            self.summary_ = run.summary
        self.notices_ = notices
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "network_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _encode_labels(self, y: np.ndarray) -> np.ndarray:
        """Return the column of labels to train on, [N]."""
        raise NotImplementedError

    def _build_data(self, X: Any, y: ArrayLike, client: ArrayLike | str | None) -> FederatedData:
        """Return X, y and the clients as one table, with the options by which it is read."""
        columns = _split_columns(X)
        written = list(getattr(self, "feature_names_in_", (f"x{i}" for i in range(len(columns)))))
        self.columns_, self.client_column_ = _feature_names(written), None
        table = dict(zip(self.columns_, columns, strict=True))
        if isinstance(client, str):
            require(client in written, f"X has no column '{client}'. It has: {', '.join(written)}.")
            self.client_column_ = self.columns_[written.index(client)]
            client = table[self.client_column_]
        outcomes = check_array(
            column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y"
        )
        check_consistent_length(columns[0], outcomes, client)
        require(len(outcomes) > 1, "Cannot learn from 1 sample.")
        table["label"] = self._encode_labels(outcomes)
        if client is not None:
            table["client"] = _client_names(client)
            require(all(table["client"]), "Some rows have no client. Give each row one.")

        options = _rename_columns(self.data or {}, dict(zip(written, self.columns_, strict=True)))
        unused = [*(options.get("ignore") or ()), options.get("group_column"), self.client_column_]
        unused_names = {normalize_name(name) for name in unused if name is not None}
        features = [name for name in self.columns_ if name not in unused_names]
        categorical = [name for name in features if table[name].dtype.name == "category"]
        options["categorical"] = [*categorical, *(options.get("categorical") or ())]
        defaults: dict[str, Any] = {"features": features, "clients": 1}
        if self.network is None and isinstance(self.method or Auto(), Auto):
            defaults["holdout"] = 0.0  # Auto cross-validates, and so can learn from all rows.
        hides_rare = (
            len(outcomes) >= MIN_ROWS_TO_HIDE if self.hide_rare == "auto" else self.hide_rare
        )
        source = pa.table({name: to_arrow(column) for name, column in table.items()})
        data_class = FederatedData if hides_rare else OpenData
        return data_class(source, **{**defaults, **options, "target": self.target_kind})

    @torch.no_grad()
    def _outputs(self, X: Any) -> Tensor:
        """Return the network's outputs, [N, W]."""
        check_is_fitted(self)
        columns, schema = _split_columns(X), self.schema_
        validate_data(self, X, reset=False, skip_check_array=True)
        table = pa.table(list(map(to_arrow, columns)), self.columns_)
        layout = schema.layout_like(schema.rules.layout_for_new_inputs())
        with self._quiet():
            samples = prepare_samples(replace(read(table, None, layout), labels=None), schema, None)
        outputs = [self.network_(schema.prepare(x)) for x, *_ in samples.batches(BATCH_SIZE)]
        width = schema.target.width + schema.target.error_outputs
        return resize_outputs(torch.cat(outputs), width)

    def _quiet(self) -> Any:
        return nullcontext([]) if self.verbose else capture_warnings()


class FederatedClassifier(ClassifierMixin, FederatedEstimator):
    __doc__ = FederatedEstimator.__doc__
    target_kind = "classes"

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_`, [N, C]."""
        outputs = self._outputs(X).double()
        probabilities = np.zeros((len(outputs), len(self.classes_)))
        positions = list(map(int, self.schema_.classes))
        probabilities[:, positions] = self.targets_[None].predict(outputs).numpy()
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's likeliest class, [N], in the type that `fit` was given."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]

    def _encode_labels(self, y: np.ndarray) -> np.ndarray:
        check_classification_targets(y)
        self.classes_, positions = np.unique(y, return_inverse=True)
        require(len(self.classes_) > 1, "A classifier needs two classes, and y has one class.")
        return positions


class FederatedRegressor(RegressorMixin, FederatedEstimator):
    __doc__ = FederatedEstimator.__doc__
    target_kind = "number"

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's predicted mean, [N]."""
        outputs = self._outputs(X)
        return self.targets_[None].predict(outputs)[:, 0].double().numpy()

    def predict_interval(self, X: Any, client: ArrayLike | None = None) -> np.ndarray:
        """Return the ends of each row's 90% interval, [N, 2]. They are infinite after too few rows.

        Args:
            client: One client's name, or each row's, [N]. By default it is X's column of clients,
                if `fit` was given one. A row of no known client gets the interval of all clients.
        """
        outputs = self._outputs(X)
        if client is None and self.client_column_:
            client = _split_columns(X)[self.columns_.index(self.client_column_)]
        is_single = client is None or np.ndim(client) == 0
        clients = _client_names([client] * len(outputs) if is_single else client)
        check_consistent_length(outputs, clients)
        intervals = np.empty((len(outputs), 2))
        for name in set(clients):
            target, rows = self.targets_.get(name, self.targets_[None]), clients == name
            intervals[rows] = target.predict(outputs[rows])[:, 1:].numpy()
        return intervals

    def _encode_labels(self, y: np.ndarray) -> np.ndarray:
        return check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")


def _split_columns(X: Any) -> list[Any]:
    """Return the columns of a DataFrame, or of anything that becomes an array, [N, columns]."""
    if hasattr(X, "iloc") and X.ndim == 2 and X.size:
        return [column for _, column in X.items()]
    return list(check_array(X, dtype=None, ensure_all_finite="allow-nan").T)


def _feature_names(written: list[str]) -> list[str]:
    """Return a distinct name for each column, which the readers take for a feature's."""
    names: list[str] = []
    for position, name in enumerate(map(normalize_name, written)):
        is_taken = name in RESERVED_NAMES or name in names or UNNAMED.fullmatch(name)
        names.append(f"{name} (column {position})".strip() if is_taken else name)
    return names


def _rename_columns(options: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Return the data options, with each of X's columns under the name that the readers know."""
    renamed = dict(options)
    for option in ("features", "ignore", "categorical"):
        if listed := options.get(option):
            renamed[option] = [names.get(name, name) for name in listed]
    if group := options.get("group_column"):
        renamed["group_column"] = names.get(group, group)
    return renamed


def _client_names(client: Any) -> np.ndarray:
    """Return each row's client as a string, [N], with "" for a gap."""
    cells = to_arrow(client if hasattr(client, "isna") else column_or_1d(client))
    return np.array([name or "" for name in cells.cast(pa.string()).to_pylist()], object)
