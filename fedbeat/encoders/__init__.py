"""Pretrained models from timm and Hugging Face, as modules from an input to one vector."""

from fedbeat.encoders.hub import resolve_model_name
from fedbeat.encoders.images import ImageEncoder
from fedbeat.encoders.texts import TextEncoder

__all__ = ["ImageEncoder", "TextEncoder", "resolve_model_name"]
