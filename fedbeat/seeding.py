"""Seeds that derive from keys such as (seed, stage, round, client), never from earlier draws."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# Backends such as `torch.mps`. CUDA is not listed, since torch can tell whether CUDA is in use.
_GPU_BACKENDS: set[Any] = set()


def derive_seed(*keys: str | int) -> int:
    """Return a 63-bit seed that depends only on the keys, on any platform and in any process."""
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def generator(*keys: str | int) -> torch.Generator:
    """Return a torch generator on the CPU, seeded by the keys."""
    return torch.Generator().manual_seed(derive_seed(*keys))


def numpy_generator(*keys: str | int) -> np.random.Generator:
    """Return a NumPy generator, seeded by the keys."""
    return np.random.default_rng(derive_seed(*keys))


def register_device(device: torch.device) -> None:
    """Make `seeded` cover this device if it is Apple's GPU, whose use torch does not report."""
    if device.type == "mps":
        _GPU_BACKENDS.add(torch.mps)


@contextmanager
def seeded_everywhere(*keys: str | int) -> Iterator[None]:
    """Seed Python's and NumPy's global generators too, for a user's code that may draw from any."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(derive_seed(*keys))
    np.random.seed(derive_seed(*keys) % 2**32)
    try:
        with seeded(*keys):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def seeded(*keys: str | int) -> Iterator[None]:
    """Seed torch's global generators for one block, as dropout and initialisers draw from them."""
    gpus = list(_GPU_BACKENDS)
    if torch.cuda.is_initialized():
        gpus.append(torch.cuda)
    cpu_state = torch.get_rng_state()
    gpu_states = [gpu.get_rng_state() for gpu in gpus]
    seed = derive_seed(*keys)
    torch.default_generator.manual_seed(seed)
    for gpu in gpus:
        gpu.manual_seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(cpu_state)
        for gpu, state in zip(gpus, gpu_states, strict=True):
            gpu.set_rng_state(state)
