"""The small-count rule: what fewer than ten rows or groups hold stays with the clients.

A group, such as a patient's visits, counts once however many rows it has.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedbeat.data.inputs.batches import PADDING
from fedbeat.data.samples import Samples

MIN_COUNT = 10
TEXT_BATCH_SIZE = 4096

# Puts a question to all clients, and returns the sum of their answers, which are nested dicts of
# counts. A question has a `task`, which names a function in `questions.py`, and its arguments.
Ask = Callable[[Mapping[str, Any]], Mapping[str, Any]]


def count_holders(values: np.ndarray, groups: np.ndarray | None) -> dict[int, int]:
    """Count the rows, or the groups, that hold each of these whole numbers.

    Args:
        values: [N].
        groups: Int64 [N]: the hash of each row's group. With None, each row is a group.
    """
    if groups is not None and len(values):
        # One sort of (value, group) packed into 63 bits is many times as fast as `np.lexsort`.
        least = int(values.min())
        group_bits = 63 - (int(values.max()) - least).bit_length()
        pairs = (values.astype(np.int64) - least) << group_bits | groups & (2**group_bits - 1)
        pairs.sort()
        values = (pairs[np.diff(pairs, prepend=-1) != 0] >> group_bits) + least
    if len(values) and (least := int(values.min())) + len(values) > int(values.max()):
        counts = np.bincount(values.astype(np.int64, copy=False) - least)  # Faster than sorting.
        held = np.flatnonzero(counts)
        return dict(zip((held + least).tolist(), counts[held].tolist(), strict=True))
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def count_token_holders(texts: Samples, groups: np.ndarray | None) -> dict[int, int]:
    """Count the texts, or the groups, that hold each token id. `groups` is [texts]."""
    ids, lengths = [np.empty(0, np.int32)], [np.empty(0, int)]
    for batch, *_ in texts.batches(TEXT_BATCH_SIZE):
        tokens = np.sort(batch.int().numpy())
        is_new = np.diff(tokens, prepend=PADDING) > 0
        ids.append(tokens[is_new])
        lengths.append(is_new.sum(1))
    owners = None if groups is None else groups.repeat(np.concatenate(lengths))
    return count_holders(np.concatenate(ids), owners)


def is_small(count: int) -> bool:
    """Return whether this many rows are few enough to be singled out. Zero rows are not."""
    return 0 < count < MIN_COUNT
