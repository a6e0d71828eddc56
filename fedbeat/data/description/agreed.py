"""What everyone knows about the data. Classes, shapes and scaling come from here alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fedbeat.data.edition import EDITION
from fedbeat.data.inputs.batches import PADDING, Kind
from fedbeat.data.inputs.feature_cache import Encoder
from fedbeat.data.inputs.tabular import Column
from fedbeat.data.inputs.text import UNKNOWN, Text, Tokenizer
from fedbeat.data.inputs.transfer import moved
from fedbeat.data.readers.layout import Layout
from fedbeat.data.samples import Samples
from fedbeat.encoders import located

# Within about so many spreads of its centre, a table's number reaches the network as it is.
LINEAR_RANGE = 2.0


@dataclass(frozen=True)
class Description:
    """The clients' own accounts of their data, put together.

    Args:
        kind: `image`, `vector` or `text`.
        shape: One input as a network sees it.
        classes: The names of the clients' classes.
        sizes: Each client's number of training samples, by name.
        held_out: The number of samples that all clients hold out together.
        client_tests: Whether clients have test samples of their own.
        has_truth: Whether this is a simulation that knows the true labels.
        mean: The mean of each channel or feature, unscaled. For a table's numbers, the median.
        deviation: Their standard deviation or, for a table, a like measure from quantiles.
        public_size: The number of public samples.
        public_labelled: Whether they have labels.
        public_classes: Classes that only the public data has. Their outputs follow the others.
        tokenizer: For text.
        has_bytes: Whether the inputs are images from 0 to 255, as uint8.
        columns: For a table, its features, in the order of their slots.
        encoder: The pretrained model, if any. If it is frozen, the inputs are its vectors.
        edition: See `FederatedData`.
        beside_text: The columns of a table that are read with its texts.
        hides_sizes: Whether `sizes` are only equal parts of the total, as in a private run.
        releases: Under differential privacy, the noise and the rate of each release that it took.
        withheld: A table's columns that are no features, since they would single out a few rows.
        common_tokens: Where words are hashed, the ids that ten texts hold. Others are unknown.
    """

    kind: Kind
    shape: Sequence[int]
    classes: Sequence[str]
    sizes: Mapping[str, int]
    held_out: int = 0
    client_tests: bool = False
    has_truth: bool = False
    mean: Sequence[float] = ()
    deviation: Sequence[float] = ()
    public_size: int = 0
    public_labelled: bool = False
    public_classes: Sequence[str] = ()
    tokenizer: Tokenizer | None = None
    has_bytes: bool = False
    columns: Sequence[Column] = ()
    encoder: Encoder | None = None
    edition: int = EDITION
    beside_text: Sequence[Column] = ()
    hides_sizes: bool = False
    releases: Sequence[Sequence[float]] = ()
    withheld: Sequence[str] = ()
    common_tokens: Sequence[int] | None = None

    @classmethod
    def from_plain(cls, content: Mapping[str, Any]) -> "Description":
        parts: dict[str, Any] = {
            key: [Column(**each) for each in content.get(key, ())]
            for key in ("columns", "beside_text")
        }
        if own := content["tokenizer"]:
            words = own["vocabulary"] and tuple(own["vocabulary"])
            parts["tokenizer"] = Tokenizer(
                **{**own, "text": Text(**own["text"]), "vocabulary": words}
            )
        if own := content["encoder"]:
            parts["encoder"] = Encoder(**own)
        return cls(**{"edition": 1, **content, **parts})

    @property
    def has_epsilon(self) -> bool:
        """Whether the run is under differential privacy."""
        return bool(self.releases)

    def with_encoder_at(self, name: str | None) -> "Description":
        """Each party to a real federation has its own copy of the encoder."""
        if self.encoder is None or name is None:
            return self
        name, is_sentence_model = located(name), self.encoder.as_sentence_model
        tokenizer = self.tokenizer and replace(
            self.tokenizer, pretrained=name, as_sentence_model=is_sentence_model
        )
        return replace(self, encoder=replace(self.encoder, name=name), tokenizer=tokenizer)

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def size(self) -> int:
        """The number of all clients' training samples."""
        return sum(self.sizes.values())

    @property
    def scales(self) -> list[tuple[Column, float, float]]:
        """Each of a table's columns, with its centre and its spread."""
        starts = accumulate((column.width for column in self.columns), initial=0)
        mean, deviation = [*self.mean, 0], [*self.deviation, 1]  # The last column may have no slot.
        return [
            (c, c.origin + mean[at], deviation[at])
            for c, at in zip(self.columns, starts, strict=False)
        ]

    @property
    def columns_read(self) -> set[str]:
        """The names of a table's features, with those that are withheld."""
        return {column.name for column in self.columns} | set(self.withheld)

    @property
    def input_names(self) -> list[str]:
        """For a table, what each of a network's inputs stands for."""
        slots = [
            f"{column.name}\0{category}"
            for column in self.columns
            for category in ([""] if column.categories is None else column.categories)
        ]
        return slots + [f"{column.name}\0\0gap" for column in self.columns if column.has_gaps]

    def layout_like(self, layout: Layout) -> Layout:
        """How to read other data so that it has these columns."""
        is_text = self.tokenizer is not None
        return layout.expecting(self.beside_text if is_text else self.columns, is_text)

    def prepare(self, raw: Tensor) -> Tensor:
        """Turn a batch as `Inputs.take` gives it into what a network takes."""
        if self.kind == "text":
            return raw if self.common_tokens is None else moved(self._tokens, raw.device)[raw]
        mean, deviation = moved(self._scaling, raw.device)
        if self.kind == "vector":
            scaled = (raw - mean) / deviation
            return self._for_table(scaled) if self.columns else scaled
        images = raw.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        return (images - mean[:, None, None]).div_(deviation[:, None, None])

    def _for_table(self, scaled: Tensor) -> Tensor:
        """A gap counts as the centre, and is flagged. Far values grow as their logarithm."""
        gaps = scaled.isnan()
        scaled = torch.where(gaps, 0, scaled)
        if self.edition == 1:
            return scaled
        tamed = LINEAR_RANGE * torch.asinh(scaled.clamp(-1e9, 1e9) / LINEAR_RANGE)
        if not len(self._flagged):
            return tamed
        return torch.cat(
            [tamed, gaps.float().index_select(1, moved(self._flagged, gaps.device))], 1
        )

    @cached_property
    def _tokens(self) -> Tensor:
        """For each token id, itself if it is common and else the unknown word's."""
        assert self.tokenizer is not None
        kept = torch.tensor([PADDING, *(self.common_tokens or ())])
        return torch.full((self.tokenizer.size,), UNKNOWN).index_copy(0, kept, kept)

    @cached_property
    def _flagged(self) -> Tensor:
        slots = [column.has_gaps for column in self.columns for _ in range(column.width)]
        return torch.tensor([at for at, has_gaps in enumerate(slots) if has_gaps], dtype=torch.long)

    @cached_property
    def _scaling(self) -> Tensor:
        return torch.tensor([self.mean, self.deviation])


def moments(samples: Samples) -> tuple[list[float], list[float]]:
    """The mean and the variance of each channel or feature. Text has neither."""
    if samples.inputs.kind == "text":
        return [], []
    parts = []
    for raw, *_ in samples.batches(256):
        variance, mean = torch.var_mean(raw.flatten(0, -2).double(), dim=0, correction=0)
        parts.append((len(raw), mean.tolist(), variance.tolist()))
    return pooled_moments(parts)


def pooled_moments(
    parts: Sequence[tuple[int, list[float], list[float]]],
) -> tuple[list[float], list[float]]:
    """The mean and the variance of a whole, from each part's count, mean and variance."""
    counts, means, variances = (
        torch.tensor(column, dtype=torch.float64) for column in zip(*parts, strict=True)
    )
    shares = counts[:, None] / counts.sum().clamp(min=1)
    mean = (shares * means).sum(0)
    return mean.tolist(), (shares * (variances + (means - mean) ** 2)).sum(0).tolist()
