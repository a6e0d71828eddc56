"""Texts as sparse vectors: the terms that the clients share, weighed by their rarity."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from fedbeat.blueprint import Blueprint
from fedbeat.data.description.small_counts import MIN_COUNT
from fedbeat.data.inputs.batches import PADDING
from fedbeat.federation.message import Tensors
from fedbeat.learners.exact import UNIT, in_units
from fedbeat.networks.texts import TextLinear
from fedbeat.notices import Serious

log = logging.getLogger(__name__)

MAX_TERMS = 100_000
# The length of a text's vector. It lets texts and tables share one ladder of penalties.
LENGTH = 8.0
# What the entries of a text's vector are rounded to.
VALUE_UNIT = 2.0**-8


def choose_terms(counts: Tensor, texts: int, max_terms: int) -> tuple[Tensors, Tensor]:
    """Return the commonest terms' `ids` and `idf`, and roughly each one's sum of squared values.

    `counts` holds the number of texts, or of their groups, that each id occurs in. A term that
    fewer than ten hold stays out of the model.
    """
    counts = counts.where(counts >= MIN_COUNT, 0)
    if not (enough := int(counts.count_nonzero())):  # The one term is then the padding.
        log.warning(
            Serious("No word is in %d training texts, so the model can only guess."), MIN_COUNT
        )
    commonest = counts.argsort(descending=True, stable=True)
    ids = commonest[: max(1, min(enough, max_terms, MAX_TERMS))].sort().values
    idf = ((1 + texts) / (1 + counts[ids])).log() + 1
    squares = counts[ids] * idf.square()
    squares *= texts * LENGTH**2 / squares.sum().clamp(min=1)
    return {"ids": ids.int(), "idf": idf}, squares


def text_network(table: Tensor, terms: Tensors, vocabulary_size: int) -> tuple[Blueprint, Tensors]:
    """Return the network with the linear model's weights, [1 + terms, C], with the bias first."""
    places = torch.zeros(vocabulary_size, dtype=torch.int32)
    places[terms["ids"].cpu()] = torch.arange(1, len(table), dtype=torch.int32)
    sizes = {"vocabulary_size": vocabulary_size, "num_classes": table.shape[1]}
    return Blueprint(TextLinear, **sizes, terms=len(table) - 1), {
        "places": places,
        "idf": nn.functional.pad(terms["idf"].cpu(), (1, 0)),
        "vectors": nn.functional.pad(LENGTH * table[1:], (0, 0, 1, 0)),
        "bias": table[0].clone(),
    }


@dataclass(frozen=True)
class Bags:
    """A sparse matrix of texts by terms. Its first column, for the bias, is empty.

    Args:
        by_text: The matrix, in float32.
        by_term: Its transpose in float64, where its products with rounded errors add up exactly.
        used_apart: The number of terms that each of its pieces has.
    """

    by_text: csr_array
    by_term: csr_array
    used_apart: list[int]

    @classmethod
    def of(cls, pieces: Sequence[Tensor], terms: Tensors) -> "Bags":
        """Build the matrix from padded token ids, [texts, length] in each piece."""
        ids, idf = terms["ids"].cpu().long(), terms["idf"].cpu()
        # Each id's column, or 0 for none. The last entry stands for all higher ids.
        places = torch.zeros(int(ids.max()) + 2, dtype=torch.int32)
        places[ids] = torch.arange(1, len(ids) + 1, dtype=torch.int32)
        places[PADDING] = 0
        padded = [places.numpy().take(tokens.numpy(), mode="clip") for tokens in pieces]
        by_piece = [torch.from_numpy(piece[piece > 0]) for piece in padded]
        counts = torch.cat([torch.from_numpy((piece > 0).sum(1)) for piece in padded])
        columns, texts = torch.cat(by_piece), torch.repeat_interleave(counts)
        values = idf.index_select(0, columns - 1)
        lengths = torch.zeros(len(counts)).index_add_(0, texts, values.square()).sqrt()
        values = (LENGTH * values / lengths.index_select(0, texts)).nan_to_num(0, 0, 0)
        values = in_units(values, VALUE_UNIT) * VALUE_UNIT
        starts = nn.functional.pad(counts.cumsum(0), (1, 0)).int()
        parts = values.numpy(), columns.numpy(), starts.numpy()
        by_text = csr_array(parts, (len(counts), 1 + len(ids)))
        used = [int(piece.bincount().count_nonzero()) for piece in by_piece]
        return cls(by_text, by_text.T.tocsr().astype(float), used)

    def __len__(self) -> int:
        return self.by_text.shape[0]

    @property
    def is_used(self) -> Tensor:
        """For each column, whether any text has it."""
        return torch.from_numpy(self.by_term.indptr).diff() > 0

    @cached_property
    def squared_lengths(self) -> Tensor:
        return torch.from_numpy(self.by_term.power(2).sum(0)).float()

    def times(self, weights: Tensor) -> Tensor:
        """Return the scores, [N, M], of M models, [1 + terms, M] with the bias first."""
        arrays = self.by_text.indices, self.by_text.indptr[:-1], self.by_text.data
        columns, starts, values = map(torch.from_numpy, arrays)
        return weights[0] + nn.functional.embedding_bag(
            columns, weights, starts, mode="sum", per_sample_weights=values
        )

    def gradient(self, errors: Tensor) -> Tensor:
        """Return the gradient by the weights, [1 + terms, M], from that by the scores, [M, N]."""
        by_text = errors.T.to(torch.float64, memory_format=torch.contiguous_format)
        gradient = torch.from_numpy(self.by_term @ by_text.numpy())
        gradient[0] = by_text.sum(0)
        return gradient

    def gradient_in_units(self, errors: Tensor) -> Tensor:
        """Return `gradient` in whole units, as int64."""
        return self.gradient(in_units(errors, UNIT / VALUE_UNIT) / VALUE_UNIT).long()
