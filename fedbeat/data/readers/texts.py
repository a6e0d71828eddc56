"""Texts: Sentiment140 as published, or a table with a `text` column."""

from pathlib import Path

from fedbeat.data.readers.delimited import read_columns
from fedbeat.data.source import Source, encode


def read_texts(path: Path, encoding: str | None = None) -> Source:
    columns = read_columns(path, "text", encoding)
    labels, classes = encode(columns.pop("label")) if "label" in columns else (None, ())
    return Source(str(path), columns.pop("text"), labels, classes, columns)
