"""Keeping the C library from returning memory that the next batch needs again."""

import ctypes
import platform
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
