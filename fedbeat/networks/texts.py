"""Networks for token ids, [N, L], padded on the right with 0. Padding changes no prediction."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedbeat.errors import require
from fedbeat.networks.glove import WordId, read_glove
from fedbeat.networks.mlp import MLP


class WordEmbedding(nn.Embedding):
    """An embedding that may start from GloVe.

    The file is read by `use_vocabulary`, when training starts, so a checkpoint loads without it.
    """

    def __init__(self, vocabulary_size: int, width: int, glove: bool | str) -> None:
        super().__init__(vocabulary_size, width, padding_idx=0)
        self.glove = glove
        self.weight.data.mul_(0.1)

    def use_vocabulary(self, word_id: WordId, shared_glove: str | None) -> None:
        if self.glove:
            path = shared_glove if self.glove is True else self.glove
            require(path, "The network starts from GloVe. Give the file with --data.text.glove.")
            ids, vectors = read_glove(Path(str(path)).expanduser(), self.embedding_dim, word_id)
            self.weight.data[ids] = vectors


class TextMLP(nn.Module):
    """The mean of the word vectors, then dense layers.

    Args:
        vocabulary_size: It is taken from the data.
        num_classes: It is taken from the data.
        embedding_size: The width of a word vector.
        glove: Start from GloVe vectors of that width: true for `--data.text.glove`, or a path.
        hidden: The width of each hidden layer.
        dropout: On the mean vector, and after each hidden layer.
    """

    def __init__(
        self,
        vocabulary_size: int,
        num_classes: int,
        embedding_size: int = 25,
        glove: bool | str = False,
        hidden: Sequence[int] = (64,),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.embedding = WordEmbedding(vocabulary_size, embedding_size, glove)
        self.dropout = nn.Dropout(dropout)
        self.dense = MLP([embedding_size], num_classes, hidden, dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        total = (self.embedding(tokens) * (tokens > 0)[..., None]).sum(1)
        return self.dense(self.dropout(total / _lengths(tokens)[:, None]))


class TextLSTM(nn.Module):
    """An LSTM over the word vectors, whose state after the last word gives the logits.

    Args:
        vocabulary_size: It is taken from the data.
        num_classes: It is taken from the data.
        embedding_size: The width of a word vector.
        glove: Start from GloVe vectors of that width: true for `--data.text.glove`, or a path.
        hidden: The width of the LSTM's state.
        dropout: On the word vectors, and on the last state.
        recurrent_dropout: On the state that is fed back, with one mask for a whole text.
        conv_channels: Put a convolution over three words, of this width, before the LSTM.
        bidirectional: Add a second LSTM that reads backwards.
    """

    def __init__(
        self,
        vocabulary_size: int,
        num_classes: int,
        embedding_size: int = 25,
        glove: bool | str = False,
        hidden: int = 64,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        conv_channels: int = 0,
        bidirectional: bool = False,
    ) -> None:
        super().__init__()
        self.embedding = WordEmbedding(vocabulary_size, embedding_size, glove)
        self.dropout = nn.Dropout(dropout)
        self.recurrent_dropout = recurrent_dropout
        self.conv = (
            nn.Conv1d(embedding_size, conv_channels, 3, padding=1) if conv_channels else None
        )
        self.directions = nn.ModuleList(
            nn.LSTM(conv_channels or embedding_size, hidden, batch_first=True)
            for _ in range(1 + bidirectional)
        )
        self.head = nn.Linear(hidden * len(self.directions), num_classes)

    def forward(self, tokens: Tensor) -> Tensor:
        words = self.dropout(self.embedding(tokens)) * (tokens > 0)[..., None]
        if self.conv is not None:
            words = self.conv(words.transpose(1, 2)).relu().transpose(1, 2)
        texts = torch.arange(len(tokens), device=tokens.device)
        last = _lengths(tokens) - 1
        states = [self._run_lstm(self.directions[0], words)[texts, last]]
        if len(self.directions) == 2:
            backwards = last[:, None] - torch.arange(tokens.shape[1], device=tokens.device)
            reversed_words = words[texts[:, None], backwards.clamp(min=0)]
            states.append(self._run_lstm(self.directions[1], reversed_words)[texts, last])
        return self.head(self.dropout(torch.cat(states, 1)))

    def _run_lstm(self, lstm: nn.Module, words: Tensor) -> Tensor:
        """Return the LSTM's state after each word, [N, L, hidden]."""
        if not (self.training and self.recurrent_dropout):
            return lstm(words)[0]
        # nn.LSTM's own dropout acts between layers, so the steps are taken one by one.
        input_weight, state_weight, input_bias, state_bias = lstm.parameters()
        state = cell = words.new_zeros(len(words), state_weight.shape[1])
        mask = functional.dropout(torch.ones_like(state), self.recurrent_dropout)
        states = []
        for word in functional.linear(words, input_weight, input_bias + state_bias).unbind(1):
            gates = word + (state * mask) @ state_weight.T
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            state = output_gate.sigmoid() * cell.tanh()
            states.append(state)
        return torch.stack(states, 1)


class TextBag(nn.Module):
    """A linear model on a bag of words and of hashed word pairs, in the manner of fastText.

    Args:
        vocabulary_size: It is taken from the data.
        num_classes: It is taken from the data.
        embedding_size: The width of a word's or a pair's vector. With null, the vectors are
            the logits themselves, and this is logistic regression.
        pairs: The number of vectors that pairs are hashed into. 0 leaves pairs out.
        dropout: The share of words and pairs that is dropped in training.
    """

    def __init__(
        self,
        vocabulary_size: int,
        num_classes: int,
        embedding_size: int | None = 8,
        pairs: int = 131_072,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.vocabulary_size, self.pairs = vocabulary_size, pairs
        width = embedding_size or num_classes
        # Zero, so that a word or a pair that was never seen adds nothing.
        self.vectors = nn.Parameter(torch.zeros(vocabulary_size + pairs, width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, num_classes) if embedding_size else nn.Identity()

    def forward(self, tokens: Tensor) -> Tensor:
        if torch.compiler.is_exporting() or tokens.device.type != "cpu":
            return self._forward_padded(tokens)
        texts, positions = tokens.nonzero(as_tuple=True)
        ids = tokens[texts, positions]
        if self.pairs:
            previous = functional.pad(tokens, (1, 0))[texts, positions]  # The first word follows 0.
            ids = torch.cat([ids, self._pair_ids(previous, ids)])
            texts = texts.repeat(2)
        weights = self.dropout(_lengths(tokens).float().rsqrt()[texts])
        terms = self.vectors.index_select(0, ids) * weights[:, None]
        return self.head(self.bias.expand(len(tokens), -1).index_add(0, texts, terms))

    def _forward_padded(self, tokens: Tensor) -> Tensor:
        """Return the same logits through fixed shapes, which an export needs and a GPU prefers."""
        ids = tokens
        if self.pairs:
            pairs = self._pair_ids(functional.pad(tokens, (1, 0))[:, :-1], tokens)
            ids = torch.cat([tokens, pairs * (tokens > 0)], 1)
        weights = self.dropout((ids > 0).float())
        total = (functional.embedding(ids, self.vectors) * weights[..., None]).sum(1)
        return self.head(self.bias + total * _lengths(tokens).float().rsqrt()[:, None])

    def _pair_ids(self, previous: Tensor, word: Tensor) -> Tensor:
        hashed = (previous * 1_000_003 + word) * 40_499 % 2_147_483_647
        return self.vocabulary_size + hashed % self.pairs


class TextLinear(nn.Module):
    """The network that `Auto` hands over for texts: logistic regression on TF-IDF vectors.

    Args:
        vocabulary_size: It is taken from the data.
        num_classes: It is taken from the data.
        terms: The number of token ids that the model uses.
    """

    places: Tensor
    idf: Tensor

    def __init__(self, vocabulary_size: int, num_classes: int, terms: int = 0) -> None:
        super().__init__()
        # Each id's row in `idf` and `vectors`. All unused ids share row 0.
        self.register_buffer("places", torch.zeros(vocabulary_size, dtype=torch.int32))
        self.register_buffer("idf", torch.zeros(1 + terms))
        self.vectors = nn.Parameter(torch.zeros(1 + terms, num_classes))
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def forward(self, tokens: Tensor) -> Tensor:
        places = self.places[tokens].long()
        weights = functional.normalize(self.idf[places], dim=1)
        return self.bias + (functional.embedding(places, self.vectors) * weights[..., None]).sum(1)


def _lengths(tokens: Tensor) -> Tensor:
    return (tokens > 0).sum(1).clamp(min=1)
