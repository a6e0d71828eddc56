"""Images that are still encoded, and how they become pixels of one size."""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedbeat.data.inputs.batches import LazyInputs, fits_in_memory
from fedbeat.data.inputs.progress import with_progress
from fedbeat.errors import UserError, require

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif")
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF")
MAX_PIXELS = 150_000_000
GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "F")
# An image of wide integers or floats takes for white the first of these that holds its values.
WHITE_LEVELS = (1, 2**8 - 1, 2**12 - 1, 2**16 - 1)
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError)
# Below this many bytes an image, threads cost more than they save.
MIN_BYTES_FOR_THREADS = 20_000
# Decoding takes up to 20 bytes a pixel, which each thread then keeps. Larger images take turns.
THREADS, MAX_PIXELS_PER_THREAD = 8, 4_000_000

Shape = tuple[int, ...]  # Channels, height and width.


@dataclass(frozen=True)
class Resampling:
    """The shortcuts that are taken before an image is stretched to its size. None turns one off.

    Args:
        jpeg_oversampling: A JPEG is decoded at a fraction of its size, but at no less than so many
            times the side that is wanted.
        max_pixels: A larger image is first thinned out to so many pixels.
    """

    jpeg_oversampling: int | None = 2
    max_pixels: int | None = 16_000_000


@dataclass(frozen=True)
class ImageFiles:
    """An image for each row: a file, or the content of one. `where(row)` names it in messages."""

    items: Sequence[Path | bytes]
    where: Callable[[int], str]

    def __len__(self) -> int:
        return len(self.items)

    def shapes(self) -> set[Shape]:
        """Return the shapes that occur, from the headers alone. Refuse an oversized image."""
        shapes: set[Shape] = set()
        for row in range(len(self)):
            try:
                with self._open(row) as image:
                    shapes.add((1 if image.mode in GREY_MODES else 3, image.height, image.width))
            except UserError:
                raise
            except UNREADABLE:
                continue  # `decoded` reports it.
        require(shapes, f"None of the images can be read. The first is {self.where(0)}.")
        return shapes

    def decode(
        self, shape: Shape, resampling: Resampling
    ) -> tuple[np.ndarray | LazyInputs, list[int]]:
        """Return the pixels, in memory if they fit, and the unreadable rows, which are black."""
        channels, *size = shape
        in_memory = fits_in_memory(len(self) * int(np.prod(shape)))
        pixels = np.zeros((len(self) * in_memory, *size, channels), np.uint8)

        def decode(row: int) -> bool:
            image = self._pixels(shape, resampling, row)
            if in_memory and image is not None:
                pixels[row] = image
            return image is not None

        rows = range(len(self))
        threaded = (
            [row for row in rows if self._fits_a_thread(shape, resampling, row)]
            if self._has_large_files()
            else []
        )
        serial = sorted(set(rows) - set(threaded))
        with ThreadPoolExecutor(THREADS) as threads:
            work = chain(threads.map(decode, threaded), map(decode, serial))
            done = zip(
                threaded + serial, with_progress(work, len(rows), "Reading images"), strict=True
            )
            unreadable = sorted(row for row, is_read in done if not is_read)
        fetch = partial(self._fetch, shape, resampling, frozenset(unreadable))
        return pixels if in_memory else LazyInputs(fetch, len(self), "image", shape), unreadable

    def original(self, row: int, max_side: int) -> Image.Image | None:
        """Return an image in its own colours and proportions, or None if it cannot be read."""
        resampling, bounds = Resampling(jpeg_oversampling=1), (3, max_side, max_side)
        with suppress(*UNREADABLE), closing(self._open_reduced(bounds, resampling, row)) as file:
            image = _thin_out(file, resampling.max_pixels)
            ImageOps.exif_transpose(image, in_place=True)
            scale = min(1, max_side / max(image.size))
            width, height = (max(1, round(scale * side)) for side in image.size)
            pixels = as_pixels(image, (1 if image.mode in GREY_MODES else 3, height, width))
            return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return None

    def _fetch(
        self, shape: Shape, resampling: Resampling, unreadable: frozenset[int], row: int
    ) -> np.ndarray:
        if row in unreadable:
            return np.zeros((*shape[1:], shape[0]), np.uint8)
        if (pixels := self._pixels(shape, resampling, row)) is None:
            raise UserError(f"The image {self.where(row)} can no longer be read.")
        return pixels

    def _pixels(self, shape: Shape, resampling: Resampling, row: int) -> np.ndarray | None:
        try:
            with closing(self._open_reduced(shape, resampling, row)) as image:
                return as_pixels(_thin_out(image, resampling.max_pixels), shape)
        except UserError:
            raise
        except UNREADABLE:
            return None

    def _fits_a_thread(self, shape: Shape, resampling: Resampling, row: int) -> bool:
        with suppress(*UNREADABLE), self._open_reduced(shape, resampling, row) as image:
            return image.width * image.height <= MAX_PIXELS_PER_THREAD
        return False

    def _open_reduced(self, shape: Shape, resampling: Resampling, row: int) -> Image.Image:
        """Open an image. A JPEG is set to be decoded straight to a fraction of its size."""
        image = self._open(row)
        if resampling.jpeg_oversampling:
            image.draft(None, (resampling.jpeg_oversampling * max(shape[1:]),) * 2)
        return image

    def _open(self, row: int) -> Image.Image:
        item = self.items[row]
        with suppress(Image.DecompressionBombError):
            image = Image.open(io.BytesIO(item) if isinstance(item, bytes) else item, "r", FORMATS)
            if image.width * image.height <= MAX_PIXELS:
                return image
        raise UserError(f"{self.where(row)} has more than {MAX_PIXELS:,} pixels. Scale it down.")

    def _has_large_files(self) -> bool:
        item = self.items[0]
        size = len(item) if isinstance(item, bytes) else item.is_file() and item.stat().st_size
        return size > MIN_BYTES_FOR_THREADS


def as_pixels(image: Image.Image, shape: Shape) -> np.ndarray:
    """Return the image upright, laid on white and stretched to the shape, as uint8 [H, W, C]."""
    channels, height, width = shape
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":  # Pillow would clip these to 8 bits, and not scale them.
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = next((level for level in WHITE_LEVELS if values.max() <= level), values.max())
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    return np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BICUBIC)))


def _thin_out(image: Image.Image, max_pixels: int | None) -> Image.Image:
    """Keep every so many of a large image's pixels. Unlike filtering, that makes no full copy."""
    if max_pixels is None or image.width * image.height <= max_pixels:
        return image
    step = math.ceil(math.sqrt(image.width * image.height / max_pixels))
    image.load()  # Loading may turn a TIFF upright, and so change its size.
    size = math.ceil(image.width / step), math.ceil(image.height / step)
    return image.resize(size, Image.Resampling.NEAREST)


# Pillow starts to warn below our own limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
