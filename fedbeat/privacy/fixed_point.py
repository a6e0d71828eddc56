"""Tensors as integers, which can be masked, and whose sums are exact.

Each site's part is checked against a range in which no total can wrap.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbeat.federation.message import Tensors
from fedbeat.privacy.options import MOST_SITES, Withheld

# The name of the one tensor that takes 32 bits a value. All sites' parts of it, taken without their
# signs, must add up to at most the range. Any other tensor takes 64 bits a limb.
NARROW, NARROW_RANGE = "change", 32.0
NARROW_UNIT = NARROW_RANGE / 2**30
LARGEST_LIMB = 2**63 // (2 * MOST_SITES)


@dataclass(frozen=True)
class Words:
    """Flat int32 and int64 tensors. Their arithmetic wraps, as masks need."""

    narrow: Tensor
    wide: Tensor

    @classmethod
    def zeros(cls, like: Tensors) -> "Words":
        narrow = like[NARROW].numel() if NARROW in like else 0
        wide = sum(each.numel() * len(_units(each)) for each in _others(like).values())
        return cls(torch.zeros(narrow, dtype=torch.int32), torch.zeros(wide, dtype=torch.int64))

    @classmethod
    def of(cls, tensors: Tensors) -> "Words":
        limbs = [torch.empty(0, dtype=torch.int64)]
        for name, each in _others(tensors).items():
            rest = each.detach().cpu().flatten().double()
            for unit in _units(each):
                limb = (rest / unit).round()
                if not (limb.abs() < LARGEST_LIMB).all():
                    raise Withheld(f"has values of '{name}' that are too large for a secure sum.")
                limbs.append(limb.long())
                rest = rest - limb * unit
        narrow = tensors.get(NARROW, torch.empty(0)).cpu()
        return cls((narrow / NARROW_UNIT).round_().int(), torch.cat(limbs))

    def decoded(self, like: Tensors) -> dict[str, Tensor]:
        others = _others(like)
        parts = self.wide.split([each.numel() * len(_units(each)) for each in others.values()])
        tensors = {NARROW: self.narrow.float().mul_(NARROW_UNIT)} if NARROW in like else {}
        for (name, each), part in zip(others.items(), parts, strict=True):
            units = torch.tensor(_units(each), dtype=torch.float64)
            total = units @ part.view(len(units), each.numel()).double()
            tensors[name] = total.view(each.shape).to(each.dtype)
        return tensors

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        self.narrow.add_(tensors["narrow"].cpu())
        self.wide.add_(tensors["wide"].cpu())


def _units(tensor: Tensor) -> tuple[float, ...]:
    """What a 1 in each limb is worth. float64 reaches from 10⁻¹⁸ to 10²⁴."""
    if tensor.dtype == torch.float64:
        return 2.0**28, 2.0**-16, 2.0**-60
    return (2.0**-24,) if tensor.is_floating_point() else (1.0,)


def _others(tensors: Tensors) -> Tensors:
    return {name: tensors[name] for name in sorted(tensors) if name != NARROW}
