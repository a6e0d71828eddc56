"""Dividing a source's rows into public, private and test rows, and the private among clients."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.options import FederatedData
from fedbeat.data.population import Holdings
from fedbeat.data.row_hashes import RowKeys, content_hashes
from fedbeat.data.rules import Holdout
from fedbeat.data.samples import Samples
from fedbeat.data.simulation.noise import CleanData
from fedbeat.data.simulation.splits import IID, ByField, Pool, SortedUsers, Split, cut_between_users
from fedbeat.data.source import Source, natural_order
from fedbeat.errors import require
from fedbeat.seeding import generator, numpy_generator

log = logging.getLogger(__name__)

# The parts of a client's rows, in the order of the draws that fall into them.
TEST, HOLDOUT, TRAIN = range(3)


def split_source(
    data: FederatedData, source: Source, seed: int, row_keys: RowKeys | None, with_test: bool
) -> list[np.ndarray]:
    """Return the public, private and test rows. Without `row_keys`, the shares are exact."""
    test_share = data.test_share if with_test else 0.0
    has_votes = bool(data.layout.vote_columns)  # An item's votes are neither dropped nor parted.
    has_users = "user" in source.fields and not (data.group_column or has_votes)
    may_leak = source.is_text and test_share > 0 and not (has_users or has_votes)
    rows = np.flatnonzero(source.y >= 0)
    if may_leak if data.drop_duplicates is None else data.drop_duplicates:
        rows = _drop_duplicates(source, rows, row_keys)
    cuts = np.array([data.public_share, 1]) * (1 - test_share)
    if has_users:
        parts = cut_between_users(rows, source.column("user"), cuts)
    elif row_keys:
        part_of_row = np.searchsorted(cuts, row_keys.draws("carve")[rows], "right")
        parts = [rows[part_of_row == part] for part in range(3)]
    else:
        shuffled = numpy_generator(seed, "carve").permutation(rows)
        parts = np.split(shuffled, np.round(cuts * len(rows)).astype(int))
    return [np.sort(part) for part in parts]


def assign_to_clients(
    data: FederatedData, source: Source, rows: np.ndarray, groups: np.ndarray | None, seed: int
) -> dict[str, Tensor]:
    """Return each client's rows in the source's order, in which its own file would hold them.

    Args:
        groups: A hash of each row's group, if clients that are drawn by chance get whole groups.
    """
    pool = Pool(source, rows, data.clients, data.samples_per_client, numpy_generator(seed, "split"))
    split = data.split or _default_split(source)
    is_random = data.split is None and split == IID() and not data.samples_per_client
    if is_random and groups is not None:
        shares = _share_whole_groups(pool, groups)
    else:
        shares = split.share(pool)
    names = sorted(shares, key=natural_order)
    return {name: torch.from_numpy(np.sort(shares[name])) for name in names}


def split_clients(
    rule: Holdout, clean: CleanData, noisy: Tensor, row_keys: RowKeys | None
) -> dict[str, Holdings]:
    """Split each client's rows into training, held-out and test rows. At least one trains."""
    splits = (
        _split_by_key(rule, clean.shares, row_keys) if row_keys else _split_at_random(rule, clean)
    )
    clients = {}
    for name, parts in splits.items():
        test, holdout, train = (part[noisy[part] >= 0].sort().values for part in parts)
        require(len(train), f"The corrections drop every training sample of client {name}.")
        clients[name] = Holdings(
            train=Samples(clean.inputs, train, (noisy[train],)),
            holdout=Samples(clean.inputs, holdout, (noisy[holdout],)),
            test=Samples(clean.inputs, test, (clean.labels[test],)),
        )
    return clients


def draw_folds(source: Source, seed: int, row_keys: RowKeys | None) -> Tensor:
    """Return a number in [0, 1) for each row, [N], from which its cross-validation fold follows."""
    draws = (
        row_keys.draws("fold") if row_keys else numpy_generator(seed, "fold").random(len(source))
    )
    return torch.from_numpy(draws)


def _split_by_key(
    rule: Holdout, shares: Mapping[str, Tensor], row_keys: RowKeys
) -> dict[str, list[Tensor]]:
    """Return each client's test, held-out and training rows, by the hashes of their keys."""
    draws = row_keys.draws("holdout")
    parts = np.searchsorted(np.cumsum([rule.test_share, rule.share]), draws, "right")
    # If a client has drawn nothing to test on, or to train on, its nearest key moves to that part.
    # The key moves at all other clients too.
    required = [(TEST, np.argmin)] if rule.test_share > 0 else []
    for part, find_nearest in [*required, (TRAIN, np.argmax)]:
        client_rows = (rows.numpy() for rows in shares.values())
        lacking = [rows for rows in client_rows if len(rows) and part not in parts[rows]]
        moved_keys = [row_keys.keys[rows[find_nearest(draws[rows])]] for rows in lacking]
        parts[np.isin(row_keys.keys, moved_keys)] = part
    part_of_row = torch.from_numpy(parts)
    return {
        client: [rows[part_of_row[rows] == part] for part in (TEST, HOLDOUT, TRAIN)]
        for client, rows in shares.items()
    }


def _split_at_random(rule: Holdout, clean: CleanData) -> dict[str, list[Tensor]]:
    """Return each client's test, held-out and training rows, in exact shares."""
    splits = {}
    for name, rows in clean.shares.items():
        num_test = min(int(np.ceil(rule.test_share * len(rows) - 1e-9)), len(rows) - 1)
        num_holdout = min(round(rule.share * len(rows)), len(rows) - num_test - 1)
        order = torch.randperm(len(rows), generator=generator(clean.seed, "holdout", name))
        splits[name] = list(rows[order].tensor_split([num_test, num_test + num_holdout]))
    return splits


def _drop_duplicates(source: Source, rows: np.ndarray, row_keys: RowKeys | None) -> np.ndarray:
    contents: Sequence[object] | np.ndarray
    if source.is_text:
        contents = [text.strip() for text in source.texts]
    else:
        contents = row_keys.contents if row_keys else content_hashes(source)
    first_rows = {contents[row]: row for row in rows[::-1]}
    if len(first_rows) < len(rows):
        noun = "texts" if source.is_text else "samples"
        log.info("Dropped %d repeated %s from %s.", len(rows) - len(first_rows), noun, source.name)
    return np.sort(list(first_rows.values()))


def _share_whole_groups(pool: Pool, groups: np.ndarray) -> dict[str, np.ndarray]:
    """Give each group to a client by chance. With fewer groups than clients, some get none."""
    codes = np.unique(groups[pool.rows], return_inverse=True)[1]
    clients = (pool.random.permutation(codes.max() + 1) % pool.clients)[codes]
    return {str(client): pool.rows[clients == client] for client in np.unique(clients)}


def _default_split(source: Source) -> Split:
    if "client" in source.fields:
        return ByField()
    return SortedUsers() if "user" in source.fields else IID()
