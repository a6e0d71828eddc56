"""What a module sees as `self.trainer` on a client: the state of one long fit over all rounds."""

from typing import Any, NoReturn, Self

from lightning import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from fedbeat.errors import UserError, require
from fedbeat.federation.client.logged import LoggedValues
from fedbeat.federation.client.optimization import Optimization


class NotOnClients(UserError, AttributeError):
    """A module has asked for a part of a stock `Trainer` that a client lacks."""


class TrainerState:
    """The attributes of a `lightning.Trainer` that a module may read. Others are refused by name.

    Args:
        batch_counts: The number of batches in each of a round's epochs.
        round: The current round, counted from 1.
        rounds: The number of rounds in the stage.
    """

    # As in a stock Trainer with one device, and with no logger, callback or sanity check.
    global_rank = local_rank = node_rank = num_sanity_val_steps = 0
    world_size = num_devices = num_nodes = accumulate_grad_batches = check_val_every_n_epoch = 1
    is_global_zero = True
    should_stop = sanity_checking = predicting = fast_dev_run = False
    logger = progress_bar_callback = gradient_clip_val = gradient_clip_algorithm = None
    loggers = callbacks = ()
    max_steps = -1

    strategy: Optimization

    def __init__(
        self,
        module: LightningModule,
        batch_counts: list[int],
        round: int,
        rounds: int,
        precision: str,
    ) -> None:
        rounds = max(rounds, round)  # A stage may use a plan for more rounds than the plan's own.
        self.steps_per_round = sum(batch_counts)
        self.lightning_module = self.model = module
        self.precision = precision
        self.max_epochs = rounds * len(batch_counts)
        self.estimated_stepping_batches = max(rounds * self.steps_per_round, 1)
        self.num_training_batches = max(batch_counts, default=0)
        self.current_epoch = (round - 1) * len(batch_counts)
        self.earlier_steps = (round - 1) * self.steps_per_round
        self.is_last_batch = False
        self.phase = "train"
        self.logged_by_phase: dict[str, LoggedValues] = {}

    @property
    def global_step(self) -> int:
        return self.earlier_steps + (self.strategy.step_count if "strategy" in vars(self) else 0)

    @property
    def training(self) -> bool:
        return self.phase == "train"

    @property
    def validating(self) -> bool:
        return self.phase == "validation"

    @property
    def testing(self) -> bool:
        return self.phase == "test"

    @property
    def evaluating(self) -> bool:
        return not self.training

    @property
    def optimizers(self) -> list[Optimizer]:
        return self.strategy.optimizers

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        return self.strategy.schedulers

    @property
    def precision_plugin(self) -> Optimization:
        return self.strategy

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        logs = self.logged_by_phase.values()
        return {name: value for logged in logs for name, value in logged.current().items()}

    logged_metrics = callback_metrics

    def log(self, *arguments: Any, **options: Any) -> None:
        """Stand in for `LightningModule.log`."""
        self.logged_by_phase[self.phase].log(*arguments, **options)

    def require_same_settings(self) -> None:
        """Refuse a module that has changed one of the constants above, which nothing reads."""
        for name in _CLASS_ATTRIBUTES.intersection(vars(self)):
            require(
                getattr(self, name) == getattr(TrainerState, name),
                f"{type(self.model).__name__} sets self.trainer.{name}, which a client cannot "
                "honour. To stop early, use keep_best or the stage's `is_done`. To clip or "
                "accumulate gradients, use manual optimisation.",
            )

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # A module that copies itself must not copy the client with it.

    def __getattr__(self, name: str) -> NoReturn:
        raise NotOnClients(
            f"The module uses self.trainer.{name}, which a client does not have. It has "
            "current_epoch, global_step, max_epochs, estimated_stepping_batches, "
            "num_training_batches, is_last_batch, optimizers and callback_metrics."
        )


_CLASS_ATTRIBUTES = frozenset(vars(TrainerState))
