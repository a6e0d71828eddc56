"""A module on a client does what it does under a stock Trainer, which gives the expected values."""

import copy
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.fabric.plugins import MixedPrecision
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import fedbeat as fb
from fedbeat.data.inputs.batches import Arrays
from fedbeat.federation.client.hooks import HOOKS, REFUSED
from fedbeat.federation.client.speedups import Speedups
from fedbeat.federation.client.visit import Workplace
from tests.runs import Wiretap, assert_same_weights, figures_by_round, fit, killed

pytestmark = pytest.mark.filterwarnings("ignore")

SGD = partial(torch.optim.SGD, lr=0.1)
PLAN = fb.Plan(rounds=3, epochs=2, batch_size=8)
RANDOM = torch.Generator().manual_seed(0)
INPUTS, LABELS = torch.randn(30, 4, generator=RANDOM), torch.arange(30) % 3
TRAIN, HOLDOUT = (
    fb.Samples(Arrays(INPUTS), rows, (LABELS[rows],)) for rows in torch.arange(30).split(20)
)
DESCRIPTION = fb.Description(
    "vector", [4], "abc", {"a": 20}, held_out=10, mean=[0.0] * 4, deviation=[1.0] * 4
)


class Plain(fb.Classifier):
    def __init__(self, network=None, optimizer=SGD):
        super().__init__(network or nn.Linear(4, 3), optimizer)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])


class Visits:
    """Plays rounds on one client, and keeps the batches that it trained on."""

    def __init__(self, folder, precision=None):
        fabric = fb.FederatedTrainer("cpu").fabric
        fabric.strategy.precision = precision or fabric.strategy.precision
        population = type("Data", (), {"public": None, "truth": None, "augment": None})
        self.workplace = Workplace(
            fabric, Speedups(fabric.device), population, DESCRIPTION, folder, 0
        )
        self.epochs, self.reports = [], []

    def play(self, build, weights, round, plan=PLAN, name="a"):
        client, twin = (
            fb.Client(self.workplace, name, (TRAIN, HOLDOUT, HOLDOUT), "stage", (round, 1))
            for _ in range(2)
        )
        for _ in range(plan.epochs):
            self.epochs.append(list(TRAIN.shuffled_batches(plan.batch_size, twin.random)))
        self.module = client.module(build, weights)
        client.predict(self.module, HOLDOUT)
        self.optimizer = client.fit(self.module, TRAIN, plan)
        self.reports.append(
            {name: total / (count or 1) for name, (total, count) in client.end_visit().items()}
        )
        return fb.weights_of(self.module)


class Replay:
    """Yields another recorded epoch at each pass."""

    def __init__(self, epochs, module):
        self.epochs, self.module = epochs, module

    def __len__(self):
        return len(self.epochs[0])

    def __iter__(self):
        yield from self.epochs[self.module.current_epoch]


def train_both_ways(build, folder, plan=PLAN, **options):
    """Return the client's visits and the stock Trainer, once their weights have been compared."""
    stock, visits = build(), Visits(folder)
    first = weights = fb.weights_of(stock)
    for round in range(1, plan.rounds + 1):
        visits.workplace.modules.clear()  # As after a resume, or on another worker.
        weights = visits.play(build, weights, round, plan)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=plan.rounds * plan.epochs,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    validation = DataLoader(list(HOLDOUT.batches(plan.batch_size)), batch_size=None)
    trainer.fit(stock, Replay(visits.epochs, stock), validation)
    torch.testing.assert_close(weights, stock.state_dict(), rtol=0, atol=0)
    assert any(not weights[name].equal(first[name]) for name in first)
    return visits, trainer


def recording(base):
    """Return a subclass that notes each call of a hook of `fit`, with the counters at that time."""

    def record(name):
        def hook(self, *args, **kwargs):
            batch_idx = [value for value in args if type(value) is int][:1]
            counters = self.current_epoch, self.global_step, self.training, torch.is_grad_enabled()
            self.calls.append((name, *counters, *batch_idx))
            return getattr(base, name)(self, *args, **kwargs)

        return hook

    def __init__(self):
        base.__init__(self)
        self.calls = []

    names = [name for name in HOOKS - REFUSED.keys() if name[0] != "_" and "checkpoint" not in name]
    return type("Recording", (base,), {"__init__": __init__, **{n: record(n) for n in names}})


class Scheduled(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.7)]


class Adversarial(Plain):
    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(3, 1)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            with self.toggled_optimizer(optimizer):
                logits = self(batch[0])
                score = self.critic(logits).sigmoid().mean() / (1 + self.global_step)
                optimizer.zero_grad()
                self.manual_backward(F.cross_entropy(logits, batch[1]) + sign * score)
                self.clip_gradients(optimizer, 0.1, "value")
                optimizer.step()
        if self.trainer.is_last_batch:
            self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [SGD(self.network.parameters()), SGD(self.critic.parameters())]
        return optimizers, [lr_scheduler.ExponentialLR(optimizers[0], 0.5)]


@pytest.mark.parametrize("base", [Scheduled, Adversarial])
def test_hooks_come_in_the_order_and_with_the_counters_of_a_stock_trainer(base, tmp_path):
    plan = fb.Plan(rounds=1, epochs=2, batch_size=8)
    visits, trainer = train_both_ways(recording(base), tmp_path, plan)
    assert visits.module.calls == trainer.model.calls
    assert len({call[0] for call in trainer.model.calls}) > 25


class MeanTeacher(Plain):
    def __init__(self, network=None, optimizer=SGD, decay=0.9):
        super().__init__(network, optimizer)
        self.save_hyperparameters()
        self.teacher = nn.Sequential(copy.deepcopy(self.network), nn.Dropout())
        self.teacher.requires_grad_(False).eval()

    def training_step(self, batch):
        gap = F.mse_loss(self(batch[0]), self.teacher(batch[0]))
        ramp = self.current_epoch / self.trainer.max_epochs
        return {"loss": super().training_step(batch, 0) + ramp * gap, "gap": gap}

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        decay = min(self.hparams.decay, 1 - 1 / self.global_step)
        for mean, weight in zip(self.teacher.parameters(), self.network.parameters(), strict=True):
            mean.lerp_(weight, 1 - decay)


class Running(Plain):
    """It keeps a count and two running means in plain attributes."""

    def __init__(self):
        super().__init__()
        self.count, self.mean_loss, self.mean_logits = 0, None, torch.zeros(3)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]) - self.mean_logits, batch[1])
        self.count += 1
        self.mean_logits.lerp_(self(batch[0]).detach().mean(0), 1 / self.count)
        self.mean_loss = ((self.mean_loss or 1) + loss.item()) / 2
        return loss / self.mean_loss


class OneCycle(Plain):
    def configure_optimizers(self):
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        cycle = lr_scheduler.OneCycleLR(optimizer, 0.5, steps, cycle_momentum=False)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


class Chained(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        parts = [
            lr_scheduler.LambdaLR(optimizer, lambda epoch: np.cos(epoch / 3)),
            lr_scheduler.MultiStepLR(optimizer, [1, 2]),
        ]
        return [
            {
                "optimizer": optimizer,
                "lr_scheduler": lr_scheduler.SequentialLR(optimizer, parts, [3]),
            }
        ]


class Plateau(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=2, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}


class ByHand(Plain):
    """It lowers its rate in place, clips, skips batches, and counts in a list."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.append(batch_idx)
        return -1 if len(self.seen) % 5 == 0 else None

    def training_step(self, batch, batch_idx):
        return (
            super().training_step(batch, batch_idx) / (1 + self.global_step) if batch_idx else None
        )

    def on_train_epoch_end(self):
        self.optimizers().param_groups[0]["lr"] *= 0.8

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 0.02, "norm")

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.seen

    def on_load_checkpoint(self, checkpoint):
        self.seen = checkpoint["seen"]


class Collecting(Plain):
    """Its loss depends on containers, a string and a NumPy number."""

    def __init__(self):
        super().__init__()
        self.losses, self.window, self.by_size = [], deque(maxlen=4), defaultdict(list)
        self.ramp, self.mood = 1.0, "a"

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.losses.append(loss.item())
        self.window.append(loss.detach())
        self.by_size[len(batch[0]) + self.current_epoch // 3].append(batch_idx)
        self.ramp, self.mood = np.sqrt(self.ramp + 1), self.mood + "a"
        count = len(self.losses) + len(self.mood) + sum(map(len, self.by_size.values()))
        return loss * sum(self.window) * float(self.ramp) / count


class Alternating(Adversarial):
    """One of its two optimisers steps after each batch."""

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()[batch_idx % 2]
        self.zero_grad()
        self.manual_backward(self.critic(self(batch[0])).mean() / (1 + self.global_step))
        optimizer.step()

    def configure_optimizers(self):
        return super().configure_optimizers()[0]


class Decaying(Plain):
    def training_step(self, batch, batch_idx):
        self.optimizers().param_groups[0]["lr"] *= 0.9
        return super().training_step(batch, batch_idx)


class Freezing(Plain):
    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.network.bias.requires_grad_(False)


class Calming(Plain):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)))

    def on_train_epoch_end(self):
        self.network[1].eval()


@pytest.mark.parametrize(
    "build",
    [
        *(MeanTeacher, Scheduled, OneCycle, Chained, Plateau, Adversarial, ByHand, Running),
        *(Collecting, Alternating, Decaying, Freezing),
    ],
)
def test_rounds_give_the_weights_and_rate_of_one_long_fit(build, tmp_path):
    visits, trainer = train_both_ways(build, tmp_path)
    assert visits.optimizer.param_groups[0]["lr"] == trainer.optimizers[0].param_groups[0]["lr"]


def test_an_optimiser_that_calls_its_closure_often_trains_as_under_a_stock_trainer(tmp_path):
    build = partial(Plain, optimizer=partial(torch.optim.LBFGS, max_iter=3))
    train_both_ways(build, tmp_path, fb.Plan(rounds=1, epochs=1, batch_size=8))


def test_a_client_that_missed_rounds_is_at_the_stages_place_in_the_schedule(tmp_path):
    visits, weights = Visits(tmp_path), fb.weights_of(Scheduled())
    plan = fb.Plan(rounds=6, epochs=2, batch_size=8, schedule="cosine")
    for round in (2, 5):
        visits.play(Scheduled, weights, round, plan)
        assert visits.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.7 ** (2 * round))


def test_a_schedule_stretches_over_rounds_that_are_added(tmp_path):
    visits, weights = Visits(tmp_path), fb.weights_of(OneCycle())
    visits.play(OneCycle, weights, 1, fb.Plan(rounds=1, batch_size=8))
    longer = fb.Plan(rounds=5, batch_size=8)
    visits.play(OneCycle, weights, 2, longer)
    rate = visits.optimizer.param_groups[0]["lr"]
    visits.play(OneCycle, weights, 2, longer, name="new")
    assert rate == visits.optimizer.param_groups[0]["lr"] > 0.4


def test_what_a_module_checkpoints_stays_with_its_client(tmp_path):
    visits, weights = Visits(tmp_path), fb.weights_of(ByHand())
    for name in "ab":
        visits.play(ByHand, weights, 1, name=name)
        assert visits.module.seen == [0, 1, 2, 0, 1]


class Opaque(Plain):
    """It counts in an array, which a client cannot store."""

    def __init__(self):
        super().__init__()
        self.steps = np.zeros(1)

    def training_step(self, batch, batch_idx):
        self.steps += 1
        return super().training_step(batch, batch_idx) / self.steps.item()


@pytest.mark.parametrize("build", [Running, Collecting, Freezing, Calming, Opaque])
def test_nothing_passes_from_one_client_to_the_next(build, tmp_path):
    weights, workplace = fb.weights_of(build()), Visits(tmp_path).workplace
    trained = []
    for name in "ab":
        client = fb.Client(workplace, name, (TRAIN, HOLDOUT, HOLDOUT), "stage", (1, 1))
        client.random = torch.Generator().manual_seed(0)
        module = client.module(build, weights)
        client.fit(module, TRAIN, PLAN)
        trained.append(fb.weights_of(module))
    torch.testing.assert_close(*trained, rtol=0, atol=0)


def test_an_attribute_that_cannot_be_stored_is_named(tmp_path, caplog):
    Visits(tmp_path).play(Opaque, fb.weights_of(Opaque()), 1)
    assert "Opaque.steps starts afresh in each round" in caplog.text


def test_two_modules_of_one_class_keep_their_own_attributes(tmp_path):
    samples, weights = (TRAIN, HOLDOUT, HOLDOUT), fb.weights_of(Running())
    client = fb.Client(Visits(tmp_path).workplace, "a", samples, "stage", (1, 1))
    client.fit(client.module(Running, weights, "first"), TRAIN, PLAN)
    assert [client.module(Running, weights, key).count for key in ("first", "second")] == [6, 0]


class Measured(Plain):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        auroc = torchmetrics.AUROC("multiclass", num_classes=3)
        self.scores = torchmetrics.MetricCollection({"auroc": auroc}, prefix="val_")

    def training_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, on_epoch=True)
        self.log("samples", len(batch[0]), on_step=False, on_epoch=True, reduce_fx="sum")
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.scores.update(self(batch[0]), batch[1])
        self.log_dict(self.scores)
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))


def test_logged_torchmetrics_have_the_values_of_a_stock_trainer(tmp_path):
    visits, trainer = train_both_ways(Measured, tmp_path, fb.Plan(rounds=2, batch_size=8))
    names = "accuracy", "samples", "val_auroc", "val_loss"
    expected = {name: trainer.callback_metrics[name].item() for name in names}
    assert visits.reports[-1] == pytest.approx(expected)


class Overflowing(Plain):
    def training_step(self, batch, batch_idx):
        return self.network.bias.sum() * (torch.inf if self.global_step == 0 else 1)

    def on_before_backward(self, loss):
        self.scale = (loss / self.network.bias.sum()).item()

    def on_before_optimizer_step(self, optimizer):
        self.gradient = self.network.bias.grad.tolist()


def test_each_client_keeps_its_own_loss_scale_and_hooks_see_true_gradients(tmp_path):
    build = partial(Overflowing, optimizer=partial(SGD, fused=True))
    weights = fb.weights_of(build())
    for round, name, scale in [(1, "a", 2**15), (2, "a", 2**15), (2, "b", 2**16)]:
        precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        visits = Visits(tmp_path, precision)
        visits.play(build, weights, round, name=name)
        assert (visits.module.scale, visits.module.gradient) == (scale, [1, 1, 1])
        assert precision.scaler.get_scale() == 2**16


@dataclass(frozen=True)
class WithModule(fb.Method):
    module: fb.Blueprint
    train: fb.Plan = fb.Plan(rounds=3, max_steps=3, momentum=0, participation=0.5)

    def stages(self, description, network):
        network = fb.network_for(description, network)
        plain = fb.Blueprint(fb.NoisyClassifier, network=network)
        return [
            fb.Averaging("first", fb.Plan(rounds=1, max_steps=1), plain),
            fb.Averaging("train", self.train, self.module.with_arguments(network=network)),
        ]


DIGITS = fb.FederatedData("digits", clients=4, samples_per_client=40)


@pytest.mark.parametrize("hook", sorted(REFUSED))
def test_a_hook_that_cannot_be_honoured_is_refused_before_any_stage_trains(hook):
    module, tap = type("Odd", (Plain,), {hook: lambda self: None}), Wiretap()
    with pytest.raises(fb.UserError, match=f"(?s)Odd has hooks .* {hook}: "):
        fit(WithModule(fb.Blueprint(module)), DIGITS, "MLP", [tap])
    assert not tap.of("first", "train")


@pytest.mark.parametrize(
    ("hook", "action", "message"),
    [
        ("setup", lambda self, stage: self.add_module("late", nn.Linear(1, 1)), "setup adds"),
        ("on_train_start", lambda self: self.trainer.datamodule, "self.trainer.datamodule"),
        ("on_train_end", lambda self: setattr(self.trainer, "should_stop", True), "should_stop"),
        ("setup", lambda self, stage: setattr(self.trainer, "gradient_clip_val", 1), "clip_val"),
        ("on_save_checkpoint", lambda self, saved: saved.update(odd=self), "holds a Odd"),
    ],
)
def test_what_a_hook_cannot_do_on_a_client_is_named(hook, action, message, tmp_path):
    with pytest.raises(fb.UserError, match=message):
        Visits(tmp_path).play(type("Odd", (Plain,), {hook: action}), fb.weights_of(Plain()), 1)


def test_the_number_of_workers_changes_nothing():
    method = WithModule(fb.Blueprint(OneCycle))
    one, two = (
        fit(method, DIGITS, "MLP", trainer={"workers_per_device": count}, run_dir=f"run{count}")
        for count in (1, 2)
    )
    assert_same_weights(one, two)


class OwnLoss(lightning.LightningModule):
    """Each step adds exactly 1 to every weight."""

    def __init__(self, num_classes):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def forward(self, x):
        return self.bias.expand(len(x), -1)

    def training_step(self, batch, batch_idx):
        return -self.bias.sum()

    def test_step(self, batch, batch_idx):
        self.log("bias", self.bias.mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def test_a_network_that_is_a_lightning_module_trains_by_its_own_loss_even_on_tiny_clients():
    run = fit(fb.FedAvg(fb.Plan(rounds=2)), fb.FederatedData("digits", clients=64), OwnLoss)
    assert run.figure("module_bias") == pytest.approx(2)


class Counting(OwnLoss):
    """The nth step adds n to every weight, and the test hook logs the steps that it finds."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.steps = []

    def training_step(self, batch, batch_idx):
        self.steps.append(batch_idx)
        return -self.bias.sum() * len(self.steps)

    def test_step(self, batch, batch_idx):
        self.log("steps", len(self.steps))


def test_the_test_set_is_scored_without_the_state_of_a_client_named_as_its_shard():
    run = fit(fb.FedAvg(fb.Plan(rounds=2, max_steps=1)), DIGITS, Counting)
    assert run.figure("module_steps") == 0


def test_a_client_that_trains_alone_keeps_its_networks_attributes():
    run = fit(fb.Local(fb.Plan(rounds=3, max_steps=1)), DIGITS, Counting)
    weights = torch.load(run.checkpoint("train", "0"))["state_dict"]
    assert weights["network.bias"].tolist() == [1 + 2 + 3] * 10


def test_a_client_that_trains_alone_uses_its_networks_loss_and_stores_the_plans_optimiser():
    run = fit(fb.Local(fb.Plan(rounds=3, max_steps=1, optimizer="Adam")), DIGITS, OwnLoss)
    module = fb.NoisyClassifier.load_from_checkpoint(run.checkpoint("train", "0"))
    assert module.network.bias.tolist() == [3] * 10
    assert isinstance(module.configure_optimizers(), torch.optim.Adam)


@pytest.mark.parametrize("method", [fb.Auto(), fb.GCE(), fb.FedProx(), fb.FedBeat(), fb.FedMD()])
def test_a_method_with_a_loss_of_its_own_refuses_such_a_network_and_its_remedy_works(method):
    data = fb.FederatedData("digits", clients=4, samples_per_client=40, public_share=0.1)
    with pytest.raises(fb.UserError, match=r"OwnLoss defines .*training_step.*--method FedAvg"):
        fit(method, data, OwnLoss, run_dir="run")
    run = fit(fb.FedAvg(fb.Plan(rounds=1, max_steps=1)), data, OwnLoss, run_dir="run")
    assert run.figure("module_bias") == pytest.approx(1)


def test_validation_without_held_out_labels_is_named(caplog):
    module = type("Odd", (Plain,), {"validation_step": lambda self, batch: None})
    fit(WithModule(fb.Blueprint(module)), fb.FederatedData("digits", clients=2, holdout=0), "MLP")
    assert "Odd.validation_step is not called" in caplog.text


def test_the_final_checkpoint_predicts_on_labelled_batches_and_has_the_stages_optimiser():
    run = fit(fb.FedAvg(fb.Plan(rounds=1, optimizer="Adam", lr=0.002)), DIGITS, "MLP")
    module = fb.NoisyClassifier.load_from_checkpoint(run.checkpoint("train"))
    optimizer = module.configure_optimizers()
    assert (type(optimizer), optimizer.defaults["lr"]) == (torch.optim.Adam, 0.002)
    x = torch.randn(5, 1, 8, 8)
    trainer = lightning.Trainer(accelerator="cpu", barebones=True)
    (logits,) = trainer.predict(module, DataLoader(TensorDataset(x, torch.zeros(5)), 5))
    torch.testing.assert_close(logits, module(x))


def test_the_checkpoint_of_balance_has_the_warm_ups_optimiser():
    plan = fb.Plan(rounds=1, max_steps=1, optimizer="Adam")
    run = fit(fb.JointTransition(plan, plan), DIGITS, "MLP")
    module = fb.NoisyClassifier.load_from_checkpoint(run.checkpoint("balance"))
    assert isinstance(module.configure_optimizers(), torch.optim.Adam)


class RampedTeacher(lightning.LightningModule):
    def __init__(self, num_classes):
        super().__init__()
        self.student = nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, num_classes))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False).eval()
        self.gaps = []

    def forward(self, x):
        return self.teacher(x)

    def training_step(self, batch, batch_idx):
        logits = self.student(batch[0])
        gap = F.mse_loss(logits, self.teacher(batch[0]))
        self.gaps.append(gap.item())
        self.log("mean_gap", np.mean(self.gaps))
        ramp = np.exp(-5 * (1 - self.current_epoch / self.trainer.max_epochs) ** 2)
        return F.cross_entropy(logits, batch[1]) + ramp * gap

    def on_train_batch_end(self, outputs, batch, batch_idx):
        for mean, weight in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.5)

    def configure_optimizers(self):
        return torch.optim.Adam(self.student.parameters(), 0.03)


class TwoOptimisers(lightning.LightningModule):
    def __init__(self, num_classes):
        super().__init__()
        self.automatic_optimization = False
        self.body, self.head = nn.Linear(64, 32), nn.Linear(32, num_classes)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=num_classes)

    def forward(self, x):
        return self.head(self.body(x.flatten(1)).relu())

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.zero_grad()
        self.manual_backward(F.cross_entropy(logits, batch[1]))
        for optimizer in self.optimizers():
            optimizer.step()
        self.accuracy(logits, batch[1])
        self.log("train_accuracy", self.accuracy, on_step=False, on_epoch=True)

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        body, head = torch.optim.Adam(self.body.parameters(), 0.02), SGD(self.head.parameters())
        return [body, head], [lr_scheduler.CosineAnnealingLR(body, self.trainer.max_epochs)]


@pytest.mark.parametrize(
    ("network", "figure"), [(RampedTeacher, "mean_gap"), (TwoOptimisers, "train_accuracy")]
)
def test_a_researchers_module_learns_and_a_resume_changes_nothing(network, figure):
    def run(callbacks=None, **options):
        method = fb.FedAvg(fb.Plan(rounds=4, epochs=2, batch_size=16))
        return fit(method, DIGITS, network, callbacks, **options)

    whole = run()
    killed(lambda callbacks: run(callbacks, run_dir="resumed"), "train", 3, "train")
    resumed = run(run_dir="resumed")
    assert_same_weights(resumed, whole)
    assert figures_by_round(resumed) == figures_by_round(whole)
    assert whole.test_accuracy > 0.6 and whole.figure(figure) > 0


def test_a_frozen_teacher_that_follows_its_student_is_averaged():
    run = fit(WithModule(fb.Blueprint(MeanTeacher)), DIGITS, "MLP")
    eager = fit(WithModule(fb.Blueprint(MeanTeacher, decay=0)), DIGITS, "MLP", run_dir="eager")
    slow, copied = (torch.load(each.checkpoint("train"))["state_dict"] for each in (run, eager))
    torch.testing.assert_close(copied["teacher.0.head.bias"], copied["network.head.bias"])
    assert not slow["teacher.0.head.bias"].allclose(slow["network.head.bias"])
