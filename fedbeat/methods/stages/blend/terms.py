"""Texts as sparse vectors: the terms that the clients share, weighed by their rarity."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from fedbeat.data.inputs.batches import PADDING
from fedbeat.federation.message import Tensors

LEAST_TEXTS, MOST_TERMS = 2, 100_000
# The length of a text's vector. It lets texts and tables share one ladder of penalties.
LENGTH = 8.0


def chosen_terms(counts: Tensor, texts: int, most: int) -> tuple[Tensors, Tensor]:
    """The commonest terms' `ids` and `idf`, and roughly the sum of each one's squared values.

    `counts` holds the number of texts that each id occurs in.
    """
    enough = int((counts >= LEAST_TEXTS).sum())
    commonest = counts.argsort(descending=True, stable=True)
    ids = commonest[: max(1, min(enough, most, MOST_TERMS))].sort().values
    idf = ((1 + texts) / (1 + counts[ids])).log() + 1
    squares = counts[ids] * idf.square()
    return {"ids": ids.int(), "idf": idf}, squares * (texts * LENGTH**2 / squares.sum())


def network_weights(terms: Tensors, weights: Tensor, vocabulary_size: int) -> dict[str, Tensor]:
    """Those of `TextLinear`, from the linear model's, [1 + terms, C], with the bias first."""
    places = torch.zeros(vocabulary_size, dtype=torch.int32)
    places[terms["ids"].cpu()] = torch.arange(1, len(weights), dtype=torch.int32)
    return {
        "places": places,
        "idf": nn.functional.pad(terms["idf"].cpu(), (1, 0)),
        "vectors": nn.functional.pad(LENGTH * weights[1:], (0, 0, 1, 0)),
        "bias": weights[0].clone(),
    }


@dataclass(frozen=True)
class _Sparse:
    """A matrix by rows: each entry's column and value, and where each row starts among them."""

    columns: Tensor
    values: Tensor
    starts: Tensor

    @classmethod
    def of(cls, counts: Tensor, columns: Tensor, values: Tensor) -> "_Sparse":
        return cls(columns.int(), values, (counts.cumsum(0) - counts).int())

    def times(self, dense: Tensor) -> Tensor:
        return nn.functional.embedding_bag(
            self.columns, dense, self.starts, mode="sum", per_sample_weights=self.values
        )


@dataclass(frozen=True)
class Bags:
    """The matrix of texts by terms, and the rows of its transpose for the terms that are `used`."""

    by_text: _Sparse
    by_term: _Sparse
    used: Tensor

    @classmethod
    def of(cls, tokens: Tensor, terms: Tensors) -> "Bags":
        ids, idf = terms["ids"].cpu().long(), terms["idf"].cpu()
        texts, positions = (tokens != PADDING).nonzero(as_tuple=True)
        own = tokens[texts, positions]
        places = torch.searchsorted(ids, own).clamp(max=len(ids) - 1)
        texts, places = (each[ids[places] == own] for each in (texts, places))
        squares = torch.zeros(len(tokens)).index_add_(0, texts, idf[places].square())
        values = (LENGTH * idf[places] * squares.rsqrt()[texts]).nan_to_num(0, 0, 0)
        order, (used, counts) = places.argsort(stable=True), places.unique(return_counts=True)
        by_text = _Sparse.of(texts.bincount(minlength=len(tokens)), places, values)
        return cls(by_text, _Sparse.of(counts, texts[order], values[order]), used)

    @cached_property
    def squared_lengths(self) -> Tensor:
        rows = self.by_text
        squares = _Sparse(torch.zeros_like(rows.columns), rows.values.square(), rows.starts)
        return squares.times(torch.ones(1, 1))[:, 0]

    def times(self, weights: Tensor) -> Tensor:
        return self.by_text.times(weights)

    @cached_property
    def rows(self) -> Tensor:
        """Those of the linear model's weights that the texts touch, with the bias."""
        return nn.functional.pad(self.used + 1, (1, 0)).int()

    def gradient(self, errors: Tensor) -> Tensor:
        """For the terms that are used."""
        return self.by_term.times(errors.T.contiguous())

    def add_gradient(self, errors: Tensor, onto: Tensor) -> None:
        onto.index_add_(0, self.used, self.gradient(errors))
