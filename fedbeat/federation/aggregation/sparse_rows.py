"""Row-sparse tensors, which are zero outside a few rows, as the gradient of a bag of words is.

Only those rows travel, under the tensor's name, and their int32 indices under `name + ROWS`. For
the rest of the round, the client is then sent only those rows of any tensor of that name. A secure
sum fills in the zeros, since the indices would reveal a client's words.
"""

import torch
from torch import Tensor

from fedbeat.federation.message import ROWS, Message, Tensors


def sparse_rows(name: str, rows: Tensor, values: Tensor) -> dict[str, Tensor]:
    """Return a row-sparse tensor for a message, from indices [k] and values [k, ...]."""
    return {name: values, name + ROWS: rows.int()}


def select_rows(name: str, rows: Tensor, dense: Tensor) -> dict[str, Tensor]:
    """Return these rows of a dense tensor, as a row-sparse tensor."""
    values = dense if _is_every_row(rows, dense) else dense.index_select(0, rows)
    return sparse_rows(name, rows, values)


def row_indices(tensors: Tensors) -> dict[str, Tensor]:
    """Return the indices of each row-sparse tensor, by its name."""
    return {name.removesuffix(ROWS): rows for name, rows in tensors.items() if name.endswith(ROWS)}


def restrict_to_rows(message: Message, rows: Tensors) -> Message:
    """Return the message with each tensor that `rows` names cut down to those rows."""
    tensors = dict(message.tensors)
    for name in rows.keys() & tensors.keys():
        tensors |= select_rows(name, rows[name], tensors[name].cpu())
    return Message(tensors, message.scalars)


def substitute_dense(tensors: Tensors, like: Tensors) -> Tensors:
    """Replace each valid row-sparse tensor by its namesake in `like`, so that shapes compare."""
    result = dict(tensors)
    for name, rows in row_indices(tensors).items():
        if name in tensors and name in like and _are_valid_rows(rows, tensors[name], like[name]):
            result[name] = like[name]
            del result[name + ROWS]
    return result


def add_in_place(totals: Tensors, tensors: Tensors) -> None:
    """Add dense or row-sparse tensors to the dense totals of the same names."""
    for name, total in totals.items():
        rows = tensors.get(name + ROWS)
        if rows is None or _is_every_row(rows, total):
            total.add_(tensors[name])
        else:  # This is several times quicker than `index_add_` where rows are short.
            total.index_copy_(0, rows.long(), total.index_select(0, rows).add_(tensors[name]))


def densify(tensors: Tensors, like: Tensors) -> Tensors:
    """Return the tensors that `like` names, with zeros in the rows that were left out."""
    dense = {
        name: torch.zeros(template.shape, dtype=template.dtype)
        for name, template in like.items()
        if name + ROWS in tensors
    }
    add_in_place(dense, tensors)
    return {name: dense.get(name, tensors[name]) for name in like}


def densify_to_last_row(tensors: Tensors, name: str) -> Tensor:
    """Return the named tensor in dense form. If it was row-sparse, it ends at its last row."""
    values, rows = tensors[name], tensors.get(name + ROWS)
    if rows is None or _is_every_row(rows, values):
        return values
    dense = values.new_zeros(int(rows.max()) + 1, *values.shape[1:])
    return dense.index_copy_(0, rows.long(), values)


def unbatched_nbytes(message: Message, num_clients: int, num_rows: int) -> int:
    """Return the bytes of one such message per client, if those have `num_rows` rows in all."""
    tensors = message.tensors
    sparse = [tensors[name + suffix] for name in row_indices(tensors) for suffix in ("", ROWS)]
    dense_bytes = message.nbytes - sum(tensor.nbytes for tensor in sparse)
    bytes_per_row = sum(tensor[:1].nbytes for tensor in sparse)
    return num_clients * dense_bytes + num_rows * bytes_per_row


def _is_every_row(rows: Tensor, dense: Tensor) -> bool:
    """Return whether the indices are 0, 1, 2 and so on, as a batch of clients' often are."""
    return len(rows) == len(dense) and rows.cpu().equal(torch.arange(len(rows), dtype=rows.dtype))


def _are_valid_rows(rows: Tensor, values: Tensor, dense: Tensor) -> bool:
    return (
        (rows.dtype, values.dtype, rows.ndim) == (torch.int32, dense.dtype, 1)
        and dense.ndim > 0
        and values.shape == (len(rows), *dense.shape[1:])
        and bool(((rows >= 0) & (rows < len(dense))).all())
    )
