"""A reply's tensor that is zero but for some rows, as a bag of words' gradient is.

Only those rows travel and are added, with their numbers under a second name. For the rest of the
round, the client is sent only those rows of any tensor of that name. A secure sum fills in the
zeros, since the numbers would tell a client's words.
"""

import torch
from torch import Tensor

from fedbeat.federation.message import ROWS, Message, Tensors


def some_rows(name: str, rows: Tensor, values: Tensor) -> dict[str, Tensor]:
    return {name: values, name + ROWS: rows.int()}


def rows_of(name: str, rows: Tensor, whole: Tensor) -> dict[str, Tensor]:
    """`some_rows`, taken from a whole tensor."""
    return some_rows(name, rows, whole if _are_all(rows, whole) else whole.index_select(0, rows))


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
        if (rows := tensors.get(name + ROWS)) is None or _are_all(rows, total):
            total.add_(tensors[name])
        else:  # Several times quicker than `index_add_`, where rows are short.
            total.index_copy_(0, rows.long(), total.index_select(0, rows).add_(tensors[name]))


def filled(tensors: Tensors, like: Tensors) -> Tensors:
    """With the rows that were left out, as zeros."""
    zeros = {
        name: torch.zeros(each.shape, dtype=each.dtype)
        for name, each in like.items()
        if name + ROWS in tensors
    }
    add_onto(zeros, tensors)
    return {name: zeros.get(name, tensors[name]) for name in like}


def rows_in(tensors: Tensors) -> dict[str, Tensor]:
    """By name, the numbers of the rows that a tensor of some rows has."""
    return {name.removesuffix(ROWS): each for name, each in tensors.items() if name.endswith(ROWS)}


def cut_to(message: Message, rows: Tensors) -> Message:
    """With only these rows of the tensors that they name."""
    tensors = dict(message.tensors)
    for name in rows.keys() & tensors.keys():
        tensors |= rows_of(name, rows[name], tensors[name].cpu())
    return Message(tensors, message.scalars)


def up_to_last_row(tensors: Tensors, name: str) -> Tensor:
    """A tensor that may have been cut, with its rows back in their places."""
    values, rows = tensors[name], tensors.get(name + ROWS)
    if rows is None or _are_all(rows, values):
        return values
    whole = values.new_zeros(int(rows.max()) + 1, *values.shape[1:])
    return whole.index_copy_(0, rows.long(), values)


def nbytes_apart(message: Message, clients: int, rows: int) -> int:
    """The size of so many messages like this one, whose cut tensors have so many rows in all."""
    tensors = message.tensors
    cut = [tensors[name + end] for name in rows_in(tensors) for end in ("", ROWS)]
    shared = message.nbytes - sum(each.nbytes for each in cut)
    return clients * shared + rows * sum(each[:1].nbytes for each in cut)


def _are_all(rows: Tensor, whole: Tensor) -> bool:
    """As a cohort's often are."""
    return len(rows) == len(whole) and rows.cpu().equal(torch.arange(len(rows), dtype=rows.dtype))


def _fit(rows: Tensor, values: Tensor, full: Tensor) -> bool:
    return (
        (rows.dtype, values.dtype, rows.ndim) == (torch.int32, full.dtype, 1)
        and full.ndim > 0
        and values.shape == (len(rows), *full.shape[1:])
        and bool(((rows >= 0) & (rows < len(full))).all())
    )
