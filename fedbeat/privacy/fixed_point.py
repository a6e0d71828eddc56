"""Tensors as fixed-point integers, which can be masked, and whose sums are exact.

Each site's values are checked against a range within which no total can overflow.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbeat.federation.message import Tensors
from fedbeat.privacy.options import MAX_SITES, Withheld

# The name of the one tensor that takes 32 bits a value: the change of the weights. The absolute
# values of all sites' parts of it must add up to at most `MAX_CHANGE`.
CHANGE = "change"
MAX_CHANGE = 32.0
CHANGE_UNIT = MAX_CHANGE / 2**30
# A value of any other tensor takes one or three limbs: digits of 64 bits, each with its own unit.
MAX_LIMB = 2**63 // (2 * MAX_SITES)


@dataclass(frozen=True)
class FixedPoint:
    """Named tensors as two flat integer tensors. Their arithmetic wraps around, as masks need.

    Args:
        narrow: The tensor `CHANGE`, as int32.
        wide: The limbs of all other tensors in the order of their names, as int64.
    """

    narrow: Tensor
    wide: Tensor

    @classmethod
    def zeros(cls, like: Tensors) -> "FixedPoint":
        """Return the encoding of zeros with the names, shapes and dtypes of `like`."""
        narrow_size = like[CHANGE].numel() if CHANGE in like else 0
        wide_size = sum(map(_count_limbs, _wide_tensors(like).values()))
        narrow = torch.zeros(narrow_size, dtype=torch.int32)
        return cls(narrow, torch.zeros(wide_size, dtype=torch.int64))

    @classmethod
    def encode(cls, tensors: Tensors) -> "FixedPoint":
        """Round the tensors to integers. Raise `Withheld` if a value could overflow a total."""
        limbs = [torch.empty(0, dtype=torch.int64)]
        for name, tensor in _wide_tensors(tensors).items():
            remainder = tensor.detach().cpu().flatten().double()
            for unit in _limb_units(tensor):
                limb = (remainder / unit).round()
                if not (limb.abs() < MAX_LIMB).all():
                    raise Withheld(f"has values of '{name}' that are too large for a secure sum.")
                limbs.append(limb.long())
                remainder = remainder - limb * unit
        change = tensors.get(CHANGE, torch.empty(0)).cpu()
        return cls((change / CHANGE_UNIT).round_().int(), torch.cat(limbs))

    def decode(self, like: Tensors) -> dict[str, Tensor]:
        """Return the values as tensors with the names, shapes and dtypes of `like`."""
        templates = _wide_tensors(like)
        parts = self.wide.split([_count_limbs(template) for template in templates.values()])
        tensors = {CHANGE: self.narrow.float().mul_(CHANGE_UNIT)} if CHANGE in like else {}
        for (name, template), limbs in zip(templates.items(), parts, strict=True):
            units = torch.tensor(_limb_units(template), dtype=torch.float64)
            values = units @ limbs.view(len(units), template.numel()).double()
            tensors[name] = values.view(template.shape).to(template.dtype)
        return tensors

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Add a site's tensors `narrow` and `wide`, in place."""
        self.narrow.add_(tensors["narrow"].cpu())
        self.wide.add_(tensors["wide"].cpu())


def _limb_units(tensor: Tensor) -> tuple[float, ...]:
    """Return the worth of a 1 in each limb. The three limbs of float64 span 10⁻¹⁸ to 10²⁴."""
    if tensor.dtype == torch.float64:
        return 2.0**28, 2.0**-16, 2.0**-60
    return (2.0**-24,) if tensor.is_floating_point() else (1.0,)


def _count_limbs(tensor: Tensor) -> int:
    return tensor.numel() * len(_limb_units(tensor))


def _wide_tensors(tensors: Tensors) -> Tensors:
    return {name: tensors[name] for name in sorted(tensors) if name != CHANGE}
