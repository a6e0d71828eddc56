"""A sample whose label may be wrong, in the form that the HTML pages show."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from fedbeat.reports.pages import data_url

MAX_SUSPECTS = 10_000  # On one page.
MAX_TEXT_LENGTH = 400
THUMBNAIL_SIZE = (160, 160)
MAX_PNG_SIDE = 64  # JPEG would blur images as small as this.


@dataclass(frozen=True)
class Suspect:
    """A row of an audit with its sample. Any sample that is not an image is given as text."""

    row: Mapping[str, Any]
    sample: Image.Image | str

    @property
    def image_url(self) -> str | None:
        """A thumbnail as a data URL, or None for a text."""
        if isinstance(self.sample, str):
            return None
        thumbnail = self.sample.copy()
        thumbnail.thumbnail(THUMBNAIL_SIZE)
        image_format = "png" if max(thumbnail.size) <= MAX_PNG_SIDE else "jpeg"
        file = io.BytesIO()
        thumbnail.save(file, image_format, quality=85)
        return data_url(image_format, file.getvalue())

    @property
    def text(self) -> str:
        """The sample's text, cut to a length that fits the page."""
        text = str(self.sample)
        return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:MAX_TEXT_LENGTH]}…"
