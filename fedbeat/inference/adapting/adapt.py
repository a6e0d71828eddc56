"""For each client, on its own side: the joint model, its own, or the one adapted to it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from fedbeat.data.options import FederatedData
from fedbeat.data.population import Population
from fedbeat.errors import require
from fedbeat.federation.stage import Method
from fedbeat.inference.adapting.alone import trained_alone
from fedbeat.inference.adapting.stacking import cross_validated, fitted_weights, losses_of
from fedbeat.inference.judging import Judged, judged
from fedbeat.inference.loading import is_unchanged, own_data
from fedbeat.inference.trained import Trained
from fedbeat.methods.stored import build_stored_method
from fedbeat.notices import capture_warnings
from fedbeat.runs.choices import write_choice
from fedbeat.runs.run import Run
from fedbeat.settings import differences, plain
from fedbeat.targets.ranking import Estimate

# With fewer unseen rows, a client keeps the joint model, and none is trained for it.
LEAST_ROWS = 20
LEAST_OF_A_CLASS, FOLDS = 3, 5
# In log loss. Less than this is no reason to keep another model, however sure it is.
LEAST_GAIN = 0.001
HELD_OUT = 0.2


@dataclass(frozen=True)
class Choice:
    """What was found for one client. The dicts are by `joint`, `alone` and `adapted`.

    Args:
        kept: The model that now serves it.
        rows: The number of its rows that none of the models trained on.
        accuracy: Their agreement with its labels there. Empty if the rows are too few.
        log_loss: Their loss there.
        gain: By how much the other two have less loss than the joint model, row by row.
        weights: Of the adapted model: a factor for the joint logits, one for its own, and a bias.
    """

    kept: str
    rows: int
    accuracy: dict[str, Estimate] = field(default_factory=dict)
    log_loss: dict[str, Estimate] = field(default_factory=dict)
    gain: dict[str, Estimate] = field(default_factory=dict)
    weights: list[float] = field(default_factory=list)

    @property
    def is_clear(self) -> bool:
        """Whether the rows are enough to tell training alone from the joint model."""
        return bool(self.gain) and (
            self.gain["alone"].low > LEAST_GAIN or self.gain["alone"].high < -LEAST_GAIN
        )


def adapt(
    run: Run | str | Path, data: FederatedData | None = None, method: Method | None = None
) -> dict[str, Choice]:
    """Compare three models for each client whose data is here, and keep the best in the run.

    Nothing is sent. `Predictor` and `export` use the kept model when they are given that client.

    Args:
        run: A finished run or its folder, of a simulation or of a site.
        data: The run's data, if it has moved or was a Python object.
        method: What a client trains alone. By default the run's own.
    """
    joint = Trained.of(run)
    return adapt_clients(joint, data, dict.fromkeys(joint.clients, method))


def adapt_clients(
    joint: Trained, data: FederatedData | None, methods: Mapping[str, Method | None]
) -> dict[str, Choice]:
    """Adapt the clients in `methods`. Each trains alone by its method, or else by the run's."""
    require(joint.run.data["role"] != "coordinator", "Each site adapts in its own run folder.")
    require(joint.run.summary["finished"], f"{joint.run.path} is not finished. Go on with `fit`.")
    with capture_warnings():  # `fit` has given the data's warnings.
        population = own_data(joint, data)
    run_method = joint.run.config["method"]
    require(
        is_unchanged(joint, population),
        "The data has changed since the run, so the rows that it never saw are not known. Update "
        f"the model first, with `fedbeat fit --init_from {joint.run.path}`.",
    )
    if joint.description.has_epsilon:
        population = _with_holdout(population)
    choices, console = {}, Console(stderr=True)
    for client, own in track(
        judged(joint, population, is_unchanged=True),
        "Adapting",
        len(population.clients),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ):
        if client not in methods:
            continue
        method = methods[client] or build_stored_method(run_method)
        alone = replace(population, clients={client: population.clients[client]}, test=None)
        choices[client] = _choice(joint, method, alone, own)
        # An update follows the run's method, unless the user has chosen another for this.
        options = plain(method)
        chosen = options if any(differences(run_method, options)) else None
        write_choice(joint.run, client, {**asdict(choices[client]), "method": chosen})
    return choices


def _with_holdout(population: Population) -> Population:
    """A run under differential privacy holds nothing out, but a model that trains alone must."""
    assert population.fold_draws is not None
    clients = {}
    for name, own in population.clients.items():
        is_held = population.fold_draws[own.train.rows] * 100 % 1 < HELD_OUT
        clients[name] = replace(own, train=own.train[~is_held], holdout=own.train[is_held])
    return replace(population, clients=clients)


def _choice(joint: Trained, method: Method, population: Population, own: Judged) -> Choice:
    (holdings,) = population.clients.values()
    is_fair = own.is_unseen & ~torch.isin(own.rows, holdings.test.rows)  # Tests choose nothing.
    if own.is_outvoted or is_fair.sum() < LEAST_ROWS:
        return Choice("joint", 0 if own.is_outvoted else int(is_fair.sum()))
    ((_, alone),) = judged(trained_alone(joint, method, population), population, is_unchanged=True)
    unseen = is_fair & alone.is_unseen
    logits = {"joint": own.logits[unseen], "alone": alone.logits[unseen]}
    labels, log_columns = own.labels[unseen], _log_columns(own)[unseen]
    assert population.fold_draws is not None
    folds = (population.fold_draws[own.rows[unseen]] * FOLDS).long()
    # A model that has hardly seen a class is sure that there is none, and these rows agree.
    knows_all = bool(own.labels.bincount(minlength=log_columns.shape[1]).min() >= LEAST_OF_A_CLASS)
    parts = logits["joint"], logits["alone"] * knows_all, log_columns
    weights, logits["adapted"] = fitted_weights(*parts), cross_validated(*parts, folds)
    losses = {name: losses_of(each, log_columns) for name, each in logits.items()}
    losses["alone"] = losses_of(logits["alone"], _log_columns(alone)[unseen])
    gain = {name: _mean(losses["joint"] - losses[name]) for name in ("alone", "adapted")}
    # Its own model chose its settings on these few rows, so it needs stronger evidence.
    supported = ["adapted"] * (gain["adapted"].value > max(gain["adapted"].error, LEAST_GAIN))
    supported += ["alone"] * (knows_all and gain["alone"].low > LEAST_GAIN)
    return Choice(
        kept=max(supported, key=lambda name: gain[name].value, default="joint"),
        rows=len(labels),
        accuracy={n: Estimate.of_share((z.argmax(1) == labels).numpy()) for n, z in logits.items()},
        log_loss={name: _mean(each) for name, each in losses.items()},
        gain=gain,
        weights=weights.tolist(),
    )


def _log_columns(own: Judged) -> Tensor:
    """Each model explains the labels through its own T, or directly if it has none."""
    direct = torch.nn.functional.one_hot(own.labels, own.logits.shape[1]).log()
    return own.log_columns if own.has_transition else direct


def _mean(values: Tensor) -> Estimate:
    return Estimate.of_mean(values.numpy())
