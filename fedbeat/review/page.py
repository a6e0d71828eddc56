"""The page on which a person reviews suspect labels. It is one file, and needs no network."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedbeat.errors import require
from fedbeat.files import csv_line, write_text
from fedbeat.reports.gallery import Suspect
from fedbeat.reports.pages import render_template


def write_review(
    path: Path,
    suspects: Sequence[Suspect],
    earlier: Sequence[Mapping[str, Any]],
    classes: Sequence[str],
    identity: str,
) -> None:
    """The page saves a CSV file. Its cells are quoted here, so that the script only joins them.

    Args:
        earlier: The lines of an audit that have a verdict already. They are saved again.
        identity: What tells this review from others in the browser's storage.
    """
    require(suspects, "Every label has been checked already.")
    columns = [name for name in suspects[0].row if name not in ("suggested", "score", "corrected")]
    keys = [name for name in columns if name not in ("row", "client", "label", "fingerprint")]

    def cells(line: Mapping[str, Any], *more: str) -> str:
        return csv_line([line[name] for name in (*columns, *more)])

    content = {
        "identity": identity,
        "classes": list(classes),
        "classCells": [csv_line([name]) for name in classes],
        "savedLines": [
            csv_line([*columns, "corrected"]),
            *(cells(e, "corrected") for e in earlier),
        ],
        "suspects": [
            {
                **{name: each.row[name] for name in ("row", "client", "score", "fingerprint")},
                **{name: classes.index(each.row[name]) for name in ("label", "suggested")},
                "name": " · ".join([*(each.row[n] for n in keys), f"row {each.row['row']}"]),
                "image": (image := each.image_url),
                "text": "" if image else str(each.sample),
                "cells": cells(each.row),
            }
            for each in suspects
        ],
    }
    write_text(path, render_template("review.html.jinja", content=content), private=True)
