"""Taking weights out of a module, putting them in, and averaging them."""

import math

import torch
from torch import Tensor, nn

from fedbeat.federation.message import Tensors


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """A copy of the parameters and buffers.

    It is contiguous, as it would be after travelling: kernels round differently by memory layout.
    """
    state = module.state_dict()
    return {name: each.clone(memory_format=torch.contiguous_format) for name, each in state.items()}


class WeightedMean:
    """A running weighted mean of named tensors, and optionally their variance (West, 1979).

    Memory does not grow with the number added. A value on which all agree is kept exactly, and
    integer tensors, such as batch norm's counter, come back as integers.
    """

    def __init__(self, with_variance: bool = False) -> None:
        self.total = 0.0
        self._with_variance = with_variance
        self._dtypes: dict[str, torch.dtype] = {}
        self._origins: dict[str, Tensor] = {}
        self._mean: list[Tensor] = []
        self._squares: list[Tensor] = []

    def add(self, tensors: Tensors, weight: float) -> None:
        if weight == 0:
            return
        first = self.total == 0
        if first:
            self._dtypes = {name: each.dtype for name, each in tensors.items()}
            # Integers are averaged as offsets from the first: float32 would round a large one.
            self._origins = {
                n: t.long().clone() for n, t in tensors.items() if not t.is_floating_point()
            }
        offsets = {name: tensors[name].long() - origin for name, origin in self._origins.items()}
        values = [_widened(offsets.get(name, tensors[name])) for name in self._dtypes]
        self.total += weight
        if first:
            self._mean = [each.clone() for each in values]
            self._squares = [torch.zeros_like(each) for each in values if self._with_variance]
            return
        share = weight / self.total
        if self._with_variance:
            gaps = torch._foreach_sub(values, self._mean)
            torch._foreach_addcmul_(self._squares, gaps, gaps, weight * (1 - share))
        torch._foreach_lerp_(self._mean, values, share)

    def mean(self) -> dict[str, Tensor]:
        means = dict(zip(self._dtypes, self._mean, strict=True))
        means |= {name: means[name].round().long() + each for name, each in self._origins.items()}
        return {name: mean.to(self._dtypes[name]) for name, mean in means.items()}

    def variance(self) -> dict[str, Tensor]:
        """Σ (weight / total) · (value − mean)². Empty unless it was asked for."""
        pairs = zip(self._dtypes, self._squares, strict=False)
        return {name: squares / self.total for name, squares in pairs}


class Median:
    """Each coordinate's median, whatever the weights. Unlike a mean, it holds every reply."""

    def __init__(self, with_variance: bool = False) -> None:
        self._all: list[Tensors] = []
        self._spread = WeightedMean(with_variance) if with_variance else None
        self.total = 0.0

    def add(self, tensors: Tensors, weight: float) -> None:
        if weight:
            self.total += weight
            self._all.append({name: each.clone() for name, each in tensors.items()})
            if self._spread is not None:
                self._spread.add(tensors, weight)

    def mean(self) -> dict[str, Tensor]:
        """Of an even number, the midpoint of the two in the middle."""
        medians, count = {}, len(self._all)
        for name, like in self._all[0].items():
            ranked = torch.stack([each[name] for each in self._all]).sort(0).values
            low, high = ranked[(count - 1) // 2], ranked[count // 2]
            medians[name] = low.lerp(high, 0.5) if like.is_floating_point() else low
        return medians

    def variance(self) -> dict[str, Tensor]:
        return self._spread.variance() if self._spread else {}


def merger(kind: str) -> type[WeightedMean | Median]:
    return Median if kind == "median" else WeightedMean


def clipped(tensors: Tensors, sent: Tensors, limit: float | None) -> Tensors:
    """Shorten the change from what was sent to a Euclidean norm of at most `limit`."""
    if limit is None:
        return tensors
    start = {n: each.to(tensors[n].device) for n, each in sent.items() if each.is_floating_point()}
    norm = math.hypot(*(_length(tensors[name] - each) for name, each in start.items()))
    if norm <= limit:
        return tensors
    return {**tensors, **{n: each.lerp(tensors[n], limit / norm) for n, each in start.items()}}


def _length(tensor: Tensor) -> float:
    """Scaled first, since the square of a large float32 overflows."""
    largest = float(tensor.abs().max()) if tensor.numel() else 0.0
    return largest and largest * float((_widened(tensor) / largest).norm())


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()
