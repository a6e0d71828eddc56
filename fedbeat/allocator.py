"""Keeping the C library and Python's garbage collector from wasting a run's time."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_KEPT_BLOCK = 32 * 2**20  # The most that glibc accepts.
MOST_KEPT = 2**30


@cache
def keep_freed_memory() -> None:
    """Left alone, glibc returns activations to the system after a step, and faults them in anew."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)
        libc.mallopt(M_TRIM_THRESHOLD, MOST_KEPT)


@contextmanager
def imports_uncollected() -> Iterator[None]:
    """A full collection walks the million objects that torch imports, and in a fork copies them."""
    is_first = not gc.get_freeze_count()  # The program may have frozen objects of its own.
    if is_first:
        gc.freeze()
    try:
        yield
    finally:
        if is_first:
            gc.unfreeze()
