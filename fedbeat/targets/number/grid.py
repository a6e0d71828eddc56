"""The fixed grids on which clients count a number's errors, so that no single value is sent.

Predictions and residuals are in spreads, and predictions are measured from the centre.
"""

import torch
from torch import Tensor

# The middles of the C cells of the prediction. They lie further apart in the tails.
CELLS = (0.2 * torch.arange(-12, 28, dtype=torch.float64)).sinh()
# The edges of the R bins of a residual. The first and the last bin also hold all beyond them.
RESIDUAL_EDGES = 0.02 * (0.2 * torch.arange(-40, 41, dtype=torch.float64)).sinh()
# A cell borrows the rows of its neighbours: on each side this many, or this share of all rows.
NEIGHBOURS, NEIGHBOUR_SHARE = 100, 0.04


def find_cells(predictions: Tensor) -> Tensor:
    """Return the cell of each prediction, [N]."""
    return torch.bucketize(predictions.double().contiguous(), (CELLS[1:] + CELLS[:-1]) / 2)


def count_by_cell(predictions: Tensor, values: Tensor, upper_edges: Tensor) -> Tensor:
    """Count the rows by their prediction's cell and their value's bin, [C, bins]."""
    bins = torch.bucketize(values.double().contiguous(), upper_edges[:-1])
    places = find_cells(predictions) * len(upper_edges) + bins
    return places.bincount(minlength=len(CELLS) * len(upper_edges)).view(len(CELLS), -1)


def count_residuals(predictions: Tensor, residuals: Tensor) -> Tensor:
    """Count the rows by their prediction's cell and their residual's bin, [C, R]."""
    return count_by_cell(predictions, residuals, RESIDUAL_EDGES[1:])


def pool_neighbours(counts: Tensor) -> Tensor:
    """Give each cell of `counts`, [C, bins], the rows whose predictions rank nearest to its own."""
    sizes = counts.sum(1).double()
    ends, rows = sizes.cumsum(0), float(sizes.sum())
    reach = max(NEIGHBOURS, NEIGHBOUR_SHARE * rows) if rows > 2 * NEIGHBOURS else rows
    middles = (ends - sizes / 2)[:, None]
    overlaps = ends.minimum(middles + reach) - (ends - sizes).maximum(middles - reach)
    shares = (overlaps.clamp(min=0) / sizes.clamp(min=1)).fill_diagonal_(1)
    return shares @ counts.double()


def interpolate_quantile(counts: Tensor, edges: Tensor, share: float) -> Tensor:
    """Return each cell's quantile, [C], from its counts, [C, bins], between `edges`, [bins + 1]."""
    running = counts.cumsum(1)
    wanted = share * running[:, -1:]
    bins = (running < wanted).sum(1, keepdim=True)
    excess = (running.gather(1, bins) - wanted) / counts.gather(1, bins).clamp(min=1e-9)
    return (edges[bins + 1] - excess * edges.diff()[bins])[:, 0]


def interpolate_cells(by_cell: Tensor, predictions: Tensor) -> Tensor:
    """Read values that are given by cell, [C, ...], at the predictions, [N]. ONNX can do this."""
    cells = CELLS.to(predictions)
    progress = ((predictions[:, None] - cells[:-1]) / (cells[1:] - cells[:-1])).clamp(0, 1)
    return by_cell[0] + progress @ (by_cell[1:] - by_cell[:-1])
