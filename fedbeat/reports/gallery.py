"""A suspect sample, as the report shows it."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from fedbeat.reports.pages import data_url

MOST_SUSPECTS = 10_000  # On one page.
LONGEST_TEXT = 400
THUMBNAIL = (160, 160)
LARGEST_PNG = 64


@dataclass(frozen=True)
class Suspect:
    """A row of an audit, and the sample: an image, or anything else as text."""

    row: Mapping[str, Any]
    sample: Image.Image | str

    @property
    def image_url(self) -> str | None:
        if isinstance(self.sample, str):
            return None
        small, file = self.sample.copy(), io.BytesIO()
        small.thumbnail(THUMBNAIL)
        kind = "png" if max(small.size) <= LARGEST_PNG else "jpeg"
        small.save(file, kind, quality=85)
        return data_url(kind, file.getvalue())

    @property
    def text(self) -> str:
        text = str(self.sample)
        return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}…"
