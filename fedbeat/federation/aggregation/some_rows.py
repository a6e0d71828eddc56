"""A reply's tensor that is zero but for some rows, as a bag of words' gradient is.

Only those rows travel and are added, with their numbers under a second name. A secure sum fills in
the zeros, since the numbers would tell a client's words.
"""

import torch
from torch import Tensor

from fedbeat.federation.message import Tensors

ROWS = "/(rows)"


def some_rows(name: str, rows: Tensor, values: Tensor) -> dict[str, Tensor]:
    return {name: values, name + ROWS: rows.int()}


def as_if_whole(tensors: Tensors, like: Tensors) -> Tensors:
    """With each sound tensor of some rows replaced by the one that it stands for in `like`."""
    whole = dict(tensors)
    for name in (each.removesuffix(ROWS) for each in tensors if each.endswith(ROWS)):
        rows, values, full = tensors[name + ROWS], tensors.get(name), like.get(name)
        if values is not None and full is not None and _fit(rows, values, full):
            whole[name] = full
            del whole[name + ROWS]
    return whole


def add_onto(totals: Tensors, tensors: Tensors) -> None:
    """In place."""
    for name, total in totals.items():
        if (rows := tensors.get(name + ROWS)) is None:
            total.add_(tensors[name])
        else:
            total.index_add_(0, rows, tensors[name])


def filled(tensors: Tensors, like: Tensors) -> Tensors:
    """With the rows that were left out, as zeros."""
    zeros = {
        name: torch.zeros(each.shape, dtype=each.dtype)
        for name, each in like.items()
        if name + ROWS in tensors
    }
    add_onto(zeros, tensors)
    return {name: zeros.get(name, tensors[name]) for name in like}


def _fit(rows: Tensor, values: Tensor, full: Tensor) -> bool:
    return (
        (rows.dtype, values.dtype, rows.ndim) == (torch.int32, full.dtype, 1)
        and full.ndim > 0
        and values.shape == (len(rows), *full.shape[1:])
        and bool(((rows >= 0) & (rows < len(full))).all())
    )
