"""What a module passes to `self.log` on a client."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from fedbeat.errors import require

# Takes a metric's name, its total, and the count to divide that by: `Client.report`.
Report = Callable[[str, Any, Any], None]


@dataclass
class _Series:
    """The numbers that were logged under one name in one epoch, and their batches' sizes."""

    reduction: str
    values: list[Any] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)

    def compute(self) -> Tensor:
        values = torch.stack([torch.as_tensor(value) for value in self.values]).float().cpu()
        if self.reduction != "mean":
            return getattr(values, self.reduction)()
        return values.flatten() @ torch.tensor(self.sizes).float() / sum(self.sizes)


class LoggedValues:
    """Reports logged values as the client's metrics, without waiting for the device in a step.

    Args:
        sample_count: The samples of one epoch, by which a value of the whole epoch is weighted.

    Attributes:
        batch_size: The samples in the current batch, or None between batches.
    """

    def __init__(self, report: Report, sample_count: int, is_training: bool) -> None:
        self._report, self._sample_count, self._is_training = report, sample_count, is_training
        self.batch_size: int | None = None
        self._latest: dict[str, Any] = {}
        self._of_epoch: dict[str, _Series | Metric] = {}
        self._step_and_epoch: set[str] = set()
        self._reported_at_epoch_end: set[str] = set()

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        batch_size: int | None = None,
        **for_several_devices: Any,
    ) -> None:
        """Stand in for `LightningModule.log`."""
        is_metric = isinstance(value, Metric)
        reduction = "mean" if reduce_fx == "mean" else _name_of_reduction(reduce_fx)
        is_training_step = self._is_training and self.batch_size is not None
        on_step = is_training_step if on_step is None else on_step
        on_epoch = not is_training_step if on_epoch is None else on_epoch
        if on_step and on_epoch:
            self._step_and_epoch.add(name)
        if logger is not False and (is_metric or reduction != "mean"):
            self._reported_at_epoch_end.add(name)
        if is_metric:
            value.distributed_available_fn = bool  # As in `reset_metrics`, for one made late.
            self._of_epoch[name] = value
            return

        value = value.detach().squeeze() if isinstance(value, Tensor) else float(value)
        size = batch_size or self.batch_size or self._sample_count
        self._latest[f"{name}_step" if on_step and on_epoch else name] = value
        if on_epoch or reduction != "mean":
            series = self._of_epoch.setdefault(name, _Series(reduction))
            assert isinstance(series, _Series)
            series.values.append(value)
            series.sizes.append(size)
        if logger is not False and reduction == "mean":
            self._report(name, value * size, size)

    def current(self) -> dict[str, Tensor]:
        """Return each name's latest value, or its value over the epoch so far."""
        values = {**self._latest, **self._epoch_values()}
        return {name: torch.as_tensor(value) for name, value in values.items()}

    def end_epoch(self) -> None:
        """Report the values that need a whole epoch, and reset the torchmetrics among them."""
        if not self._of_epoch:
            return
        values = self._epoch_values()
        self._latest |= values
        for name, source in self._of_epoch.items():
            if name in self._reported_at_epoch_end and name in values:
                if isinstance(source, _Series) and source.reduction == "sum":
                    self._report(name, values[name], None)
                else:
                    self._report(name, values[name] * self._sample_count, self._sample_count)
            if isinstance(source, Metric):
                source.reset()
        self._of_epoch.clear()

    def _epoch_values(self) -> dict[str, Tensor]:
        values = {}
        for name, source in self._of_epoch.items():
            if isinstance(source, Metric) and not source.update_called:
                continue
            value = source.compute()
            require(
                isinstance(value, Tensor) and value.numel() == 1,
                f"The metric that is logged as {name} must compute a single number.",
            )
            values[name] = value.squeeze()
            if name in self._step_and_epoch:
                values[f"{name}_epoch"] = values[name]
        return values


def _name_of_reduction(reduce_fx: Any) -> str:
    name = getattr(reduce_fx, "__name__", str(reduce_fx)).lower().replace("avg", "mean")
    require(
        name in ("mean", "sum", "min", "max"),
        f"self.log takes mean, sum, min or max as its reduce_fx, not {name}.",
    )
    return name
