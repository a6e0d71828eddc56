"""Tables in many files, as Spark and its like write them."""

from collections import Counter
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fedbeat as fb
from fedbeat.data.readers.dispatch import read

SPARK = "part-{:05}-3f2a9c1e-7b44-4d0a-9a55-0c6d1e2f3a4b-c000.snappy.parquet"
ROWS = pd.DataFrame({"dose": [1.5, 2.5, 3.5], "label": ["a", "b", "a"]})


def write(*paths, rows=ROWS):
    for path in (Path("data", name) for name in paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".parquet":
            rows.to_parquet(path, index=False)
        elif ".csv" in path.suffixes:
            rows.to_csv(path, index=False)
        else:
            path.touch()


def write_as_spark(folder, name=SPARK):
    shards = [name.format(number) for number in range(3)]
    write(*(f"{folder}/{file}" for file in (*shards[1:], "_SUCCESS", "._SUCCESS.crc")))
    write(*(f"{folder}/.{shard}.crc" for shard in shards), f"{folder}/_temporary/0/{shards[1]}")
    write(f"{folder}/{shards[0]}", rows=ROWS[:0])


def clients(source):
    return Counter(source.fields.get("client", ()))


@pytest.mark.parametrize("name", [SPARK, "part-{:05}-3f2a-c000.csv.gz", "data_{}.csv"])
def test_what_spark_writes_is_one_table(name):
    write_as_spark(".", name)
    source = read("data")
    assert (len(source), clients(source), source.notices) == (6, {}, ())


@pytest.mark.parametrize(
    "name", ["part.{}.parquet", "part-{}.parquet", "export-{:012}.csv", "data-{:05}-of-00002.csv"]
)
def test_the_shards_of_other_programs_are_one_table(name):
    write(name.format(0), name.format(1))
    assert (len(source := read("data")), clients(source)) == (6, {})


@pytest.mark.parametrize("name", ["{}.csv", "part-{}.csv", "data_{}.parquet", "site-{:05}.csv"])
def test_files_that_a_person_numbered_stay_clients(name):
    write(name.format(0), name.format(1))
    assert list(clients(read("data")).values()) == [3, 3]


@pytest.mark.parametrize("folder", ["{}", "{}.parquet", "client={}", "year=2024/client={}"])
def test_a_folder_of_shards_is_one_client(folder):
    for client in ("north", "south"):
        write_as_spark(folder.format(client))
    assert clients(read("data")) == {"north": 6, "south": 6}


def test_the_columns_that_a_table_was_partitioned_by_come_back():
    rows = ROWS.assign(client=["St. Mary/A", "north_test", "north_test"], year=[2023, 2024, None])
    pq.write_to_dataset(pa.table(rows), "data", partition_cols=["client", "label", "year"])
    source = read("data")
    found = {
        (source.shown(row), source.classes[source.y[row]], source.fields["client"][row])
        for row in range(len(source))
    }
    assert found == {
        ("dose: 1.5, year: 2023", "a", "St. Mary/A"),
        ("dose: 2.5, year: 2024", "b", "north_test"),
        ("dose: 3.5", "a", "north_test"),
    }


@pytest.mark.parametrize("folder", ["client={0}/split={1}", "{1}.parquet/client={0}", "{0}/{1}"])
def test_a_test_part_among_the_shards_is_kept_apart(folder):
    for client in ("north", "south"):
        write_as_spark(folder.format(client, "train"))
        write(f"{folder.format(client, 'test')}/{SPARK.format(0)}")
    source = read("data")
    assert (clients(source), source.shown(0)) == ({"north": 6, "south": 6}, "dose: 1.5")
    assert len(read("data", part="test")) == 6


def test_a_delta_table_is_refused_since_its_files_hold_deleted_rows():
    write(SPARK.format(0), "_delta_log/00000000000000000000.json")
    with pytest.raises(fb.UserError, match="Delta table"):
        read("data")
