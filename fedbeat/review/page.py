"""The page on which a person reviews suspect labels. It is one file, and needs no network."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedbeat.data.population import Population
from fedbeat.data.verdicts.lines import COLUMNS
from fedbeat.errors import require
from fedbeat.files import csv_line, write_text
from fedbeat.reports.gallery import Suspect
from fedbeat.reports.pages import render_template
from fedbeat.runs.run import Run


def write_review_page(
    path: Path,
    to_check: Sequence[Mapping[str, Any]],
    earlier: Sequence[Mapping[str, Any]],
    population: Population,
    run: Run,
    is_drawn: bool = False,
) -> None:
    """Write the page, from which the reviewer saves verdicts as a CSV file.

    All cells of that file are quoted here, so that the page's script only has to join them.

    Args:
        to_check: The audit's lines to review, in order. Each line's `suggested` is the likeliest
            class other than its label.
        earlier: The audit's lines that already have a verdict. The page saves them again.
        is_drawn: Whether `to_check` is a random sample, in random order.
    """
    require(to_check, "Every label has been checked already.")
    classes = population.classes
    suspects = [Suspect(line, population.source.shown(line["row"])) for line in to_check]
    names = dict.fromkeys(name for line in (*to_check, *earlier) for name in line)
    columns = [name for name in names if name not in ("suggested", "score", "corrected")]
    header = [*columns, "corrected"]
    saved_lines = [csv_line([line.get(name, "") for name in header]) for line in earlier]
    content = {
        "identity": run.data["run_id"],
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
    id_columns = [name for name in columns if name not in COLUMNS]
    return {
        **{name: line[name] for name in ("row", "client", "score", "fingerprint")},
        **{name: classes.index(line[name]) for name in ("label", "suggested")},
        "name": " · ".join([*(line[name] for name in id_columns), f"row {line['row']}"]),
        "image": image_url,
        "text": "" if image_url else str(suspect.sample),
        "cells": csv_line([line.get(name, "") for name in columns]),
    }
