"""Encoders that are not trained further, and the hashes that identify their weights."""

import hashlib
from functools import cache

import torch

from fedbeat.encoders.images import ImageEncoder
from fedbeat.encoders.sentences import SentenceSettings
from fedbeat.encoders.texts import TextEncoder

DIGEST_VERSION = 2


@cache
def frozen_encoder(
    name: str, is_text: bool, size: int | None, as_sentence_model: bool
) -> ImageEncoder | TextEncoder:
    """Load an encoder in eval mode and without gradients, once for each process."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)  # For layers that the stored weights lack, such as a pooler.
        encoder = TextEncoder(name, as_sentence_model) if is_text else ImageEncoder(name, size)
    return encoder.eval().requires_grad_(False)


@cache
def weights_digest(encoder: ImageEncoder | TextEncoder, version: int = DIGEST_VERSION) -> str:
    """Return a hash of what was read from the model's files, which is the same on any machine.

    Version 1 also covers the tensors that were computed while loading. Their last digits depend
    on the processor.
    """
    skipped = {f"model.{name}" for name in encoder.computed} if version > 1 else set()
    digest = hashlib.sha256()
    for name, tensor in (*encoder.named_parameters(), *encoder.named_buffers()):
        if name not in skipped:
            digest.update(tensor.cpu().numpy().tobytes())
    if isinstance(encoder, TextEncoder) and encoder.settings != SentenceSettings():
        digest.update(repr(list(vars(encoder.settings).values())).encode())
    return digest.hexdigest()[:24]
