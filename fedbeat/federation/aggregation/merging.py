"""Merging the clients' weights: the weighted mean, the median, and clipping."""

import math

import torch
from torch import Tensor, nn

from fedbeat.federation.message import Tensors


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """Return a copy of a module's parameters and buffers, under their names in its `state_dict`."""
    # Contiguous, as they would be after travelling: kernels round differently by memory layout.
    return {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in module.state_dict().items()
    }


class WeightedMean:
    """A running weighted mean of named tensors, and optionally their variance (West, 1979).

    Memory does not grow with the number of clients. A value on which all agree is kept exactly, and
    integer tensors, such as batch norm's counter, come back as integers.

    Attributes:
        total: The sum of the weights so far.
    """

    def __init__(self, with_variance: bool = False) -> None:
        self.total = 0.0
        self._with_variance = with_variance
        self._dtypes: dict[str, torch.dtype] = {}
        # Integers are averaged as offsets from their first value: float32 would round large ones.
        self._origins: dict[str, Tensor] = {}
        self._mean: list[Tensor] = []
        self._squared_deviations: list[Tensor] = []

    def add(self, tensors: Tensors, weight: float) -> None:
        if weight == 0:
            return
        is_first = self.total == 0
        if is_first:
            self._dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
            self._origins = {
                name: tensor.long().clone()
                for name, tensor in tensors.items()
                if not tensor.is_floating_point()
            }
        offsets = {name: tensors[name].long() - origin for name, origin in self._origins.items()}
        values = [_at_least_float32(offsets.get(name, tensors[name])) for name in self._dtypes]
        self.total += weight
        if is_first:
            self._mean = [value.clone() for value in values]
            if self._with_variance:
                self._squared_deviations = [torch.zeros_like(value) for value in values]
            return
        share = weight / self.total
        if self._with_variance:
            deviations = torch._foreach_sub(values, self._mean)
            factor = weight * (1 - share)
            torch._foreach_addcmul_(self._squared_deviations, deviations, deviations, factor)
        torch._foreach_lerp_(self._mean, values, share)

    def mean(self) -> dict[str, Tensor]:
        means = dict(zip(self._dtypes, self._mean, strict=True))
        for name, origin in self._origins.items():
            means[name] = means[name].round().long() + origin
        return {name: mean.to(self._dtypes[name]) for name, mean in means.items()}

    def variance(self) -> dict[str, Tensor]:
        """Return Σ (weight / total) · (value − mean)², or nothing without `with_variance`."""
        pairs = zip(self._dtypes, self._squared_deviations, strict=False)
        return {name: squares / self.total for name, squares in pairs}


class Median:
    """The unweighted median of each coordinate, with the interface of `WeightedMean`.

    Unlike a mean, it holds every reply in memory.
    """

    def __init__(self, with_variance: bool = False) -> None:
        self.total = 0.0
        self._replies: list[Tensors] = []
        self._moments = WeightedMean(with_variance=True) if with_variance else None

    def add(self, tensors: Tensors, weight: float) -> None:
        if weight == 0:
            return
        self.total += weight
        self._replies.append({name: tensor.clone() for name, tensor in tensors.items()})
        if self._moments is not None:
            self._moments.add(tensors, weight)

    def mean(self) -> dict[str, Tensor]:
        """Return the medians. Of two middle values, take the midpoint, or the lower integer."""
        count = len(self._replies)
        medians = {}
        for name in self._replies[0]:
            ranked = torch.stack([reply[name] for reply in self._replies]).sort(0).values
            low, high = ranked[(count - 1) // 2], ranked[count // 2]
            medians[name] = low.lerp(high, 0.5) if ranked.is_floating_point() else low
        return medians

    def variance(self) -> dict[str, Tensor]:
        """Return the variance about the weighted mean, or nothing without `with_variance`."""
        return self._moments.variance() if self._moments else {}


def create_merger(kind: str, with_variance: bool = False) -> WeightedMean | Median:
    """Return an empty `mean` or `median`."""
    return Median(with_variance) if kind == "median" else WeightedMean(with_variance)


def clip_change(trained: Tensors, sent: Tensors, max_norm: float | None) -> Tensors:
    """Return the trained weights, moved to within a Euclidean distance `max_norm` of those sent."""
    if max_norm is None:
        return trained
    starts = {
        name: tensor.to(trained[name].device)
        for name, tensor in sent.items()
        if tensor.is_floating_point()
    }
    norm = math.hypot(*(_safe_norm(trained[name] - start) for name, start in starts.items()))
    if norm <= max_norm:
        return trained
    clipped = {name: start.lerp(trained[name], max_norm / norm) for name, start in starts.items()}
    return {**trained, **clipped}


def _safe_norm(tensor: Tensor) -> float:
    """Return the Euclidean norm. The tensor is scaled first, since float32 squares can overflow."""
    largest = float(tensor.abs().max()) if tensor.numel() else 0.0
    if largest == 0:
        return 0.0
    return largest * float((_at_least_float32(tensor) / largest).norm())


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()
