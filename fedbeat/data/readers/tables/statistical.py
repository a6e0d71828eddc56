"""The files of Stata, SPSS and SAS, with their value labels, missing codes and dates."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from fedbeat.data.readers.layout import Layout, normalize_name
from fedbeat.data.readers.limits import check_table_size
from fedbeat.data.readers.measurements import MAX_SURE_CLASSES
from fedbeat.data.readers.tables.missing_codes import NO_ANSWER
from fedbeat.data.readers.tables.sheet import Sheet
from fedbeat.data.source import name_of
from fedbeat.errors import UserError
from fedbeat.extras import install_command

# By suffix, the function of pyreadstat. Each turns declared missing codes into gaps.
READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
CATALOG_SUFFIX = ".sas7bcat"


def read_statistical(path: Path, layout: Layout) -> Sheet:
    try:
        import pyreadstat
    except ImportError as error:
        raise UserError(f"Reading {path} needs pyreadstat: {install_command('stats')}") from error

    suffix = path.suffix.lower()
    read = getattr(pyreadstat, READERS[suffix])
    options: dict[str, Any] = {"output_format": "dict"}
    if layout.encoding and suffix != ".por":
        options["encoding"] = layout.encoding
    try:
        metadata = read(path, metadataonly=True, **options)[1]
        check_table_size(path, metadata.number_rows or 0, metadata.number_columns)
        values_by_name, metadata = read(path, **options)
        value_labels = dict(metadata.variable_value_labels)
        if catalog := _find_catalog(path):
            formats = pyreadstat.read_sas7bcat(catalog, **options)[1].value_labels
            for name, format_name in metadata.original_variable_types.items():
                value_labels[name] = formats.get((format_name or "").rstrip(".0123456789"), {})
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        hint = " Set --data.encoding." if re.search("encod|codec", str(error)) else ""
        raise UserError(f"Cannot read {path}: {str(error).rstrip('.')}.{hint}") from error
    columns = [
        _to_column(normalize_name(name), values, value_labels.get(name, {}), layout)
        for name, values in values_by_name.items()
    ]
    return replace(Sheet.of_columns(path, list(values_by_name), columns), is_typed=True)


def _find_catalog(path: Path) -> Path | None:
    """Return the file in which SAS keeps a table's value labels, if it lies beside the table."""
    if path.suffix.lower() not in (".sas7bdat", ".xpt"):
        return None
    catalogs = (path.with_name(stem + CATALOG_SUFFIX) for stem in (path.stem, "formats"))
    return next(filter(Path.is_file, catalogs), None)


def _to_column(
    name: str, values: Any, labels: Mapping[Any, str], layout: Layout
) -> pa.ChunkedArray:
    """Return a variable's cells: the labels of its codes, or else its values."""
    column = pa.array(values, from_pandas=True)
    if labels:
        codes = column.to_pylist()
        if _holds_categories(name, set(codes) - {None, ""}, labels, layout):
            cells = [None if code is None else labels.get(code, name_of(code)) for code in codes]
            return pa.chunked_array([cells], pa.string())
        gaps = {code for code, label in labels.items() if NO_ANSWER.search(label)}
        column = pa.array([None if code in gaps else code for code in codes], column.type)
    if pa.types.is_floating(column.type):
        with suppress(pa.ArrowInvalid):  # SPSS and SAS store even ids as floats.
            column = column.cast(pa.int64())
    return pa.chunked_array([column.cast(pa.string()) if pa.types.is_null(column.type) else column])


def _holds_categories(
    name: str, codes: set[Any], labels: Mapping[Any, str], layout: Layout
) -> bool:
    """Return whether a variable's labels name its values, and not just a few special ones."""
    types = {column.name: column.type for column in layout.expected}
    types |= {key: column.type for key, column in layout.declared.items() if column.type}
    if name in types:
        return types[name] in ("category", "yes/no")
    categorical = map(normalize_name, layout.categorical or ())
    may_be_number = layout.target == "number" or (
        not layout.target and len(codes) > MAX_SURE_CLASSES
    )
    label_names = () if may_be_number else layout.names("label")
    if name in (*label_names, *layout.names("client"), *categorical):
        return True
    answers = [code for code in codes if not NO_ANSWER.search(labels.get(code, ""))]
    return 2 * sum(code in labels for code in answers) > len(answers)
