import gzip

import pytest

import fedbeat as fb
from fedbeat.data.reading import read
from tests.published import write_sentiment140


def rows(source):
    return [(source.classes[label], text) for label, text in zip(source.y, source.x, strict=True)]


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
        'Some text\nlabel,text,\n1,"é, b",\nNA,c,\n',
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    (tmp_path / "d.csv").write_bytes(content.encode())
    assert rows(read("d.csv")) == [("1", "é, b"), ("NA", "c")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"label,text\n1,a\n,b\n", r"Line 3 of d\.csv: no label"),
        (b"label,text\n1,a,b\n", r"Line 2 of d\.csv: 3 cells under 2 columns"),
        (b'label,text\n1,"a\n0,b\n', "unexpected end of data"),
        (b"label,text\n1,caf\xe9\n", r"--data\.encoding"),
        (b"label,text,Text\n1,a,b\n", "more than one column named"),
        (b"label,text\n", "no rows"),
    ],
)
def test_a_faulty_table_is_explained(tmp_path, content, message):
    (tmp_path / "d.csv").write_bytes(content)
    with pytest.raises(fb.UserError, match=message):
        read("d.csv")
