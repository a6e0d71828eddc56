"""A client, as a task sees it during one visit: from receiving a message to replying."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from lightning import Fabric, LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from fedbeat.data.description import Description
from fedbeat.data.inputs.augment import Augment
from fedbeat.data.inputs.tabular import Records
from fedbeat.data.population import Population, folds_of
from fedbeat.data.samples import Samples
from fedbeat.data.verdicts.checks import Checks
from fedbeat.errors import require
from fedbeat.federation.aggregation.options import Aggregation, personal_names
from fedbeat.federation.client.fit_loop import FitLoop, Loader
from fedbeat.federation.client.hooks import hooks_about, module_to_train, user_hooks
from fedbeat.federation.client.module_state import MODULE_STATE, ModuleState
from fedbeat.federation.client.resuming import FitMemory
from fedbeat.federation.client.speedups import Speedups
from fedbeat.federation.client.working_copy import M, WorkingCopy
from fedbeat.federation.message import Tensors
from fedbeat.federation.metrics import accumulate, as_lists
from fedbeat.federation.plan import Plan
from fedbeat.runs.client_state import (
    FINAL,
    FITS,
    Moment,
    PrivateState,
    stages_to_search,
    with_personal,
)
from fedbeat.seeding import generator, seeded

T = TypeVar("T")

PREDICT_BATCH_SIZE = 128


@dataclass(frozen=True)
class Workplace:
    """What all the clients that one worker process plays have in common.

    Args:
        products: By stage, in order, the kind of model that the stage hands over.
        modules: By key, the function that built a module, and the module's working copy.
        cache: By client and key, the version and the value of `Client.cached`.
    """

    fabric: Fabric
    speedups: Speedups
    population: Population
    description: Description
    run_dir: Path
    seed: int
    aggregation: Aggregation = field(default_factory=Aggregation)
    products: Mapping[str, str | None] = field(default_factory=dict)
    modules: dict[str, tuple[object, WorkingCopy[Any]]] = field(default_factory=dict)
    cache: dict[tuple[str, str], tuple[int, Any]] = field(default_factory=dict)

    def population_in(self, stage: str) -> Population:
        """Return the data as a stage sees it. Draws are hidden until a stage learns from them."""
        hides_draws = stage in self._stages_before_beliefs
        return self.population.before_draws if hides_draws else self.population

    @cached_property
    def _stages_before_beliefs(self) -> set[str]:
        stages = list(self.products)
        places = [place for place, name in enumerate(stages) if self.products[name] == "beliefs"]
        return set(stages[: max(places, default=0)])

    @property
    def trains_plainly(self) -> bool:
        """Whether training is in float32 on a CPU, with no option that changes a client's steps."""
        return (
            self.fabric.device.type == "cpu"
            and self.fabric.strategy.precision.precision == "32-true"
            and self.speedups.compile is None
            and not self.population.augment
            and not self.aggregation.personal
        )


class Client:
    """One client's samples, device and memory.

    A task's message may be on the CPU while the module is on `device`.

    Args:
        samples: The client's training, held-out and test samples.
        moment: The round, and the number of the exchange within that round.

    Attributes:
        name: The client's name.
        round: The round, counted from 1.
        train: Its training samples, with its own labels.
        holdout: Samples with its own labels that it never trains on.
        test: Its own test samples.
        description: What everyone knows about the data.
        public: The public data, if any.
        truth: In a simulation with added noise, the true labels and T, as in
            `truth.labels[samples.rows]`. It is for reports and bounds, and must not steer a method.
    """

    def __init__(
        self,
        workplace: Workplace,
        name: str,
        samples: tuple[Samples, Samples, Samples],
        stage: str,
        moment: tuple[int, int],
    ) -> None:
        self.name = name
        self.round = moment[0]
        self.train, self.holdout, self.test = samples
        self.description = workplace.description
        self.public = workplace.population.public
        self.truth = workplace.population.truth
        self.seed = workplace.seed
        self._workplace, self._stage, self._moment = workplace, stage, moment
        self._reported: dict[str, tuple[Any, Any]] = {}
        self._unsaved: Mapping[str, Any] | None = None
        self._fits: dict[str, Any] | None = None
        self._has_unsaved_fits = False

    @cached_property
    def random(self) -> torch.Generator:
        """A generator that depends on the seed, the stage, the moment and the name alone."""
        return generator(self.seed, "batches", self._stage, *self._moment, self.name)

    @property
    def shared_test(self) -> Samples | None:
        """The whole test set, for scoring a model that never leaves the client."""
        return self._workplace.population.test

    @property
    def pooled(self) -> Samples:
        """All clients' training samples. Only an upper bound in simulation may use them."""
        has_everyone = len(self._workplace.population.clients) == len(self.description.sizes)
        require(has_everyone, "A real site cannot reach the others' samples.")
        return self._workplace.population.pooled

    @property
    def trusted(self) -> Tensor:
        """For each training sample, whether a person has confirmed or corrected its label."""
        return self.checks(self.train).is_checked

    def checks(self, samples: Samples) -> Checks:
        """Return what reviews have done to some of the client's samples."""
        return self._workplace.population_in(self._stage).checks[samples.rows]

    def check_sums(self, samples: Samples) -> dict[str, Tensor]:
        """Return the target's sums over the checked samples. Without a drawn review, return {}."""
        if not self.description.drawn:
            return {}
        outcomes = self._workplace.population.source.classes
        return self.checks(samples).target_sums(self.description.target, outcomes)

    def as_read(self) -> tuple[Records | None, np.ndarray]:
        """Return the training rows as they were read, before any rounding to float32.

        Returns:
            A table's features, and the classes, [N], or each value or time and its event, [N, 2].
        """
        source, rows = self._workplace.population.source, self.train.rows.numpy()
        records = source.records and Records(source.records.columns, source.records.values[rows])
        if self.description.predicts_classes:
            return records, self.train.labels.numpy()
        positions = self.checks(self.train).labels.numpy()
        return records, np.column_stack(source.numbers_and_events)[positions]

    @property
    def has_groups(self) -> bool:
        """Whether a column, such as a patient's id, groups the client's rows."""
        return self._workplace.population.groups is not None

    @property
    def augment(self) -> Augment:
        """The run's augmentation of training images, which `fit` applies by itself."""
        return self._workplace.population.augment

    @property
    def device(self) -> torch.device:
        return self._workplace.fabric.device

    @property
    def units(self) -> Tensor:
        """For each training sample, the index of its unit of privacy: its row or its group."""
        return self._workplace.population.units(self.train.rows)

    @property
    def draws(self) -> Tensor:
        """A number in [0, 1) for each training sample. Samples that belong together share one."""
        draws = self._workplace.population.fold_draws
        assert draws is not None
        return draws[self.train.rows]

    def folds(self, count: int, samples: Samples | None = None) -> Tensor:
        """Return a fold for each of the samples, by its draw. By default they are `train`."""
        draws = self._workplace.population.fold_draws
        assert draws is not None
        return folds_of(draws[(self.train if samples is None else samples).rows], count)

    def cached(self, key: str, make: Callable[[], T], version: int = 0) -> T:
        """Return `make()`, and keep the result in memory for this stage and version.

        The cache may be lost at any time, so `make` must give the same value whenever it runs.
        """
        cache, cache_key = self._workplace.cache, (self.name, key)
        if cache_key not in cache or cache[cache_key][0] != version:
            cache[cache_key] = version, make()
        return cache[cache_key][1]

    def module(self, build: Callable[[], M], weights: Tensors, key: str = "") -> M:
        """Return the stage's working copy of a module, with these weights and any personal ones.

        One copy serves all of a worker's clients, so set its attributes in every visit. It is built
        anew only when `build` changes, or if it has `on_load_checkpoint`. To keep several modules,
        give each its own `key`.
        """
        modules = self._workplace.modules
        if key not in modules or modules[key][0] != build or _has_own_state(modules[key][1].module):
            with seeded("working copy"):  # Building must not use up this visit's randomness.
                built = self._workplace.fabric.to_device(build())
            if user_hooks(type(module_to_train(built))):
                ModuleState(built, key)
            modules[key] = build, WorkingCopy(built)
        working_copy = modules[key][1]
        if state := vars(module_to_train(working_copy.module)).get(MODULE_STATE):
            self._load_attributes(state)
        if patterns := self._workplace.aggregation.personal:
            product = getattr(working_copy.module, "product", "classifier")
            stages = stages_to_search(self._workplace.products, self._stage, product)
            names = personal_names(weights, patterns)
            weights = with_personal(weights, names, map(self._private_state, stages))
        return working_copy.load(weights)

    def fit(
        self,
        module: LightningModule,
        samples: Samples,
        plan: Plan,
        optimizer_state: Mapping[int, Any] | None = None,
    ) -> Optimizer:
        """Train for one round of the plan, as a stock `Trainer` would, and return the optimiser.

        What the module logs is reported. The optimiser starts afresh, unless `optimizer_state`
        holds an earlier `optimizer.state_dict()["state"]`. Of several, both mean the first.
        """
        speedups = self._workplace.speedups
        samples = speedups.prepare_samples(samples)
        speedups.prepare_module(module)
        trained = module_to_train(module)
        hooks, state = user_hooks(type(trained)), vars(trained).get(MODULE_STATE)
        if state is None and trained is not module:  # The network of a client that trains alone.
            state = ModuleState(module)
            self._load_attributes(state)
        if not module.training:
            module.train()
        name = state.name if state else type(trained).__name__
        has_scaler = getattr(self._workplace.fabric.strategy.precision, "scaler", None) is not None
        record = self._fit_record(name) if hooks or has_scaler else {}
        memory = FitMemory(record.get("trainer", {})) if hooks or has_scaler else None

        def shuffled_batches() -> Iterator[tuple[Tensor, ...]]:
            for batch in samples.shuffled_batches(plan.batch_size, self.random):
                yield self._prepare_batch(batch, augment=True)

        if state:
            state.begin_hooks()
        with self._create_loop(trained, samples, plan, self.report) as loop:
            optimizer = loop.fit(
                Loader(shuffled_batches, len(samples)),
                self._loader(self.holdout, plan) if self.description.held_out else None,
                (trained if "configure_optimizers" in hooks else module).configure_optimizers,
                optimizer_state,
                memory,
            )
        attributes = state.end_hooks() if state else {}
        if memory and (memory.unsaved or attributes):
            record["trainer"] = memory.unsaved
            record.setdefault("attributes", {}).update(attributes)
            self._has_unsaved_fits = True
        return optimizer

    def run_test_hooks(self, module: LightningModule, plan: Plan) -> None:
        """Run a user's `test_step` on the test samples, and report its logs as `module_NAME`."""
        trained = module_to_train(module)
        if not (hooks_about(type(trained), "test") and len(self.test)):
            return

        def report(name: str, total: Any, count: Any) -> None:
            self.report(f"module_{name}", total, count)

        self._workplace.speedups.prepare_module(module)
        state = vars(trained).get(MODULE_STATE) or ModuleState(module)
        state.begin_hooks()
        with self._create_loop(trained, self.test, plan, report) as loop:
            loop.test(self._loader(self.test, plan))
        state.end_hooks()  # The next visit undoes what the hooks changed.

    @torch.no_grad()
    def predict(
        self, module: nn.Module, samples: Samples, step: Callable[..., Tensor] | None = None
    ) -> Tensor:
        """Return `module(x)` or `step(x, *targets)` for the samples in order, as CPU float32."""
        if len(samples) == 0:
            return torch.empty(0, self.description.target.width)
        speedups = self._workplace.speedups
        speedups.prepare_module(module)
        module.eval()
        order = samples.by_length()  # Texts of similar length share a batch, and so pad less.
        ordered = speedups.prepare_samples(samples if order is None else samples[order])
        with self._workplace.fabric.autocast():
            batches = map(self._prepare_batch, ordered.batches(PREDICT_BATCH_SIZE))
            # Each output is copied, since CUDA graphs write all outputs to the same memory.
            parts = [(step(*batch) if step else module(batch[0])).clone() for batch in batches]
        outputs = torch.cat(parts).float().cpu()
        return outputs if order is None else outputs[order.argsort()]

    def report(self, name: str, total: Tensor | float, count: Tensor | float | None = None) -> None:
        """Add to a logged metric, which is Σ total / Σ count, or without a count Σ total."""
        accumulate(self._reported, name, total, count)

    def save(self, state: Mapping[str, Any]) -> None:
        """Store tensors and plain values at the client, once the task has succeeded."""
        self._unsaved = state

    def load(self, stage: str | None = None) -> dict[str, Any] | None:
        """Return what this client last saved in this stage, or in the named finished stage.

        It is None before the first save. Its tensors are on the CPU.
        """
        state, before = self._private_state(stage or self._stage)
        return state.load(before)

    def end_visit(self) -> dict[str, list[Any]]:
        """Write the saved state to disk, and return the reported metrics. The loop calls this."""
        if self._unsaved is not None:
            state = PrivateState.of(self._workplace.run_dir, self._stage, self.name)
            state.save(self._moment, self._unsaved)
        if self._fits and self._has_unsaved_fits:
            state = self._private_state(self._stage)[0].part(FITS)
            state.save(self._moment, self._fits)
        return as_lists(self._reported)

    def _private_state(self, stage: str) -> tuple[PrivateState, Moment]:
        """Return the client's state in a stage, and the moment before which a save counts."""
        state = PrivateState.of(self._workplace.run_dir, stage, self.name)
        return state, self._moment if stage == self._stage else FINAL

    def _fit_record(self, name: str) -> dict[str, Any]:
        """Return what the client's last fit of the named module left, beside the weights."""
        if self._fits is None:
            # Most modules save nothing, and a tiny client would feel even the joining of a path.
            state = self.cached(FITS, lambda: self._private_state(self._stage)[0].part(FITS))
            self._fits = (
                (state.load(self._moment) or {}) if os.access(state.folder, os.F_OK) else {}
            )
        return self._fits.setdefault(name, {})

    def _load_attributes(self, state: ModuleState) -> None:
        state.load(self._fit_record(state.name).get("attributes", {}), self.device)

    def _create_loop(
        self, module: LightningModule, samples: Samples, plan: Plan, report: Callable[..., None]
    ) -> FitLoop:
        batch_counts = plan.batch_counts(samples.batch_count(plan.batch_size), self.description)
        precision = self._workplace.fabric.strategy.precision
        return FitLoop(module, plan, self.round, batch_counts, precision, report)

    def _loader(self, samples: Samples, plan: Plan) -> Loader:
        """Return the samples in order, without augmentation."""
        return Loader(
            lambda: map(self._prepare_batch, samples.batches(plan.batch_size)), len(samples)
        )

    def _prepare_batch(
        self, batch: tuple[Tensor, ...], augment: bool = False
    ) -> tuple[Tensor, ...]:
        x, *targets = map(self._workplace.speedups.move, batch)
        if augment and self.augment:
            x = self.augment(x, self.random)
        return (self.description.prepare(x), *targets)


def _has_own_state(module: nn.Module) -> bool:
    """Return whether the module may restore objects that `ModuleState` cannot see into."""
    return "on_load_checkpoint" in user_hooks(type(module_to_train(module)))
