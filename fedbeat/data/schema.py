"""How a row of a file becomes a network's input. It is data, and is stored with the run."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.inputs.batches import PADDING, Kind
from fedbeat.data.inputs.feature_cache import Encoder
from fedbeat.data.inputs.tabular import BOTH_ORDERS, Column, Records
from fedbeat.data.inputs.text import UNKNOWN, Text, Tokenizer
from fedbeat.data.inputs.transfer import to_device
from fedbeat.data.readers.layout import Layout
from fedbeat.data.rules import ReadingRules
from fedbeat.encoders import resolve_model_name
from fedbeat.targets.classes import Classes
from fedbeat.targets.kinds import target_from_plain
from fedbeat.targets.target import Target


@dataclass(frozen=True)
class Schema:
    """Everything that training, `predict`, `audit` and the export must do alike to a row.

    A *slot* is a position in a row's vector: one for a number, and one for each category. A *gap*
    is a missing value.

    Args:
        kind: `image`, `vector` or `text`.
        shape: One input as a network sees it.
        classes: The names of the clients' classes or, where a row has several, of their labels.
        outcome: The kind and the fields of the `target`, unless it is one of the classes.
        outcome_unit: The unit of its values or times, if their cells name one.
        columns: A table's features in the order of their slots, with types, units and categories.
        beside_text: The columns of a table whose cells are put in front of each text.
        withheld: A table's columns that are not used, since they would single out a few rows.
        mean: The mean of each channel or slot, unscaled. For a table's numbers, the median.
        deviation: Their standard deviation or, for a table, a like measure from quantiles.
        linear_range: A table's scaled values pass through r·asinh(x/r), with this as r, which
            shrinks outliers beyond the target's `exact_inputs`. None leaves them as they are.
        has_bytes: Whether the inputs are images from 0 to 255, as uint8.
        tokenizer: Turns texts into token ids.
        common_tokens: Where words are hashed, the ids that occur in at least ten texts.
        encoder: The pretrained model, if any. If it is frozen, the inputs are its vectors.
        rules: The roles of columns, the format of files, and the rule that holds rows out.
    """

    kind: Kind
    shape: Sequence[int]
    classes: Sequence[str]
    _: KW_ONLY
    outcome: Mapping[str, Any] | None = None
    outcome_unit: str | None = None
    columns: Sequence[Column] = ()
    beside_text: Sequence[Column] = ()
    withheld: Sequence[str] = ()
    mean: Sequence[float] = ()
    deviation: Sequence[float] = ()
    linear_range: float | None = 2.0
    has_bytes: bool = False
    tokenizer: Tokenizer | None = None
    common_tokens: Sequence[int] | None = None
    encoder: Encoder | None = None
    rules: ReadingRules = field(default_factory=ReadingRules)

    @classmethod
    def from_plain(cls, content: Mapping[str, Any]) -> Self:
        """Build a schema from dicts and lists, as `data.json` holds it."""
        parts: dict[str, Any] = {
            key: [Column(**column) for column in content.get(key, ())]
            for key in ("columns", "beside_text")
        }
        if tokenizer := content.get("tokenizer"):
            vocabulary = tokenizer["vocabulary"] and tuple(tokenizer["vocabulary"])
            text = Text(**tokenizer["text"])
            parts["tokenizer"] = Tokenizer(**{**tokenizer, "text": text, "vocabulary": vocabulary})
        if encoder := content.get("encoder"):
            parts["encoder"] = Encoder(**encoder)
        if rules := content.get("rules"):
            parts["rules"] = ReadingRules.from_plain(rules)
        return cls(**{**content, **parts})

    def with_encoder_at(self, name: str | None) -> Self:
        """Return a copy that names this party's own copy of the encoder."""
        if self.encoder is None or name is None:
            return self
        name, is_sentence_model = resolve_model_name(name), self.encoder.as_sentence_model
        tokenizer = self.tokenizer and replace(
            self.tokenizer, pretrained=name, as_sentence_model=is_sentence_model
        )
        return replace(self, encoder=replace(self.encoder, name=name), tokenizer=tokenizer)

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def predicts_classes(self) -> bool:
        """Whether each row has one class, and not a number, a time or tags."""
        return self.outcome is None

    @cached_property
    def target(self) -> Target:
        """The kind of outcome that is predicted."""
        return target_from_plain(self.outcome) if self.outcome else Classes(self.num_classes)

    @property
    def raw_shape(self) -> Sequence[int]:
        """The shape of one input before any encoder, and before gaps are flagged."""
        return [len(self.mean)] if self.columns else (self.encoder or self).shape

    @property
    def scales(self) -> list[tuple[Column, float, float]]:
        """Each of a table's columns, with its centre and its spread."""
        first_slots = accumulate((column.width for column in self.columns), initial=0)
        mean, deviation = [*self.mean, 0], [*self.deviation, 1]  # The last column may have no slot.
        return [
            (column, column.origin + mean[slot], deviation[slot])
            for column, slot in zip(self.columns, first_slots, strict=False)
        ]

    @property
    def columns_read(self) -> set[str]:
        """The names of a table's features, with those that are withheld."""
        return {column.name for column in self.columns} | set(self.withheld)

    @property
    def input_names(self) -> list[str]:
        """For a table, a key for each of a network's inputs. No name holds the separator."""
        slots = [
            f"{column.name}\0{category}"
            for column in self.columns
            for category in ([""] if column.categories is None else column.categories)
        ]
        return slots + [f"{column.name}\0\0gap" for column in self.columns if column.has_gaps]

    def layout_like(self, layout: Layout) -> Layout:
        """Return the layout by which other data is read with these columns."""
        is_text = self.tokenizer is not None
        columns = self.beside_text if is_text else self.columns
        if layout.is_new_input and any(column.detail == BOTH_ORDERS for column in columns):
            layout = replace(layout, date_order=None)  # Training's option fits only some files.
        layout = replace(layout, target=self.target.kind, outcome_unit=self.outcome_unit)
        if not self.predicts_classes:
            layout = replace(layout, classes=self.classes)
        return layout.expecting(columns, is_text)

    def is_compatible_with(self, records: Records) -> bool:
        """Return whether a table has each feature, as numbers or as categories like this schema."""
        names = {column.name for column in records.columns}
        for column in self.columns:
            if column.name not in names:
                return False
            as_read, values = records.column(column.name)
            is_same_type = (as_read.categories is None) == (column.categories is None)
            if not (is_same_type or np.isnan(values).all()):
                return False
        return True

    def prepare(self, raw: Tensor) -> Tensor:
        """Turn a batch as `Inputs.take` gives it into what a network takes."""
        if self.kind == "text":
            return (
                raw
                if self.common_tokens is None
                else to_device(self._token_lookup, raw.device)[raw]
            )
        mean, deviation = to_device(self._scaling, raw.device)
        if self.kind == "vector":
            scaled = (raw - mean) / deviation
            return self._prepare_table(scaled) if self.columns else scaled
        images = raw.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        return (images - mean[:, None, None]).div_(deviation[:, None, None])

    def _prepare_table(self, scaled: Tensor) -> Tensor:
        """Put gaps at the centre, shrink far values, and append a flag for each column's gaps."""
        is_gap = scaled.isnan()
        values = torch.where(is_gap, 0, scaled)
        if self.linear_range is not None:
            exact = values.clamp(-self.target.exact_inputs, self.target.exact_inputs)
            excess = (values - exact).clamp(-1e9, 1e9)
            values = exact + self.linear_range * torch.asinh(excess / self.linear_range)
        if not len(self._flagged_slots):
            return values
        flags = is_gap.float().index_select(1, to_device(self._flagged_slots, is_gap.device))
        return torch.cat([values, flags], 1)

    @cached_property
    def _token_lookup(self) -> Tensor:
        """For each token id, itself if it is common and else the unknown word's."""
        assert self.tokenizer is not None
        kept = torch.tensor([PADDING, *(self.common_tokens or ())])
        return torch.full((self.tokenizer.size,), UNKNOWN).index_copy(0, kept, kept)

    @cached_property
    def _flagged_slots(self) -> Tensor:
        has_gaps = [column.has_gaps for column in self.columns for _ in range(column.width)]
        slots = [slot for slot, is_flagged in enumerate(has_gaps) if is_flagged]
        return torch.tensor(slots, dtype=torch.long)

    @cached_property
    def _scaling(self) -> Tensor:
        return torch.tensor([self.mean, self.deviation])
