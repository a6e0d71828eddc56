"""Telling that all numbers of one client are in another unit than the other clients'."""

import torch

from fedbeat.targets.number.slips import FACTORS, MIN_ROWS, Observed, Slips
from fedbeat.targets.target import Miscoding

# A factor that `Slips` does not know must be this far from 1, and show in this share of the rows.
MIN_FACTOR, MIN_SHARE = 1.5, 0.9
# A measured factor is taken for a known one whose logarithm is this near.
TOLERANCE = 0.1


def find_other_unit(rows: Observed, slips: Slips) -> Miscoding | None:
    """Compare one client's labels with their predictions, given the `slips` of that client."""
    ratios = rows.values / (rows.predictions + rows.centre)
    ratios = ratios[(rows.values != 0) & ratios.isfinite()]
    if len(ratios) < MIN_ROWS or (ratio := float(ratios.median())) <= 0:
        return None
    share = float((ratios.log() * (ratio - 1) > 0).double().mean())
    rates = torch.tensor(slips.rates or [0.0])
    distances = (FACTORS / ratio).log().abs()
    if rates.max() > 0.5:
        factor = float(FACTORS[rates.argmax()])
    elif share >= MIN_SHARE and max(ratio, 1 / ratio) >= MIN_FACTOR:
        factor = float(FACTORS[distances.argmin()]) if distances.min() < TOLERANCE else ratio
    else:
        return None
    side = "larger" if ratio > 1 else "smaller"
    finding = (
        f"{share:.0%} of them are {side} than the model predicts, and the median is {ratio:.3g} "
        "times its prediction."
    )
    return Miscoding(finding, 1 / factor)
