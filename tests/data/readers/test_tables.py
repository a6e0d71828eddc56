import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedbeat as fb
from fedbeat.data.description.exchange import describe
from fedbeat.data.pipeline import load
from fedbeat.data.readers.dispatch import read
from fedbeat.data.readers.layout import Layout
from tests.published import write_sentiment140

CLEAN = "label,size,town\n1,1234.5,Aix\nNA,,None\n1,-0.25,\n"
ROWS = [("1", "size: 1234.5, town: Aix"), ("NA", "town: None"), ("1", "size: -0.25")]


def rows(source):
    return [(source.classes[y], source.shown(row)) for row, y in enumerate(source.y) if y >= 0]


def read_table(content, name="d.csv", **layout):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(name, layout=Layout(**layout))


def test_sentiment140_loads_whole_as_published_and_gzipped(tmp_path):
    path = write_sentiment140(tmp_path / "tweets.csv", count=30, labels=(0, 2, 4))
    (tmp_path / "tweets.csv.gz").write_bytes(gzip.compress(path.read_bytes()))
    source = read("tweets.csv")
    assert (len(source), source.classes) == (30, ("0", "2", "4"))
    assert all('café, "' in text for text in source.x)
    assert rows(read("tweets.csv.gz")) == rows(source)


@pytest.mark.parametrize(
    "content",
    [
        'label,text\n1,"é, b"\nNA,c\n',
        "\ufeffLabel ; TEXT\r\n 1.0 ;é, b\r\n\r\n;\r\nNA;c",
        "My export\n\n\ttext\tlabel\n0\té, b\t1\n1\tc\tNA\n",
        'Text\nlabel,text,\n1,"é, b",\nNA,c,\n',
    ],
)
def test_texts_as_people_save_them_read_like_clean_ones(content):
    assert rows(read_table(content)) == [("1", "é, b"), ("NA", "c")]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        ",label,size,town\n0,1,1234.5,Aix\n1,NA,NaN,None\n2,1,-2.5e-1,\n",
        "Unnamed: 0,label,size,town\n0,1,1234.5,Aix\n1,NA,n/a,None\n2,1,-.25,\n",
        "\ufeffsep=;\r\nLABEL;Size;Town\r\n1,0;1.234,5;Aix\r\n;;\r\nNA;;None\r\n 1 ;-0,25;\r\n",
        'Ward 3, March\n\nlabel,size,town\n1,"1,234.5", Aix\nNA,?,None\n1.0,−0.25,\n',
        "label\tsize\ttown\n1\t1 234,5\tAix\nNA\t\tNone\n1\t-0,25\t\n",
    ],
)
def test_features_as_people_save_them_read_like_clean_ones(content):
    assert rows(read_table(content)) == ROWS


def test_every_format_gives_the_same_rows():
    frame = pd.DataFrame(
        {"Label": ["1", "NA", "1"], "size": [1234.5, None, -0.25], "town": ["Aix", "None", None]},
        index=[7, 9, 20],
    )
    frame.to_parquet("d.parquet")
    frame.to_json("d.jsonl", orient="records", lines=True)
    with pd.ExcelWriter("d.xlsx") as book:
        pd.DataFrame({"notes": ["see the next sheet"]}).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Data", startrow=2)
    assert [rows(read(name)) for name in ("d.parquet", "d.jsonl", "d.xlsx")] == [ROWS] * 3


def test_numbers_survive_either_decimal_mark():
    values = np.random.default_rng(0).normal(size=50) * 10.0 ** np.arange(-3, 7).repeat(5)
    for separator, mark in ((",", "."), (";", ","), (";", ".")):
        frame = pd.DataFrame({"label": "a", "value": values})
        source = read_table(frame.to_csv(sep=separator, decimal=mark))
        np.testing.assert_array_equal(source.x.values[:, 0], values)


def test_an_ambiguous_comma_is_settled_by_other_columns_or_by_a_flag():
    assert rows(read_table("label\ta\tb\nx\t1,234\t0,5\n")) == [("x", "a: 1.234, b: 0.5")]
    assert rows(read_table("label\ta\nx\t1,234\n", decimal=".")) == [("x", "a: 1234")]


def test_a_word_among_a_few_numbers_makes_categories_and_says_so():
    source = read_table("label,rooms\na,1\nb,2\na,3+\n")
    assert source.x.columns[0].categories == ["1", "2", "3+"]
    assert "'3+' among numbers" in source.notices[0]


def test_quotes_in_an_unquoted_tsv_stay_text():
    texts = ['"Great" film', '"Never', 'again"']
    assert (
        read_table("text\tlabel\n" + "".join(f"{t}\t1\n" for t in texts), "d.tsv").x.tolist()
        == texts
    )
    assert read_table('text\tlabel\n"a ""b"""\t1\n', "d.tsv").x.tolist() == ['a "b"']


def test_a_table_of_tweets_with_a_header_is_not_sentiment140():
    source = read_table("label,TweetID,date,text\n0,1230,Mon Apr 06,café\n")
    assert (rows(source), source.keys_of(0, ())) == (
        [("0", "date: Mon Apr 06; café")],
        {"tweetid": "1230"},
    )


def test_stored_numbers_and_booleans_do_not_depend_on_how_text_is_read():
    frame = pd.DataFrame({"label": ["a"], "dose": [1.234], "smokes": [True]})
    frame.to_parquet("d.parquet")
    frame.to_excel("d.xlsx")
    for name in ("d.parquet", "d.xlsx"):
        assert rows(read(name, layout=Layout(decimal=","))) == [("a", "dose: 1.234, smokes: yes")]


def test_a_file_of_one_column_needs_no_quotes():
    assert read_table("text\nwell, no; maybe\n").x.tolist() == ["well, no; maybe"]


def test_flags_name_other_columns():
    options = {"label_column": "Mood", "client_column": "Ward", "text_column": "note"}
    source = read_table("WARD,mood,Note,key\nA,up,hi,k1\n", id_column="key", **options)
    assert (rows(source), source.fields["client"][0]) == ([("up", "hi")], "A")
    assert source.keys_of(0, ()) == {"key": "k1"}


NUMBERS = "".join(f"a,{n}.5\n" for n in range(20))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"label,text\n1,a,b\n", r"Line 2 of d\.csv: 3 cells under 2 columns"),
        (b'label,text\n1,"a\n0,b\n', "unexpected end of data"),
        (b"label,text\n1,caf\xe9\n", r"--data\.encoding"),
        (b"label,text,Text\n1,a,b\n", "more than one column named"),
        (b"label,text\n", "no rows"),
        (b"\n\n", "is empty"),
        (b"label,text\n1,\n0, \n", "Every text"),
        (b"label,id\n1,4\n", "no column to learn from"),
        (b"label\ta\nx\t1,234\n", r"'1,234' in column 'a', line 2 .*--data\.decimal"),
        (b"label;a\nx;987\ny;1.250\n", r"'1.250' .*--data\.decimal"),
        (f"label,size\n{NUMBERS}b,12 kg\n", r"line 22 of d\.csv has '12 kg'"),
        (f"label,size\n{NUMBERS}b,1e99\n", r"line 22 of d\.csv has '1e99'"),
        (f"label,text\n1,{'a' * 1_000_001}\n", r"1,?000,?000"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_faulty_table_is_explained(content, message):
    with pytest.raises(fb.UserError, match=message):
        read_table(content)


def test_each_oddity_is_reported_with_its_line(caplog):
    lines = [f"{n},P{n},{n + 500},{'ab'[n % 2]},{n % 7}" for n in range(40)]
    lines += ["40,P40,540,,1", "41,P41,541,A,"]
    Path("d.csv").write_text("\n".join([",code,number,label,age", *lines]))
    population = load(fb.FederatedData("d.csv", clients=2), 0)
    assert [column.name for column in describe(population).columns] == ["age"]
    assert sum(len(data.train) + len(data.holdout) for data in population.clients.values()) == 41
    for notice in (
        "Column 1 of d.csv has no name",
        "'code' looks like an id",
        "'number' looks like an id",
        "'age' has gaps: 1, the first in line 43 of d.csv",
        "Skipped, no label: line 42 of d.csv",
        "'A' and 'a' look alike, but count as different classes: line 43 of d.csv, line 2 of",
        "The only sample of its class ('A'): line 43 of d.csv",
    ):
        assert notice in caplog.text


def test_a_column_named_id_is_no_feature_and_no_cause_for_a_warning():
    source = read_table("id,size,label\n1,5,a\n2,6,b\n3,7,a\n4,8,b\n", is_private=True)
    assert [column.name for column in source.records.columns] == ["size"]
    assert not source.notices


def test_a_column_that_a_noise_model_or_a_split_reads_is_no_feature():
    Path("d.csv").write_text("label,guess,ward,size\na,b,1,5\nb,b,2,6\n")
    data = fb.FederatedData("d.csv", noise=fb.Given("Guess"), split=fb.ByField("ward"))
    assert [column.name for column in describe(load(data, 0)).columns] == ["size"]
