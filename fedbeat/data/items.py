"""Finding the rows that are votes on one item, and who cast each vote."""

from dataclasses import dataclass, replace

import numpy as np

from fedbeat.data.inputs.batches import LazyInputs
from fedbeat.data.inputs.tabular import Records
from fedbeat.data.inputs.text import CELL_END
from fedbeat.data.population import Population
from fedbeat.data.row_hashes import content_hashes, group_hashes
from fedbeat.data.source import Source, encode

# An input that the same voters give again and again is a common case.
MAX_ROWS_PER_VOTER = 1.5
MIN_TEXT_BYTES, MIN_IMAGE_EDGES = 50, 32
# A table's row is detailed if chance explains at most this share of the matches of such rows.
MAX_CHANCE_SHARE = 0.01
# If detailed items hold this share of the rows, the file lists votes, and plainer inputs count too.
CROWD_SHARE = 0.25


@dataclass(frozen=True)
class Items:
    """Which item each of M rows votes on, and who voted. Numbers run from 0 without gaps.

    Args:
        items: [M].
        voters: The row's annotator, else the client that the data names for it, [M].
        weights: 1, or less where one voter has repeated a vote, [M].
        annotators: The voter's number for each name in the annotator column.
    """

    items: np.ndarray
    voters: np.ndarray
    weights: np.ndarray
    annotators: dict[str, int]


def find_items(population: Population, rows: np.ndarray, votes: np.ndarray) -> Items | None:
    """Group these rows of the source, [M], into items. Return None if none has several votes."""
    source, roles = population.source, population.rules.roles
    # Clients that were drawn by chance are no voters: one person may have labelled all their rows.
    clients = np.zeros(len(rows), np.int64)
    if population.client_field in source.fields:
        clients = encode(source.column(population.client_field)[rows])[0]
    voters, is_named, annotators = clients, np.zeros(len(rows), bool), {}
    if roles.annotator_column:
        codes, names = encode(source.column(roles.annotator_column)[rows])
        is_named = np.array([bool(name) for name in names])[codes]
        voters = _number(np.where(is_named, codes, len(names) + clients))
        firsts = np.unique(voters, return_index=True)[1]
        annotators = {names[codes[row]]: int(voters[row]) for row in firsts if is_named[row]}
    origins = _number(voters, clients)
    if roles.item_column:
        items = _number(group_hashes(source, roles.item_column)[rows])
    else:
        items = _match_inputs(population, rows, origins, votes)
    if items.max() + 1 == len(rows):
        return None
    # Within a named item, a client's rows may be the votes of several people without names.
    repeats = _number(items, origins)
    weights = np.where(is_named | (not roles.item_column), 1 / np.bincount(repeats)[repeats], 1)
    return Items(items, voters, weights, annotators)


def _match_inputs(
    population: Population, rows: np.ndarray, voters: np.ndarray, votes: np.ndarray
) -> np.ndarray:
    """Number the items, [M]: one for a detailed input that voters share, else one for each row."""
    source, alone = population.source, np.arange(len(rows))
    if not voters.any():
        return alone
    contents = content_hashes(source) if population.contents is None else population.contents
    inputs = _number(contents[rows])
    if source.beside_text:
        inputs = _number(
            inputs, _number(content_hashes(replace(source, x=source.beside_text))[rows])
        )
    _, firsts, sizes = np.unique(inputs, return_index=True, return_counts=True)
    voter_counts = _count_distinct_by(inputs, voters)
    is_common = sizes > MAX_ROWS_PER_VOTER * voter_counts
    is_shared = (voter_counts > 1) & ~is_common
    if not is_shared.any() or sizes[is_common & (voter_counts > 1)].sum() > len(rows) / 2:
        return alone
    is_item = is_shared.copy()
    is_item[is_shared] = _is_detailed(source, rows[firsts], is_shared)
    # Equal rows whose labels never differ are copies, and say nothing about who is reliable.
    if not (_count_distinct_by(inputs, votes)[is_item] > 1).any():
        return alone
    if sizes[is_item].sum() >= CROWD_SHARE * len(rows):
        is_item = is_shared
    return _number(np.where(is_item[inputs], inputs, len(sizes) + alone))


def _is_detailed(source: Source, rows: np.ndarray, is_shared: np.ndarray) -> np.ndarray:
    """Return whether chance cannot explain each shared input. `rows` has each input once."""
    x = source.x
    if source.is_text:
        texts = (text.rpartition(CELL_END)[2] for text in source.texts[rows[is_shared]])
        return np.array([len(" ".join(text.split()).encode()) >= MIN_TEXT_BYTES for text in texts])
    if isinstance(x, Records):
        values = x.values[rows]
    else:
        assert isinstance(x, np.ndarray | LazyInputs)
        fetch = x.fetch if isinstance(x, LazyInputs) else x.__getitem__
        if fetch(0).ndim > 1:
            edges = [np.count_nonzero(np.diff(fetch(row), axis=0)) for row in rows[is_shared]]
            return np.array(edges) >= MIN_IMAGE_EDGES
        values = np.stack([fetch(row) for row in rows])
    is_rare = _chance_of_twin(source, values) <= MAX_CHANCE_SHARE * is_shared.mean()
    is_blank = (np.isnan(values).mean(1) > 0.5) | ~np.nan_to_num(values).any(1)
    return (is_rare & ~is_blank)[is_shared]


def _chance_of_twin(source: Source, values: np.ndarray) -> np.ndarray:
    """Estimate how many rows would equal each of these distinct rows by chance, [N].

    Where whole rows match by chance, halves of rows match far more often. So the columns are dealt
    into two halves, and the odds of a match in one half are multiplied by those in the other.
    """
    count = len(values)
    by_variety = np.argsort([len(np.unique(column)) for column in values[:1000].T], kind="stable")
    chances = np.full(count, float(count))
    for half in (by_variety[::2], by_variety[1::2]):
        halves = _number(content_hashes(replace(source, x=values[:, half])))
        matches = np.bincount(halves)[halves] - 1
        chances *= (matches + matches.mean() + 1 / count) / np.maximum(count - 1 - matches, 1e-9)
    return chances


def _number(first: np.ndarray, second: np.ndarray | None = None) -> np.ndarray:
    """Number the distinct values from 0, or the distinct pairs of two such numberings, [M]."""
    keys = first if second is None else first * (second.max() + 1) + second
    return np.unique(keys, return_inverse=True)[1]


def _count_distinct_by(groups: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return the number of distinct codes, [M], in each of the groups, [M]."""
    return np.bincount(groups[np.unique(_number(groups, codes), return_index=True)[1]])
