"""Randomness by name: a draw depends on what it is for, never on what was drawn before it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*keys: str | int) -> int:
    """A 63-bit seed that depends on the keys alone, on every platform and in every process."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()) >> 1


def generator(*keys: str | int) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*keys))


def numpy_generator(*keys: str | int) -> np.random.Generator:
    return np.random.default_rng(derive(*keys))


@contextmanager
def seeded(*keys: str | int) -> Iterator[None]:
    """Seed torch's global generators, which dropout and initialisers use, and restore them."""
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    states = [each.get_state() for each in generators]
    for each in generators:
        each.manual_seed(derive(*keys))
    try:
        yield
    finally:
        for each, state in zip(generators, states, strict=True):
            each.set_state(state)
