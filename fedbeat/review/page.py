"""The page on which a person reviews suspect labels. It is one file, and needs no network."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedbeat.errors import require
from fedbeat.files import csv_line, write_text
from fedbeat.reports.gallery import Suspect
from fedbeat.reports.pages import render_template


def write_review_page(
    path: Path,
    suspects: Sequence[Suspect],
    decided_lines: Sequence[Mapping[str, Any]],
    classes: Sequence[str],
    run_id: str,
) -> None:
    """Write the page, from which the reviewer saves verdicts as a CSV file.

    All cells of that file are quoted here, so that the page's script only has to join them.

    Args:
        decided_lines: The audit's lines that already have a verdict. The page saves them again.
        run_id: The key of this review in the browser's storage.
    """
    require(suspects, "Every label has been checked already.")
    columns = [name for name in suspects[0].row if name not in ("suggested", "score", "corrected")]
    header = [*columns, "corrected"]
    saved_lines = [csv_line([line[name] for name in header]) for line in decided_lines]
    content = {
        "identity": run_id,
        "classes": list(classes),
        "classCells": [csv_line([name]) for name in classes],
        "savedLines": [csv_line(header), *saved_lines],
        "suspects": [_describe_suspect(suspect, columns, classes) for suspect in suspects],
    }
    write_text(path, render_template("review.html.jinja", content=content), private=True)


def _describe_suspect(
    suspect: Suspect, columns: Sequence[str], classes: Sequence[str]
) -> dict[str, Any]:
    """Return what the page's script needs to show one suspect and to save its verdict."""
    line = suspect.row
    image_url = suspect.image_url
    id_columns = [name for name in columns if name not in ("row", "client", "label", "fingerprint")]
    return {
        **{name: line[name] for name in ("row", "client", "score", "fingerprint")},
        **{name: classes.index(line[name]) for name in ("label", "suggested")},
        "name": " · ".join([*(line[name] for name in id_columns), f"row {line['row']}"]),
        "image": image_url,
        "text": "" if image_url else str(suspect.sample),
        "cells": csv_line([line[name] for name in columns]),
    }
