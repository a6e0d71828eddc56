"""Keeping the C library from returning memory that the next batch needs again."""

import ctypes
import platform
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MAX_BLOCK_BYTES = 32 * 2**20  # The most that glibc accepts.
MAX_KEPT_BYTES = 2**30


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning activations to the system, only to fault them in the next step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, MAX_BLOCK_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, MAX_KEPT_BYTES)
