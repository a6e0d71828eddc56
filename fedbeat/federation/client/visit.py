"""A client, as a task sees it during one visit: from receiving a message to replying."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from fedbeat.data.description import Description
from fedbeat.data.inputs.augment import Augment
from fedbeat.data.population import Population
from fedbeat.data.samples import Samples
from fedbeat.data.verdicts.checks import Checks
from fedbeat.errors import require
from fedbeat.federation.aggregation.options import Aggregation, personal_names
from fedbeat.federation.client.fabric import ClientFabric
from fedbeat.federation.client.speedups import Speedups
from fedbeat.federation.client.working_copy import M, WorkingCopy
from fedbeat.federation.message import Tensors
from fedbeat.federation.metrics import accumulate, as_lists
from fedbeat.federation.plan import Plan
from fedbeat.runs.client_state import (
    FINAL,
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

    fabric: ClientFabric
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
        truth: In a simulation with added noise, the true labels and T. For reports and bounds.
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
        return (draws[(self.train if samples is None else samples).rows] * count).long()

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

        One copy serves all of a worker's clients, and is built anew only when `build` changes. To
        keep several modules, give each its own `key`.
        """
        modules = self._workplace.modules
        if key not in modules or modules[key][0] != build:
            with seeded("working copy"):  # Building must not use up this visit's randomness.
                modules[key] = build, WorkingCopy(self._workplace.fabric.to_device(build()))
        working_copy = modules[key][1]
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
        """Train for one round of the plan, and return the optimiser.

        What the module logs is reported as a mean. The optimiser starts afresh, unless
        `optimizer_state` holds an earlier `optimizer.state_dict()["state"]`.
        """
        speedups = self._workplace.speedups
        samples = speedups.prepare_samples(samples)
        speedups.prepare_module(module)
        if not module.training:
            module.train()
        module.fabric = self._workplace.fabric
        optimizer = self._create_optimizer(module, plan, optimizer_state)
        num_epochs = plan.epochs_for(self.description)
        epochs = (samples.shuffled_batches(plan.batch_size, self.random) for _ in range(num_epochs))
        batches = islice(chain.from_iterable(epochs), plan.max_steps)
        module.on_train_start()
        for step, batch in enumerate(batches):
            self._step(module, optimizer, self._prepare_batch(batch, augment=True), step)
        module.on_train_end()
        return optimizer

    @torch.no_grad()
    def predict(
        self, module: nn.Module, samples: Samples, step: Callable[..., Tensor] | None = None
    ) -> Tensor:
        """Return `module(x)` or `step(x, *targets)` for the samples in order, as CPU float32."""
        if len(samples) == 0:
            return torch.empty(0, self.description.num_classes)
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
        """Return what this client last saved in this stage, or in the named finished stage."""
        state, before = self._private_state(stage or self._stage)
        return state.load(before)

    def end_visit(self) -> dict[str, list[Any]]:
        """Write the saved state to disk, and return the reported metrics. The loop calls this."""
        if self._unsaved is not None:
            state = PrivateState.of(self._workplace.run_dir, self._stage, self.name)
            state.save(self._moment, self._unsaved)
        return as_lists(self._reported)

    def _private_state(self, stage: str) -> tuple[PrivateState, Moment]:
        """Return the client's state in a stage, and the moment before which a save counts."""
        state = PrivateState.of(self._workplace.run_dir, stage, self.name)
        return state, self._moment if stage == self._stage else FINAL

    def _step(
        self, module: LightningModule, optimizer: Optimizer, batch: tuple[Tensor, ...], step: int
    ) -> None:
        """Take one step of the optimiser, and report what the module has logged."""
        fabric = self._workplace.fabric
        with fabric.autocast():
            output = module.training_step(batch, step)
        loss = output["loss"] if isinstance(output, Mapping) else output
        if loss is not None:
            fabric.backward(loss)
            module.on_before_optimizer_step(optimizer)
            fabric.strategy.optimizer_step(optimizer)
            optimizer.zero_grad()
        for name, value in fabric.logged.items():
            self.report(name, value * len(batch[0]), len(batch[0]))
        fabric.logged.clear()

    def _prepare_batch(
        self, batch: tuple[Tensor, ...], augment: bool = False
    ) -> tuple[Tensor, ...]:
        x, *targets = map(self._workplace.speedups.move, batch)
        if augment and self.augment:
            x = self.augment(x, self.random)
        return (self.description.prepare(x), *targets)

    def _create_optimizer(
        self, module: LightningModule, plan: Plan, state: Mapping[int, Any] | None
    ) -> Optimizer:
        optimizer = module.configure_optimizers()
        require(
            isinstance(optimizer, Optimizer),
            f"{type(module).__name__}.configure_optimizers must return one optimiser. The "
            "learning rate follows the plan's schedule.",
        )
        assert isinstance(optimizer, Optimizer)
        if state:
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        for group in optimizer.param_groups:
            group["lr"] *= plan.lr_factor(self.round)
        if getattr(self._workplace.fabric.strategy.precision, "scaler", None):
            _zero_momentum_buffers(optimizer)
        return optimizer


def _zero_momentum_buffers(optimizer: Optimizer) -> None:
    """Create fused SGD's momentum buffers, which stay uninitialised if the scaler skips step 1."""
    if not isinstance(optimizer, torch.optim.SGD):
        return
    for group in optimizer.param_groups:
        if group["fused"] and group["momentum"]:
            for parameter in group["params"]:
                state = optimizer.state[parameter]
                state.setdefault("momentum_buffer", torch.zeros_like(parameter))
