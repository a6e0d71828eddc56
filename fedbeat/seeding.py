"""Randomness by name: a draw depends on what it is for, never on what was drawn before it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_GPUS_IN_USE: set[Any] = set()


def derive(*keys: str | int) -> int:
    """A 63-bit seed that depends on the keys alone, on every platform and in every process."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()) >> 1


def generator(*keys: str | int) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*keys))


def numpy_generator(*keys: str | int) -> np.random.Generator:
    return np.random.default_rng(derive(*keys))


def also_seed(device: torch.device) -> None:
    """Have `seeded` cover Apple's GPU once a trainer uses it. Torch cannot be asked for that."""
    if device.type == "mps":
        _GPUS_IN_USE.add(torch.mps)


@contextmanager
def seeded(*keys: str | int) -> Iterator[None]:
    """Seed torch's global generators, which dropout and initialisers use, and restore them."""
    gpus = [*_GPUS_IN_USE, *[torch.cuda] * torch.cuda.is_initialized()]
    own, states = torch.get_rng_state(), [gpu.get_rng_state() for gpu in gpus]
    for each in (torch.default_generator, *gpus):
        each.manual_seed(derive(*keys))
    try:
        yield
    finally:
        torch.set_rng_state(own)
        for gpu, state in zip(gpus, states, strict=True):
            gpu.set_rng_state(state)
