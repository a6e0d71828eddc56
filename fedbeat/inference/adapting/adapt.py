"""`adapt`: compare the joint, the local (`alone`) and the adapted model on each client's rows."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from fedbeat.data.options import FederatedData, Place
from fedbeat.data.population import Population, folds_of
from fedbeat.errors import require
from fedbeat.federation.stage import Method
from fedbeat.inference.adapting.adapted_network import Losses, fit_weights, out_of_fold_outputs
from fedbeat.inference.adapting.local_training import train_alone
from fedbeat.inference.label_scores import ScoredLabels, ScoredRows, score_labels
from fedbeat.inference.metrics import score_headline
from fedbeat.inference.run_data import is_unchanged, load_run_data
from fedbeat.inference.trained_model import TrainedModel
from fedbeat.learners.rows import FOLDS
from fedbeat.methods.stored import build_stored_method
from fedbeat.noise.likelihood import forward_corrected_losses, select_log_columns
from fedbeat.notices import capture_warnings
from fedbeat.runs.choices import write_choice
from fedbeat.runs.metrics import HEADLINES
from fedbeat.runs.run import Run
from fedbeat.settings import differences, plain
from fedbeat.targets.kinds import target_to_plain
from fedbeat.targets.ranking import Estimate

# With fewer unseen rows, a client keeps the joint model, and no local model is trained.
MIN_ROWS = 20
# With fewer of some class, tag or event, the local model is not kept, nor part of the adapted one.
MIN_LABELS_PER_CLASS = 3
# A smaller gain in loss is no reason to keep another model, however certain the gain is.
MIN_GAIN = 0.001
HOLDOUT_SHARE = 0.2


@dataclass(frozen=True)
class Choice:
    """The result of `adapt` for one client. The dicts' keys are `joint`, `alone` and `adapted`.

    Args:
        kept: The model that now serves the client.
        rows: The number of the client's rows that no model trained on.
        accuracy: For classes, each model's accuracy on those rows. It is empty if they are too few.
        log_loss: Each model's loss on those rows, which for classes is the log loss.
        gain: The joint model's loss minus that of each other model, paired by row.
        weights: The adapted model's factors for the joint and the local outputs, and its bias.
        is_by_beliefs: Whether the labels were first corrected by what the run learnt from checks.
        metric: The name of the target's main metric, such as `rmse`.
        scores: For any target but classes, each model's value of that metric on those rows.
        target: For those targets, the adapted model's own calibration, if that model is kept.
    """

    kept: str
    rows: int
    accuracy: dict[str, Estimate] = field(default_factory=dict)
    log_loss: dict[str, Estimate] = field(default_factory=dict)
    gain: dict[str, Estimate] = field(default_factory=dict)
    weights: list[float] = field(default_factory=list)
    is_by_beliefs: bool = False
    metric: str = "accuracy"
    scores: dict[str, float | None] = field(default_factory=dict)
    target: dict[str, Any] | None = None

    @property
    def is_clear(self) -> bool:
        """Whether the rows are enough to tell training alone from the joint model."""
        return bool(self.gain) and (
            self.gain["alone"].low > MIN_GAIN or self.gain["alone"].high < -MIN_GAIN
        )


def adapt(
    run: Run | str | Path, data: FederatedData | Place | None = None, method: Method | None = None
) -> dict[str, Choice]:
    """Compare three models for each client whose data is here, and keep the best in the run.

    Nothing is sent. `Predictor` and `export` use the kept model when they are given that client.

    Args:
        run: A finished run or its folder, of a simulation or of a site.
        data: The run's data, if it has moved or was a Python object.
        method: The method by which a client trains alone. The default is the run's method.
    """
    joint = TrainedModel.of(run)
    return adapt_clients(joint, data, dict.fromkeys(joint.clients, method))


def adapt_clients(
    joint: TrainedModel, data: FederatedData | Place | None, methods: Mapping[str, Method | None]
) -> dict[str, Choice]:
    """Adapt the clients in `methods`. A client whose method is None trains alone by the run's."""
    require(joint.run.data["role"] != "coordinator", "Each site adapts in its own run folder.")
    require(joint.run.summary["finished"], f"{joint.run.path} is not finished. Go on with `fit`.")
    with capture_warnings():  # `fit` has already shown the data's warnings.
        population = load_run_data(joint, data)
    run_method = joint.run.config["method"]
    require(
        is_unchanged(joint, population),
        "The data has changed since the run, so the rows that it never saw are not known. Update "
        f"the model first, with `fedbeat fit --init_from {joint.run.path}`.",
    )
    if joint.description.has_epsilon:
        population = _with_holdout(population)
    console = Console(stderr=True)
    progress = track(
        score_labels(joint, population, is_unchanged=True),
        "Adapting",
        len(population.clients),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    choices = {}
    for client, joint_scores in progress:
        if client not in methods:
            continue
        method = methods[client] or build_stored_method(run_method)
        client_data = replace(population, clients={client: population.clients[client]}, test=None)
        choices[client] = _choose_model(joint, method, client_data, joint_scores)
        # The method is stored only if the user chose it. Otherwise an update uses its own method.
        options = plain(method)
        user_method = options if any(differences(run_method, options)) else None
        write_choice(joint.run, client, {**asdict(choices[client]), "method": user_method})
    return choices


def _with_holdout(population: Population) -> Population:
    """Hold out rows for the local model, since a run under differential privacy holds out none."""
    assert population.fold_draws is not None
    clients = {}
    for client, holdings in population.clients.items():
        rows = holdings.train
        # A draw's later digits are independent of the fold that its first digits choose.
        is_held_out = population.fold_draws[rows.rows] * 100 % 1 < HOLDOUT_SHARE
        clients[client] = replace(holdings, train=rows[~is_held_out], holdout=rows[is_held_out])
    return replace(population, clients=clients)


def _choose_model(
    model: TrainedModel, method: Method, client_data: Population, joint: ScoredRows
) -> Choice:
    """Train one client's local model, fit the adapted one, and compare both with the joint one."""
    if joint.is_outvoted:
        return Choice("joint", rows=0)
    is_usable = joint.is_unseen & ~joint.is_test  # Test rows must steer no choice.
    if is_usable.sum() < MIN_ROWS:
        return Choice("joint", rows=int(is_usable.sum()))
    local_model = train_alone(model, method, client_data)
    ((_, alone),) = score_labels(local_model, client_data, is_unchanged=True)
    is_usable &= alone.is_unseen

    target = model.description.target
    loss_of: Losses = target.losses
    labels = local_labels = joint.labels[is_usable]
    if isinstance(joint, ScoredLabels) and isinstance(alone, ScoredLabels):
        loss_of, labels = forward_corrected_losses, _log_columns(joint)[is_usable]
        local_labels = labels if joint.is_calibrated else _log_columns(alone)[is_usable]
    outputs = {"joint": joint.logits[is_usable], "alone": alone.logits[is_usable]}
    # A model that has hardly seen a class rules it out, and the client's rows cannot expose that.
    has_enough_labels = int(target.label_sums(joint.labels).min()) >= MIN_LABELS_PER_CLASS
    members = outputs["joint"], outputs["alone"] * has_enough_labels
    assert client_data.fold_draws is not None
    folds = folds_of(client_data.fold_draws[joint.rows[is_usable]], FOLDS)
    outputs["adapted"] = out_of_fold_outputs(*members, labels, loss_of, folds)

    losses = {
        name: loss_of(outputs[name], local_labels if name == "alone" else labels)
        for name in outputs
    }
    gain = {
        name: Estimate.of_mean((losses["joint"] - losses[name]).numpy())
        for name in ("alone", "adapted")
    }
    choice = Choice(
        kept=_best_model(gain, has_enough_labels),
        rows=len(labels),
        log_loss={name: Estimate.of_mean(losses[name].numpy()) for name in outputs},
        gain=gain,
        weights=fit_weights(*members, labels, loss_of).tolist(),
    )
    if isinstance(joint, ScoredLabels):
        return _with_accuracy(choice, outputs, joint, is_usable)
    if choice.kept == "adapted":
        checks = client_data.checks[joint.rows[~joint.is_test]]
        outcomes = client_data.source.classes
        check_sums = checks.target_sums(target, outcomes) if model.description.drawn else None
        calibrated = target.calibrated_on(outputs["adapted"], labels, check_sums)
        choice = replace(choice, target=target_to_plain(calibrated))
    scores = {name: score_headline(target, outputs[name], labels) for name in outputs}
    return replace(choice, metric=HEADLINES[target.kind][0], scores=scores)


def _with_accuracy(
    choice: Choice, logits: Mapping[str, Tensor], joint: ScoredLabels, is_usable: Tensor
) -> Choice:
    """Add each model's accuracy on the usable rows, whose logits are given."""
    labels = (joint.posterior.argmax(1) if joint.is_calibrated else joint.labels)[is_usable]
    is_correct = {name: (logits[name].argmax(1) == labels).numpy() for name in logits}
    accuracy = {name: Estimate.of_share(is_correct[name]) for name in logits}
    return replace(choice, accuracy=accuracy, is_by_beliefs=joint.is_calibrated)


def _best_model(gain: Mapping[str, Estimate], has_enough_labels: bool) -> str:
    """Return the model with the largest gain that the evidence supports, or else `joint`."""
    candidates = []
    if gain["adapted"].value > max(gain["adapted"].error, MIN_GAIN):
        candidates.append("adapted")
    # The local model chose its settings on these few rows, so it needs stronger evidence.
    if has_enough_labels and gain["alone"].low > MIN_GAIN:
        candidates.append("alone")
    return max(candidates, key=lambda name: gain[name].value, default="joint")


def _log_columns(scored: ScoredLabels) -> Tensor:
    """Return log T[:, label], [N, C]. For a model that has estimated no T, T is the identity."""
    if scored.log_columns is not None:
        return scored.log_columns
    return select_log_columns(torch.eye(scored.logits.shape[1]), scored.labels)
