"""Parquet columns of Arrow's rarer types."""

from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedbeat.data.readers.dispatch import read

FIRST = "00000000-0000-0000-0000-00000000000a"
UUIDS = [UUID(int=10).bytes, UUID(int=11).bytes]


def extension(kind, cells):
    return pa.ExtensionArray.from_storage(kind, pa.array(cells, kind.storage_type))


def read_with(name, column, **options):
    """Read a table of 40 rows in which the column's two cells take turns."""
    table = pa.table({"dose": [1.5, 2.5], name: column, "label": ["a", "b"]})
    pq.write_table(pa.concat_tables([table] * 20), "d.parquet", row_group_size=16, **options)
    return read("d.parquet")


SHOWN = {
    "uuid": (extension(pa.uuid(), UUIDS), f"x: {FIRST}"),
    "uuid with a gap": (extension(pa.uuid(), [UUIDS[0], None]), f"x: {FIRST}"),
    "16 bytes": (pa.array(UUIDS, pa.binary(16)), f"x: {FIRST}"),
    "uuid in an object": (
        pa.StructArray.from_arrays([extension(pa.uuid(), UUIDS)], ["ward"]),
        f"x.ward: {FIRST}",
    ),
    "json": (extension(pa.json_(), ["[1, 2]", "[3, 4]"]), "x[0]: 1, x[1]: 2"),
    "bool8": (extension(pa.bool8(), [1, 0]), "x: yes"),
    "tensor": (
        extension(pa.fixed_shape_tensor(pa.float32(), [1, 2]), [[1, 2], [3, 4]]),
        "x[0]: 1, x[1]: 2",
    ),
    "opaque": (extension(pa.opaque(pa.int64(), "kind", "vendor"), [7, 9]), "x: 7"),
    "interval": (pa.array(pd.cut([1, 7], [0, 5, 10]).astype("interval")), "x.left: 0, x.right: 5"),
    "float16": (pa.array(np.array([0.5, np.nan], np.float16)), "x: 0.5"),
    "decimal": (pa.array([Decimal("1.250"), Decimal("2.5")]), "x: 1.25"),
    "string view": (pa.array(["north", "south"], pa.string_view()), "x: north"),
    "list view": (pa.array([[1, 2], [3, 4]], pa.list_view(pa.int8())), "x[0]: 1, x[1]: 2"),
    "codes in a dictionary": (pa.array(["01067", "80331"]).dictionary_encode(), "x: 01067"),
    "duration": (pa.array([timedelta(seconds=5), None], pa.duration("s")), "x: 5"),
    "time": (pa.array([time(13, 30), time(1)]), "x: 13:30"),
    "timestamp": (pa.array([datetime(2024, 3, 4, tzinfo=UTC), None]), "x: 2024-03-04"),
}


@pytest.mark.parametrize("kind", SHOWN)
def test_a_column_is_read_as_its_values(kind):
    column, shown = SHOWN[kind]
    assert read_with("x", column).shown(0).startswith(f"dose: 1.5, {shown}")


@pytest.mark.parametrize(
    "column",
    [
        pa.array([b"\xff\x00", b"\xfe\x01"], pa.binary(2)),
        pa.array([b"\xff", b"\xfe"], pa.binary_view()),
        pa.array([b"\xff", b"\xfe"]).dictionary_encode(),
        pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        pa.ListArray.from_arrays([0, 1, 2], extension(pa.uuid(), UUIDS)),
    ],
    ids=lambda column: str(column.type),
)
@pytest.mark.parametrize("name", ["x", ""])
def test_a_column_that_cannot_be_a_feature_is_named(column, name):
    source = read_with(name, column)
    assert source.shown(0) == "dose: 1.5"
    assert ("'x' holds bytes" if name else "Column 2 ") in " ".join(source.notices)


@pytest.mark.parametrize("store_schema", [True, False])  # Only Arrow stores its own schema.
def test_uuids_name_rows_and_clients(store_schema):
    column = extension(pa.uuid(), UUIDS)
    assert read_with("id", column, store_schema=store_schema).keys["id"][0].as_py() == FIRST
    assert read_with("client", column, store_schema=store_schema).fields["client"][0] == FIRST
