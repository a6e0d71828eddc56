"""The front of an exported model that takes a table's raw columns, as ONNX operators.

All numbers pass through the same few operators, and so do all strings. A further column then costs
a row almost nothing. No operator depends on a locale.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

import numpy as np
import torch
from torch import Tensor

from fedbeat.data.inputs.tabular import (
    EXACT,
    HASHED,
    NO,
    YES,
    Column,
    Records,
    normalize_category,
)
from fedbeat.data.schema import Schema
from fedbeat.data.study.mapping import ColumnMapping, Mappings
from fedbeat.inference.export_trees import ML_DOMAIN, ML_OPSET

if TYPE_CHECKING:
    import onnx

# It starts every name in the graph but those of the inputs and outputs, which the user chose.
PREFIX = "fedbeat/"
# A string's code is its category's position plus one, or one of these.
GAP, NOT_LISTED = 0, -1
SPACE = r"[\s\p{Z}]"
STEPS = (
    "Give each input as a one-dimensional array with a value for each row. A gap is NaN among "
    "numbers, and an empty string among strings. Categories match in any case and spacing, and one "
    "that is not listed counts as a gap. Convert the columns under `not_raw` as it says."
)
ADVICE_BY_TYPE = {
    "date": "Give days since 1970-01-01, as a number.",
    "time": "Give hours since midnight, as a number: 13:30 is 13.5.",
    "amount": "Give the number without its unit, in {unit}.",
}
HASHED_ADVICE = (
    "Under differential privacy its categories are hashed. Give `#` and the CRC-32 of the category "
    "modulo {width}, as in `#17`: of its UTF-8 in NFKC and lower case, with single spaces, no "
    "leading zeros, and `yes` or `no` for such words."
)


@dataclass(frozen=True)
class RawColumn:
    """One input of the exported model.

    Args:
        name: The input's name.
        gap_codes: The numbers that the study's schema declares to be gaps.
        advice: What to give, if that is not the column as the user's file has it.
    """

    name: str
    column: Column
    gap_codes: Sequence[float]
    advice: str

    @property
    def categories(self) -> Column | None:
        """The column by which its strings are looked up, or None if it takes numbers."""
        if self.column.type == "yes/no":
            return Column(self.name, ["no", "yes"])
        if self.column.detail == HASHED:
            return replace(self.column, detail=EXACT)
        return None if self.column.categories is None else self.column

    def describe(self) -> dict[str, Any]:
        """Return the input's entry in the `.json` file."""
        entry = {"name": self.name, "dtype": "float64", "shape": ["batch"]}
        lookup = self.categories
        return entry | {"dtype": "string", "categories": lookup.categories} if lookup else entry


@dataclass(frozen=True)
class RawColumns:
    """The inputs of a table's exported model, in the order of the schema's columns."""

    schema: Schema
    inputs: Sequence[RawColumn]

    @classmethod
    def of(cls, schema: Schema, client: str | None) -> "RawColumns":
        """Return the inputs of the model for a client, or for all clients."""
        rules, inputs = schema.rules, []
        declared = rules.layout_for_new_inputs().declared
        mappings = rules.mappings.only_of(client) if client else rules.mappings
        for column in schema.columns:
            name = rules.spellings.get(column.name, column.name)
            advice = list(_advise(column, mappings))
            if name in schema.target.prediction_names:
                name = f"{name} (input)"
                advice.append(f"An output has its name, so give it as '{name}'.")
            gaps = declared[column.name].gaps if column.name in declared else ()
            gap_codes = () if column.type in ("date", "time") else gaps
            inputs.append(RawColumn(name, column, list(_numbers(gap_codes)), " ".join(advice)))
        return cls(schema, inputs)

    @property
    def not_raw(self) -> dict[str, str]:
        """What to give in place of each column that the model cannot take raw."""
        return {raw.name: raw.advice for raw in self.inputs if raw.advice}

    def describe(self) -> dict[str, Any]:
        """Return the entries on the inputs for the `.json` file."""
        inputs = [raw.describe() for raw in self.inputs]
        return {"inputs": inputs, "not_raw": self.not_raw, "preprocessing": {"steps": STEPS}}

    def random_batch(self, size: int) -> tuple[dict[str, np.ndarray], Tensor]:
        """Return random columns with gaps and odd spellings, and the slots that `predict` makes."""
        random, feed, values = np.random.default_rng(size), {}, []
        for raw, (_, centre, spread) in zip(self.inputs, self.schema.scales, strict=True):
            if lookup := raw.categories:
                known = [name for name in lookup.categories or () if name.isascii()]
                cells = ["", "unseen", *known, *(f" {name.swapcase()}" for name in known)]
                codes = random.integers(len(cells), size=size)
                feed[raw.name] = np.array(cells, object)[codes]
                gaps_as_nan = np.where(codes, codes, np.nan)
                values.append(lookup.positions_of(Column("", cells), gaps_as_nan))
            else:
                feed[raw.name] = numbers = random.normal(centre, spread, size)
                numbers[1::3] = np.nan
                values.append(numbers)
        origins = [column.origin for column in self.schema.columns]
        records = Records(self.schema.columns, np.stack(values, 1) - origins)
        return feed, records.take(torch.arange(size))

    def prepend_to(self, model: "onnx.ModelProto") -> None:
        """Replace the model's one input, [N, slots], by the columns, each [N]."""
        from onnx import TensorProto, compose, helper

        outputs = [output.name for output in model.graph.output]
        body = compose.add_prefix_graph(model.graph, PREFIX)
        nodes = self._build_slots(body.input.pop().name) + list(body.node)
        for output, name in zip(body.output, outputs, strict=True):
            nodes.append(helper.make_node("Identity", [output.name], [name]))
            output.name = name
        for raw in self.inputs:
            dtype = TensorProto.STRING if raw.categories else TensorProto.DOUBLE
            body.input.append(helper.make_tensor_value_info(raw.name, dtype, ["batch"]))
        model.graph.CopyFrom(body)
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        if ML_DOMAIN not in (opset.domain for opset in model.opset_import):
            model.opset_import.append(helper.make_opsetid(ML_DOMAIN, ML_OPSET))

    def _build_slots(self, output: str) -> list["onnx.NodeProto"]:
        """Return the nodes that make what `Records.take` does, [N, slots], under this name."""
        from onnx import TensorProto

        graph, parts = GraphBuilder("columns"), []
        numbers = [raw for raw in self.inputs if not raw.categories]
        strings = [raw for raw in self.inputs if raw.categories]
        if numbers:
            parts.append(_read_numbers(graph, numbers))
        if strings:
            parts.append(_read_strings(graph, strings))
        # The origin is taken off in float64, so that a large number keeps its last digits.
        origins = np.array([[raw.column.origin] for raw in numbers + strings], float)
        values = graph.add("Sub", graph.add("Concat", *parts, axis=0), origins)
        values = graph.add("Transpose", graph.add("Cast", values, to=TensorProto.FLOAT))
        positions = {raw.name: position for position, raw in enumerate(numbers + strings)}
        slot_columns, slot_categories = Records(self.schema.columns, np.empty(0)).slots
        order = np.array([positions[raw.name] for raw in self.inputs])
        values = graph.add("Gather", values, order[slot_columns.numpy()], axis=1)
        is_category = graph.add("Equal", values, slot_categories.float().numpy())
        one_hot = graph.add("Cast", is_category, to=TensorProto.FLOAT)
        graph.add("Where", slot_categories.numpy() < 0, values, one_hot)
        graph.nodes[-1].output[0] = output
        return graph.nodes


@dataclass
class GraphBuilder:
    """Collects ONNX nodes, and names their outputs."""

    name: str
    nodes: list["onnx.NodeProto"] = field(default_factory=list)

    def add(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Add a node, and return its output's name. An input is a name or a constant."""
        from onnx import helper, numpy_helper

        names = [
            x if isinstance(x, str) else self.add("Constant", value=numpy_helper.from_array(x))
            for x in inputs
        ]
        output = f"{PREFIX}{self.name}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def stack(self, columns: Sequence[RawColumn]) -> str:
        """Stack K inputs, each [N], to [K, N]."""
        names = [raw.name for raw in columns]
        shape = self.add("Concat", np.array([len(names)]), self.add("Shape", names[0]), axis=0)
        return self.add("Reshape", self.add("Concat", *names, axis=0), shape, allowzero=1)

    def as_branch(self) -> "onnx.GraphProto":
        """Return the nodes as a branch of `If`, which gives the last node's floats."""
        from onnx import TensorProto, helper

        output = helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, None)
        return helper.make_graph(self.nodes, self.name, [], [output])


def _read_numbers(graph: GraphBuilder, columns: Sequence[RawColumn]) -> str:
    """Return the columns' values, [K, N], with NaN for each declared gap code."""
    values = graph.stack(columns)
    for codes in zip_longest(*(raw.gap_codes for raw in columns), fillvalue=np.nan):
        is_gap = graph.add("Equal", values, np.array(codes)[:, None])
        values = graph.add("Where", is_gap, np.array(np.nan), values)
    return values


def _read_strings(graph: GraphBuilder, columns: Sequence[RawColumn]) -> str:
    """Return each cell's position among its column's categories, [K, N]. NaN is none of them.

    One table has the usual spellings of all columns, each after its column's number. Patterns are
    slower, and are tried only on the cells that it misses.
    """
    from onnx import TensorProto

    lookups = {f"{i}:": raw.categories for i, raw in enumerate(columns) if raw.categories}
    table = {
        prefix + cell: float(code)
        for prefix, lookup in lookups.items()
        for cell, code in _usual_spellings(lookup).items()
    }
    cells = graph.add("StringConcat", np.array([*lookups], object)[:, None], graph.stack(columns))
    listed = graph.add(
        "LabelEncoder",
        cells,
        domain=ML_DOMAIN,
        keys_strings=list(table),
        values_floats=list(table.values()),
        default_float=float(NOT_LISTED),
    )
    zero = np.zeros((), np.float32)
    by_table, by_pattern = GraphBuilder("table"), GraphBuilder("patterns")
    by_table.add("Identity", listed)
    misses = by_pattern.add("NonZero", by_pattern.add("Less", listed, zero))
    misses = by_pattern.add("Transpose", misses)
    matched = _match_loosely(by_pattern, by_pattern.add("GatherND", cells, misses), lookups)
    by_pattern.add("ScatterND", listed, misses, matched)
    has_miss = graph.add("Less", graph.add("ReduceMin", listed), zero)
    branches = {"then_branch": by_pattern.as_branch(), "else_branch": by_table.as_branch()}
    codes = graph.add("Cast", graph.add("If", has_miss, **branches), to=TensorProto.INT64)
    positions = [
        lookup.positions_of(lookup, np.array([np.nan, *range(lookup.width)]))  # A gap comes first.
        for lookup in lookups.values()
    ]
    starts = np.cumsum([0, *map(len, positions)])[:-1, None]
    return graph.add("Gather", np.concatenate(positions), graph.add("Add", codes, starts))


def _match_loosely(graph: GraphBuilder, cells: str, lookups: dict[str, Column]) -> str:
    """Return the codes of prefixed cells in any case and spacing. Each bit has one pattern."""
    from onnx import TensorProto

    patterns = [
        (code, prefix + pattern)
        for prefix, lookup in lookups.items()
        for code, pattern in _loose_patterns(lookup)
    ]
    bits, are_set = range(max(lookup.width for lookup in lookups.values()).bit_length()), []
    for bit in bits:
        union = "|".join(pattern for code, pattern in patterns if code >> bit & 1)
        are_set.append(graph.add("RegexFullMatch", cells, pattern=f"(?i){union}"))
    stacked = graph.add("Reshape", graph.add("Concat", *are_set, axis=0), np.array([len(bits), -1]))
    powers = np.array([2**bit for bit in bits], np.float32)
    return graph.add("MatMul", powers, graph.add("Cast", stacked, to=TensorProto.FLOAT))


def _usual_spellings(column: Column) -> dict[str, int]:
    """Return the code of each category as written, of yes and no, and of the empty string."""
    categories = list(column.categories or ())
    words = [spell(word) for word in (*YES, *NO) for spell in (str, str.title, str.upper)]
    cells = [*words, *categories]
    pairs = zip(cells, column.positions(cells), strict=True)
    codes = {cell: int(position) + 1 for cell, position in pairs if position >= 0}
    # pandas turns whole numbers into floats once they have a gap.
    as_floats = {f"{cell}.0": code for cell, code in codes.items() if re.fullmatch(r"-?\d+", cell)}
    return as_floats | codes | {"": GAP}


def _loose_patterns(column: Column) -> Iterator[tuple[int, str]]:
    """Yield each category's code, with an RE2 pattern for the cells that `positions` gives it."""
    categories = column.categories or ()
    is_matched = column.positions([f"{name}\n" for name in categories]) >= 0  # Not if ambiguous.
    for position in np.flatnonzero(is_matched).tolist():
        key = normalize_category(categories[position])
        if words := {"yes": YES, "no": NO}.get(key):
            pattern = "|".join(words)
        else:
            spellings = dict.fromkeys([key, normalize("NFD", key), categories[position].lower()])
            spaced = [f"{SPACE}+".join(map(re.escape, text.split())) for text in spellings]
            zeros = "0+" if key in (*YES, *NO) else "0*"  # 01 is not the 1 that means yes.
            pattern = "|".join([zeros + spaced[0], *spaced[1:]])
        yield position + 1, f"{SPACE}*(?:{pattern}){SPACE}*"


def _advise(column: Column, mappings: Mappings) -> Iterator[str]:
    """Yield a sentence for each way in which a column's input differs from the user's cells."""
    if column.type in ADVICE_BY_TYPE:
        yield ADVICE_BY_TYPE[column.type].format(unit=column.detail or "the unit of training")
    if column.detail == HASHED:
        yield HASHED_ADVICE.format(width=column.width)
    sites = {"this site": mappings.for_all, **mappings.by_client}
    for site, mapping in sites.items():
        if steps := _describe_mapping(mapping.columns.get(column.name, ColumnMapping())):
            yield f"For the rows of {site}, apply the mapping yourself: {', '.join(steps)}."


def _describe_mapping(entry: ColumnMapping) -> list[str]:
    """Return the steps by which a site's cells become the study's column."""
    steps = {
        "give only gaps": entry.absent,
        f"take the column '{entry.source}'": entry.source,
        f"turn {list(entry.gaps)} into gaps": entry.gaps,
        f"recode {dict(entry.values)}": entry.values,
        f"multiply by {entry.scale:.15g}": entry.scale != 1,
        f"add {entry.shift:.15g}": entry.shift,
    }
    return [step for step, is_needed in steps.items() if is_needed]


def _numbers(cells: Sequence[str]) -> Iterator[float]:
    for cell in cells:
        with suppress(ValueError):  # A word cannot be among numbers.
            yield float(cell.replace(",", "."))
