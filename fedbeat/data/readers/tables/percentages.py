"""Per cents and fractions. Excel shows 80% and stores 0.8, which pandas and R then read."""

import numpy as np

from fedbeat.data.readers.tables.cells import Cells, ParsedColumn, schema_line

# A column's size is this quantile of its absolute values, so that a few outliers decide nothing.
SIZE_QUANTILE = 0.9


def match_percent_scale(cells: Cells, parsed: ParsedColumn, is_bare: np.ndarray) -> ParsedColumn:
    """Bring one file's amounts to the scale that the column has elsewhere, with a finding.

    Args:
        is_bare: Bool [rows], true where a cell has no unit.
    """
    is_present = ~np.isnan(parsed.values)
    if parsed.detail != "%" or not is_present.any():
        return parsed
    if cells.known and cells.known.type != "amount" and not is_bare[is_present].any():
        return _percentages_as_fractions(cells, parsed, _size(parsed.values[is_present]))
    bare, with_sign = parsed.values[is_present & is_bare], parsed.values[is_present & ~is_bare]
    usual = cells.known_range or ([_size(with_sign)] if len(with_sign) else [100])
    reach = max(map(abs, usual))
    # Beside rates of up to 5%, 0.8 is rather 0.8% than 80%.
    if not (len(bare) and 0 < 100 * _size(bare) <= max(reach, min(100, 4 * reach))):
        return parsed
    example = bare[np.flatnonzero(bare)[0]]
    finding = f"holds per cents, but {cells.sheet.path} has bare numbers such as {example:g}"
    if len(with_sign) or cells.declared.unit or not _may_rescale(cells):
        remedy = f"give a mapping with {schema_line(cells.name, 'scale: 100')}"
        remedy = "write them with a % sign" if len(with_sign) else remedy
        finding += f", read as {example:g}%. If they are fractions, {remedy}"
        return parsed._replace(findings=(*parsed.findings, finding))
    finding += f", read as {100 * example:g}%. If they are per cents, write them with a % sign"
    return parsed._replace(values=100 * parsed.values, findings=(*parsed.findings, finding))


def _percentages_as_fractions(cells: Cells, parsed: ParsedColumn, size: float) -> ParsedColumn:
    """Read 80% as 0.8 if the column's bare numbers have been fractions, and else as 80."""
    reach = max(map(abs, cells.known_range or [np.inf]))
    is_fraction = _may_rescale(cells) and (reach <= 1 or 2 * reach < min(size, 20))
    finding = (
        f"holds bare numbers, but {cells.sheet.path} has per cents. 80% is read as "
        f"{0.8 if is_fraction else 80}"
    )
    parsed = parsed._replace(findings=(*parsed.findings, finding))
    return parsed._replace(values=parsed.values / 100, detail=None) if is_fraction else parsed


def _may_rescale(cells: Cells) -> bool:
    """Return whether the scale is open to inference. A mapping's `scale` settles it."""
    mappings = cells.layout.mappings
    entries = (
        site.columns.get(cells.name) for site in (mappings.for_all, *mappings.by_client.values())
    )
    is_mapped = any(entry and entry.is_linear for entry in entries)
    return cells.layout.rescales_percentages and not is_mapped


def _size(values: np.ndarray) -> float:
    return float(np.quantile(np.abs(values), SIZE_QUANTILE))
