"""A client, as a task sees it during one visit."""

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

PREDICT_BATCH = 128


@dataclass(frozen=True)
class Workplace:
    """What all the clients of one worker have in common.

    Args:
        products: What each stage hands over, in the stages' order.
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

    @property
    def trains_plainly(self) -> bool:
        """Whether that is in float32 on a CPU, with no option that changes a client's steps."""
        hardware = (self.fabric.device.type, self.fabric.strategy.precision.precision)
        return hardware == ("cpu", "32-true") and not (
            self.speedups.compile is not None
            or self.population.augment
            or self.aggregation.personal
        )


class Client:
    """One client's samples, device and memory.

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
        self._counts: dict[str, tuple[Any, Any]] = {}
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
        everyone = len(self._workplace.population.clients) == len(self.description.sizes)
        require(everyone, "A real site cannot reach the others' samples.")
        return self._workplace.population.pooled

    @property
    def trusted(self) -> Tensor:
        """For each training sample, whether a person has confirmed or corrected its label."""
        return self._workplace.population.trusted(self.train.rows)

    @property
    def augment(self) -> Augment:
        """The run's augmentation of training images, which `fit` applies by itself."""
        return self._workplace.population.augment

    @property
    def device(self) -> torch.device:
        return self._workplace.fabric.device

    @property
    def units(self) -> Tensor:
        """For each training sample, the number of the row or group that ε protects it as."""
        return self._workplace.population.units(self.train.rows)

    @property
    def draws(self) -> Tensor:
        """A number in [0, 1) for each training sample. Samples that belong together share one."""
        draws = self._workplace.population.fold_draws
        assert draws is not None
        return draws[self.train.rows]

    def folds(self, count: int) -> Tensor:
        """Return a fold for each training sample, by its draw."""
        return (self.draws * count).long()

    def cached(self, key: str, make: Callable[[], T], version: int = 0) -> T:
        """What `make` gives, kept in memory for this stage and version. It may be lost any time."""
        cache, place = self._workplace.cache, (self.name, key)
        if place not in cache or cache[place][0] != version:
            cache[place] = version, make()
        return cache[place][1]

    def module(self, build: Callable[[], M], weights: Tensors, key: str = "") -> M:
        """The stage's working copy of a module, holding these weights and any personal ones.

        It serves all of a worker's clients, and is built anew only when `build` is another one.
        Give each a `key` to keep several.
        """
        modules = self._workplace.modules
        if key not in modules or modules[key][0] != build:
            with seeded("working copy"):  # Building must not use up this visit's randomness.
                modules[key] = build, WorkingCopy(self._workplace.fabric.to_device(build()))
        copy = modules[key][1]
        if patterns := self._workplace.aggregation.personal:
            product = getattr(copy.module, "product", "classifier")
            stages = stages_to_search(self._workplace.products, self._stage, product)
            weights = with_personal(
                weights, personal_names(weights, patterns), map(self._state, stages)
            )
        return copy.load(weights)

    def fit(
        self,
        module: LightningModule,
        samples: Samples,
        plan: Plan,
        optimizer_state: Mapping[int, Any] | None = None,
    ) -> Optimizer:
        """Train for one round of the plan. What the module logs is reported as a mean.

        The optimiser is new unless `optimizer_state` carries on an earlier
        `optimizer.state_dict()["state"]`.
        """
        fabric, samples = self._workplace.fabric, self._workplace.speedups.samples(samples)
        self._workplace.speedups.module(module)
        if not module.training:
            module.train()
        module.fabric = fabric
        optimizer = self._optimizer(module, plan, optimizer_state)
        passes = range(plan.epochs_for(self.description))
        epochs = (samples.shuffled_batches(plan.batch_size, self.random) for _ in passes)
        module.on_train_start()
        for step, raw in enumerate(islice(chain.from_iterable(epochs), plan.max_steps)):
            self._step(module, optimizer, self._batch(raw, augment=True), step)
        module.on_train_end()
        return optimizer

    @torch.no_grad()
    def predict(
        self, module: nn.Module, samples: Samples, step: Callable[..., Tensor] | None = None
    ) -> Tensor:
        """`module(x)`, or `step(x, *targets)`, for all samples in order: float32, on the CPU."""
        if len(samples) == 0:
            return torch.empty(0, self.description.num_classes)
        speedups = self._workplace.speedups
        speedups.module(module)
        module.eval()
        order = samples.by_length()
        ordered = speedups.samples(samples if order is None else samples[order])
        with self._workplace.fabric.autocast():
            batches = map(self._batch, ordered.batches(PREDICT_BATCH))
            # A copy of each, since CUDA graphs write every output to the same memory.
            parts = [(step(*batch) if step else module(batch[0])).clone() for batch in batches]
        outputs = torch.cat(parts).float().cpu()
        return outputs if order is None else outputs[order.argsort()]

    def report(self, name: str, total: Tensor | float, count: Tensor | float | None = None) -> None:
        """Add to a metric in the logs: all totals over all counts, or with no count, their sum."""
        accumulate(self._counts, name, total, count)

    def save(self, state: Mapping[str, Any]) -> None:
        """Remember tensors and plain values. They stay with the client."""
        self._unsaved = state

    def load(self, stage: str | None = None) -> dict[str, Any] | None:
        """What this client last saved in this stage, or in the finished stage that is named."""
        state, before = self._state(stage or self._stage)
        return state.load(before)

    def leave(self) -> dict[str, list[Any]]:
        """End a visit that went well: store what was saved, and give up the reported counts."""
        if self._unsaved is not None:
            state = PrivateState.of(self._workplace.run_dir, self._stage, self.name)
            state.save(self._moment, self._unsaved)
        return as_lists(self._counts)

    def _state(self, stage: str) -> tuple[PrivateState, Moment]:
        """Its state in a stage, and the moment up to which that counts."""
        state = PrivateState.of(self._workplace.run_dir, stage, self.name)
        return state, self._moment if stage == self._stage else FINAL

    def _step(
        self, module: LightningModule, optimizer: Optimizer, batch: tuple[Tensor, ...], step: int
    ) -> None:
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

    def _batch(self, raw: tuple[Tensor, ...], augment: bool = False) -> tuple[Tensor, ...]:
        x, *targets = map(self._workplace.speedups.move, raw)
        if augment and self.augment:
            x = self.augment(x, self.random)
        return (self.description.prepare(x), *targets)

    def _optimizer(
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
            _start_momentum(optimizer)
        return optimizer


def _start_momentum(optimizer: Optimizer) -> None:
    """If the gradient scaler skips its first step, fused SGD keeps uninitialised momentum."""
    for group in optimizer.param_groups if isinstance(optimizer, torch.optim.SGD) else ():
        for parameter in group["params"] if group["fused"] and group["momentum"] else ():
            optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
