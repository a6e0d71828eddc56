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
        self._mean: list[Tensor] = []
        self._squares: list[Tensor] = []

    def add(self, tensors: Tensors, weight: float) -> None:
        if weight == 0:
            return
        first = self.total == 0
        if first:
            self._dtypes = {name: each.dtype for name, each in tensors.items()}
        values = [_widened(tensors[name]) for name in self._dtypes]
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
        return {
            name: (mean if dtype.is_floating_point else mean.round()).to(dtype)
            for (name, dtype), mean in zip(self._dtypes.items(), self._mean, strict=True)
        }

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
            ranked = torch.stack([_widened(each[name]) for each in self._all]).sort(0).values
            medians[name] = ranked[(count - 1) // 2].lerp(ranked[count // 2], 0.5).to(like.dtype)
        return medians

    def variance(self) -> dict[str, Tensor]:
        return self._spread.variance() if self._spread else {}


def clipped(tensors: Tensors, sent: Tensors, limit: float | None) -> Tensors:
    """Shorten the change from what was sent to a Euclidean norm of at most `limit`."""
    if limit is None:
        return tensors
    floats = [name for name, each in sent.items() if each.is_floating_point()]
    norm = math.hypot(*(float((tensors[name].double() - sent[name]).norm()) for name in floats))
    if norm <= limit:
        return tensors
    return {**tensors, **{name: sent[name].lerp(tensors[name], limit / norm) for name in floats}}


def _widened(tensor: Tensor) -> Tensor:
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor
    return tensor.float() if tensor.is_floating_point() else tensor.double()
