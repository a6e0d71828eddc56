"""Drawing the rows to check: suspects and a random sample at once, with known chances."""

from typing import NamedTuple

import numpy as np

from fedbeat.data.verdicts.checks import Draw

# This share of the budget goes to the suspects, who are twice as many. The rest is spread evenly.
SUSPECT_SHARE = 0.35
# The other rows are cut into bands by their scores, at these shares.
BAND_EDGES = np.array([0, 0.25, 0.5])
MIN_BUDGET_FOR_BANDS = 20
# A client's part of a band is a stratum of its own if it can expect this many draws.
MIN_CLIENT_DRAWS = 5


class Drawn(NamedTuple):
    """A drawn row's position among the candidates, its chance to be drawn, and its stratum."""

    position: int
    chance: float
    draw: Draw


def draw_rows(
    clients: np.ndarray, budget: int, earlier: int, random: np.random.Generator
) -> list[Drawn]:
    """Draw a stratified sample, in an order of which every beginning is such a sample too.

    Args:
        clients: Each candidate's client, [N]. The candidates are sorted, most suspect first.
        earlier: The number of verdicts so far.
    """
    budget = min(budget, len(clients))
    bands, chances = _bands_and_chances(len(clients), budget)
    cells = np.unique(clients, return_inverse=True)[1] * (bands.max() + 1) + bands
    has_own_stratum = np.bincount(cells, chances)[cells] >= MIN_CLIENT_DRAWS
    strata = np.unique(np.where(has_own_stratum, cells, -1 - bands), return_inverse=True)[1]
    by_place = []
    for stratum, count in enumerate(_apportion(np.bincount(strata, chances), budget)):
        members = np.flatnonzero(strata == stratum)
        draw = Draw(earlier, budget, stratum + 1, len(members))
        places = (np.arange(count) + random.random(count)) / count
        for place, index in zip(places, random.choice(members, count, replace=False), strict=True):
            by_place.append((place, int(index), float(count / len(members)), draw))
    return [
        Drawn(position, chance, draw._replace(place=place))
        for place, (_, position, chance, draw) in enumerate(sorted(by_place), 1)
    ]


def _bands_and_chances(rows: int, budget: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each candidate's band, and about what chance it should have, both [N]."""
    if budget < MIN_BUDGET_FOR_BANDS or 2 * budget > rows:
        return np.zeros(rows, int), np.full(rows, budget / rows)
    suspects = round(2 * SUSPECT_SHARE * budget)
    bands = np.searchsorted(suspects + BAND_EDGES * (rows - suspects), np.arange(rows), "right")
    return bands, budget * ((1 - SUSPECT_SHARE) / rows + (bands == 0) * SUSPECT_SHARE / suspects)


def _apportion(expected: np.ndarray, total: int) -> np.ndarray:
    """Round the strata's expected draws to whole numbers of at least 1 that sum to `total`."""
    counts = np.maximum(np.floor(expected + 1e-9), 1).astype(int)
    while counts.sum() > total:
        counts[counts.argmax()] -= 1
    counts[np.argsort(counts - expected, kind="stable")[: total - counts.sum()]] += 1
    return counts
