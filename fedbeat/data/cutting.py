"""Cutting a source's rows into public, private and test rows, and a client's into its three."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.options import FederatedData
from fedbeat.data.population import Holdings
from fedbeat.data.rules import Holdout
from fedbeat.data.samples import Samples
from fedbeat.data.sides import Sides, content_hashes
from fedbeat.data.simulation.noise import Clean
from fedbeat.data.simulation.splits import IID, ByField, Pool, SortedUsers, Split, cut_between_users
from fedbeat.data.source import Source, natural_order
from fedbeat.errors import require
from fedbeat.seeding import generator, numpy_generator

log = logging.getLogger(__name__)


def carve(
    data: FederatedData, source: Source, seed: int, sides: Sides | None, with_test: bool
) -> list[np.ndarray]:
    """The source's public, private and test rows. Without `sides`, in exact shares."""
    test_share = data.test_share if with_test else 0.0
    has_users = "user" in source.fields and not data.group_column
    may_leak = source.is_text and test_share > 0 and not has_users
    rows = np.flatnonzero(source.y >= 0)
    if may_leak if data.drop_duplicates is None else data.drop_duplicates:
        rows = _without_repeats(source, rows, sides)
    cuts = np.array([data.public_share, 1]) * (1 - test_share)
    if has_users:
        parts = cut_between_users(rows, source.column("user"), cuts)
    elif sides:
        places = np.searchsorted(cuts, sides.draws("carve")[rows], "right")
        parts = [rows[places == each] for each in range(3)]
    else:
        shuffled = numpy_generator(seed, "carve").permutation(rows)
        parts = np.split(shuffled, np.round(cuts * len(rows)).astype(int))
    return [np.sort(part) for part in parts]


def share_out(
    data: FederatedData, source: Source, rows: np.ndarray, groups: np.ndarray | None, seed: int
) -> dict[str, Tensor]:
    """Return each client's rows in the source's order, in which its own file would hold them.

    Args:
        groups: A hash of each row's group, if clients that are drawn by chance get whole groups.
    """
    pool = Pool(source, rows, data.clients, data.samples_per_client, numpy_generator(seed, "split"))
    split = data.split or _default_split(source)
    is_by_chance = data.split is None and split == IID() and not data.samples_per_client
    if is_by_chance and groups is not None:
        shares = _share_whole_groups(pool, groups)
    else:
        shares = split.share(pool)
    names = sorted(shares, key=natural_order)
    return {name: torch.from_numpy(np.sort(shares[name])) for name in names}


def holdings(
    rule: Holdout, clean: Clean, noisy: Tensor, sides: Sides | None
) -> dict[str, Holdings]:
    """Cut each client's rows into three. At least one is left to train on."""
    cuts = _cut_by_key(rule, clean.shares, sides) if sides else _cut_by_chance(rule, clean)
    clients = {}
    for name, parts in cuts.items():
        test, holdout, train = (part[noisy[part] >= 0].sort().values for part in parts)
        require(len(train), f"The corrections drop every training sample of client {name}.")
        clients[name] = Holdings(
            train=Samples(clean.inputs, train, (noisy[train],)),
            holdout=Samples(clean.inputs, holdout, (noisy[holdout],)),
            test=Samples(clean.inputs, test, (clean.labels[test],)),
        )
    return clients


def fold_draws(source: Source, seed: int, sides: Sides | None) -> Tensor:
    draws = sides.draws("fold") if sides else numpy_generator(seed, "fold").random(len(source))
    return torch.from_numpy(draws)


def _cut_by_key(
    rule: Holdout, shares: Mapping[str, Tensor], sides: Sides
) -> dict[str, list[Tensor]]:
    ends = np.cumsum([rule.test_share, rule.share])
    draws = sides.draws("holdout")
    places = np.searchsorted(ends, draws, "right")
    # A client that has drawn nothing to test on, or to train on, gives one key to that. So do all
    # others that hold the key.
    for wanted, pick in [(0, np.argmin)] * (rule.test_share > 0) + [(2, np.argmax)]:
        rows = (each.numpy() for each in shares.values())
        lacking = [own for own in rows if len(own) and wanted not in places[own]]
        places[np.isin(sides.keys, [sides.keys[own[pick(draws[own])]] for own in lacking])] = wanted
    place = torch.from_numpy(places)
    return {name: [own[place[own] == each] for each in range(3)] for name, own in shares.items()}


def _cut_by_chance(rule: Holdout, clean: Clean) -> dict[str, list[Tensor]]:
    cuts = {}
    for name, rows in clean.shares.items():
        tested = min(int(np.ceil(rule.test_share * len(rows) - 1e-9)), len(rows) - 1)
        held = min(round(rule.share * len(rows)), len(rows) - tested - 1)
        order = torch.randperm(len(rows), generator=generator(clean.seed, "holdout", name))
        cuts[name] = list(rows[order].tensor_split([tested, tested + held]))
    return cuts


def _without_repeats(source: Source, rows: np.ndarray, sides: Sides | None) -> np.ndarray:
    contents: Sequence[object] | np.ndarray
    if source.is_text:
        contents = [each.strip() for each in source.texts]
    else:
        contents = sides.contents if sides else content_hashes(source)
    first = {contents[row]: row for row in rows[::-1]}
    if len(first) < len(rows):
        what = "texts" if source.is_text else "samples"
        log.info("Dropped %d repeated %s from %s.", len(rows) - len(first), what, source.name)
    return np.sort(list(first.values()))


def _share_whole_groups(pool: Pool, groups: np.ndarray) -> dict[str, np.ndarray]:
    """Give each group to a client by chance. With fewer groups than clients, some get none."""
    codes = np.unique(groups[pool.rows], return_inverse=True)[1]
    clients = (pool.random.permutation(codes.max() + 1) % pool.clients)[codes]
    return {str(client): pool.rows[clients == client] for client in np.unique(clients)}


def _default_split(source: Source) -> Split:
    if "client" in source.fields:
        return ByField()
    return SortedUsers() if "user" in source.fields else IID()
