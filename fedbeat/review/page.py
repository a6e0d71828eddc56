"""The page on which a person checks labels. It is one file, and needs no network."""

import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from fedbeat.data.inputs.images import ImageFiles
from fedbeat.data.inputs.text import CELL_END
from fedbeat.data.population import Population
from fedbeat.data.source import Source
from fedbeat.data.verdicts.fingerprints import Fingerprint
from fedbeat.data.verdicts.lines import COLUMNS
from fedbeat.data.verdicts.notation import Notation
from fedbeat.errors import require
from fedbeat.files import csv_line, write_text
from fedbeat.reports.gallery import image_url_within
from fedbeat.reports.pages import render_template
from fedbeat.runs.run import Run
from fedbeat.targets.labels import SEPARATOR

SAVED_FILE = "corrections.csv"
# The samples to check share this many bytes of images or characters of text, as do earlier ones.
SAMPLES_SIZE, EARLIER_SAMPLES_SIZE = 20_000_000, 6_000_000
MAX_EARLIER_CARDS = 2000
CHARACTERS_PER_CELL = 12
JPEG_BYTES_PER_PIXEL = 0.1  # Roughly, for a photograph. It sets the size that is tried first.
MAX_IMAGE_SIDE = 2000
DIGIT_KEYS = "1234567890"
# What the model thinks of a row. It is not saved, and a random draw does not show it.
OPINION_COLUMNS = ("suggested", "score", "impossible")

AuditLine = Mapping[str, Any]


def write_review_page(
    path: Path,
    to_check: Sequence[AuditLine],
    earlier: Sequence[AuditLine],
    population: Population,
    run: Run,
    is_drawn: bool = False,
) -> None:
    """Write the page, from which the reviewer saves verdicts as a CSV file.

    All cells of that file but the verdicts are quoted here, so that the script only joins them.

    Args:
        to_check: The audit's lines to review, in order. Each line's `suggested` is the likeliest
            outcome other than its label.
        earlier: The audit's lines that already have a verdict. The page saves them again, and lets
            the reviewer change the first `MAX_EARLIER_CARDS`.
        is_drawn: Whether `to_check` is a random sample, in random order. The page then holds no
            scores or suggestions, and lets no row be skipped.
    """
    require(to_check, "Every label has been checked already.")
    assert population.fingerprinter is not None
    has_running_ids = population.fingerprinter.has_running_ids
    names = dict.fromkeys(name for line in (*to_check, *earlier) for name in line)
    columns = [name for name in names if name not in (*OPINION_COLUMNS, "corrected")]
    changeable = [line for line in earlier if line["corrected"]][:MAX_EARLIER_CARDS]
    size = SAMPLES_SIZE // len(to_check)
    earlier_size = EARLIER_SAMPLES_SIZE // max(len(changeable), 1)

    def saved_line(line: AuditLine) -> dict[str, Any]:
        key = _row_key(line["fingerprint"], has_running_ids)
        return {"key": key, "cells": [_quote(line.get(name)) for name in columns]}

    def card(line: AuditLine, sample_size: int) -> dict[str, Any]:
        ids = [f"{name} {line[name]}" for name in columns if name not in COLUMNS and line.get(name)]
        return {
            **saved_line(line),
            "name": " · ".join([*ids, f"row {line['row']}"]),
            "client": line["client"],
            "label": line["label"],
            **_describe_sample(population, line["row"], sample_size),
        }

    opinion_columns = [] if is_drawn else [name for name in OPINION_COLUMNS if name in names]
    source, records = population.source, population.source.records
    content = {
        "run": {
            "id": run.data["run_id"],
            "name": str(run.path),
            "source": source.name,
            "kind": source.target,
        },
        "isDrawn": is_drawn,
        "savedFile": SAVED_FILE,
        "columns": [_quote(name) for name in columns],
        "classes": _describe_classes(population.classes),
        "noTags": Notation.of(source, population.classes).write(SEPARATOR),
        "features": [column.name for column in records.columns] if records else [],
        "cards": [
            card(line, size) | {name: line[name] for name in opinion_columns} for line in to_check
        ],
        "earlierCards": [
            card(line, earlier_size) | {"label": line.get("given") or line["label"]}
            for line in changeable
        ],
        "earlierLines": [saved_line(line) | {"verdict": line["corrected"]} for line in earlier],
    }
    page = render_template("review.html.jinja", content=content, command=_next_command(run))
    write_text(path, page, private=True)


def _row_key(fingerprint: str, has_running_ids: bool) -> str:
    """Return the name under which a browser keeps a row's verdict.

    The name outlasts a mended label and ids that were given anew, unless the row has a twin, from
    which only those tell it.
    """
    hashes = Fingerprint.parse(fingerprint)
    assert hashes is not None
    if hashes.twins > 1:
        return fingerprint
    return str(hashes._replace(label=0, id=0 if has_running_ids else hashes.id))


def _quote(cell: Any) -> str:
    return "" if cell is None or cell == "" else csv_line([cell])


def _describe_classes(classes: Sequence[str]) -> list[dict[str, str]]:
    """Return each class's or tag's name and, if there are at most ten, its key.

    A class whose name is a digit has that digit for its key, so that 1 never stands for class 0.
    """
    free_keys = (digit for digit in DIGIT_KEYS if digit not in classes)
    keys: dict[str, str] = {}
    if len(classes) <= len(DIGIT_KEYS):
        keys = {name: name if name in set(DIGIT_KEYS) else next(free_keys) for name in classes}
    return [{"name": name, "key": keys.get(name, "")} for name in classes]


def _describe_sample(population: Population, row: int, size: int) -> dict[str, Any]:
    """Return a row's `image`, or its `text` and its features' `values`, in about `size` bytes."""
    source = population.source
    if source.is_text or source.records:
        return _describe_record(source, row, size)
    assert population.fingerprinter is not None
    files = population.fingerprinter.source.x  # The population's own images are the model's size.
    side = min(MAX_IMAGE_SIDE, math.isqrt(int(size / JPEG_BYTES_PER_PIXEL)))
    original = files.original(row, side) if isinstance(files, ImageFiles) else None
    sample = original or source.shown(row)
    if isinstance(sample, Image.Image):
        return {"image": image_url_within(sample, size)}
    return {"text": _shorten(sample, size)}


def _describe_record(source: Source, row: int, size: int) -> dict[str, Any]:
    """Return a row's `text` and `values`, whichever it has. A gap's value is None."""
    record: dict[str, Any] = {}
    if source.is_text:
        record["text"] = _shorten(source.texts[row].rpartition(CELL_END)[2], size)
    if records := source.records:
        values = records.values[row, : size // CHARACTERS_PER_CELL].tolist()
        record["values"] = [
            None if math.isnan(value) else column.format_value(value + column.origin)
            for column, value in zip(records.columns, values, strict=False)
        ]
    return record


def _shorten(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    return f"{text[:length]}… [{len(text) - length:,} more characters are not shown]"


def _next_command(run: Run) -> str:
    """Return the command that trains with the saved verdicts."""
    verb = "join …" if run.data.get("site") else "fit"
    folder = run.path if run.path.name not in ("", "..") else run.path.resolve()
    flags = ["--init_from", str(folder), "--data.corrections", SAVED_FILE]
    return f"fedbeat {verb} {shlex.join([*flags, '--run_dir', f'{folder}-checked'])}"
