"""A sample whose label may be wrong, in the form that the HTML pages show."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from fedbeat.reports.pages import data_url

MAX_SUSPECTS = 10_000  # On one page.
MAX_TEXT_LENGTH = 400
THUMBNAIL_SIZE = (160, 160)
THUMBNAIL_BYTES = 30_000
MAX_PNG_SIDE = 128  # JPEG would blur images as small as this.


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
        return image_url_within(thumbnail, THUMBNAIL_BYTES)

    @property
    def caption(self) -> str:
        """The label and, if the audit suggests another, that one."""
        label, suggested = self.row["label"], self.row["suggested"]
        return str(label) if suggested in ("", None, label) else f"{label} → {suggested}"

    @property
    def text(self) -> str:
        """The sample's text, cut to a length that fits the page."""
        text = str(self.sample)
        return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:MAX_TEXT_LENGTH]}…"


def image_url_within(image: Image.Image, max_bytes: int) -> str:
    """Return the image as a data URL, scaled down if its file would be over `max_bytes`."""
    if max(image.size) <= MAX_PNG_SIDE and len(content := _encode(image, "png")) <= max_bytes:
        return data_url("png", content)
    while len(content := _encode(image, "jpeg")) > max_bytes and max(image.size) > 1:
        scale = 0.95 * math.sqrt(max_bytes / len(content))
        width, height = (max(1, int(scale * side)) for side in image.size)
        image = image.resize((width, height))
    return data_url("jpeg", content)


def _encode(image: Image.Image, image_format: str) -> bytes:
    file = io.BytesIO()
    image.save(file, image_format, quality=85)
    return file.getvalue()
