"""What everyone knows about the data. Classes, shapes and scaling come from here alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedbeat.data.inputs.batches import Kind
from fedbeat.data.inputs.feature_cache import Encoder
from fedbeat.data.inputs.tabular import Column
from fedbeat.data.inputs.text import Text, Tokenizer
from fedbeat.data.samples import Samples
from fedbeat.encoders import located
from fedbeat.moving import moved

# Raised when data comes to be read, held out or scored in another way. Stored runs keep theirs.
EDITION = 2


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
        mean: The mean of each channel or feature, unscaled.
        deviation: Their standard deviation.
        public_size: The number of public samples.
        public_labelled: Whether they have labels.
        public_classes: Classes that only the public data has. Their outputs follow the others.
        tokenizer: For text.
        has_bytes: Whether the inputs are images from 0 to 255, as uint8.
        columns: For a table, its features, in the order of their slots.
        encoder: The pretrained model, if any. If it is frozen, the inputs are its vectors.
        edition: See `FederatedData`.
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

    @classmethod
    def from_plain(cls, content: Mapping[str, Any]) -> "Description":
        parts: dict[str, Any] = {"columns": [Column(**each) for each in content["columns"]]}
        if own := content["tokenizer"]:
            words = own["vocabulary"] and tuple(own["vocabulary"])
            parts["tokenizer"] = Tokenizer(Text(**own["text"]), words, own["pretrained"])
        if own := content["encoder"]:
            parts["encoder"] = Encoder(**own)
        return cls(**{"edition": 1, **content, **parts})

    def with_encoder_at(self, name: str | None) -> "Description":
        """Each party to a real federation has its own copy of the encoder."""
        if self.encoder is None or name is None:
            return self
        name = located(name)
        tokenizer = self.tokenizer and replace(self.tokenizer, pretrained=name)
        return replace(self, encoder=replace(self.encoder, name=name), tokenizer=tokenizer)

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    def prepare(self, raw: Tensor) -> Tensor:
        """Turn a batch as `Inputs.take` gives it into what a network takes."""
        if self.kind == "text":
            return raw
        mean, deviation = moved(self._scaling, raw.device)
        if self.kind == "vector":
            scaled = (raw - mean) / deviation
            return torch.where(scaled.isnan(), 0, scaled) if self.columns else scaled
        images = raw.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        return (images - mean[:, None, None]).div_(deviation[:, None, None])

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
