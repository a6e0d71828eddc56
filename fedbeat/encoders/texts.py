"""A pretrained model that turns texts into vectors."""

import sys

import torch
from torch import Tensor, nn

from fedbeat.encoders.checks import require_repeatable
from fedbeat.encoders.hub import guard_loading, load_tower
from fedbeat.encoders.sentences import (
    POOLINGS,
    Normalize,
    SentenceSettings,
    load_layer,
    read_settings,
)
from fedbeat.encoders.tokenizer import pretrained_tokenizer


class TextEncoder(nn.Module):
    """Maps token ids [N, L] to features [N, F].

    The ids are those of the model's tokenizer plus one, so that 0 can be the padding.

    Args:
        name: A model of Hugging Face, or the folder of one.
        as_sentence_model: Pool as the model's `SentenceSettings` say. Otherwise the features are
            the mean of the tokens' last states.
        normalize: Whether to keep a sentence model's last layer if it scales vectors to length one.

    Attributes:
        computed: The names of the tensors of `model` that were made here, and not read from a file.
    """

    def __init__(self, name: str, as_sentence_model: bool = False, normalize: bool = True) -> None:
        super().__init__()
        with guard_loading(name):
            self.model, self.computed = load_tower(name, "text_model")
            self.settings = read_settings(name) if as_sentence_model else SentenceSettings()
            layers = [load_layer(name, kind, folder) for kind, folder in self.settings.layers]
            if not normalize and layers and isinstance(layers[-1], Normalize):
                del layers[-1]
            self.layers = nn.Sequential(*layers)
            self._unpooled_tokens = 0
            if not self.settings.pools_prompt:
                tokenizer = pretrained_tokenizer(name, True, sys.maxsize)
                self._unpooled_tokens = tokenizer.count_prompt_tokens()
            require_repeatable(self, torch.ones(1, 2, dtype=torch.long))

    def forward(self, tokens: Tensor) -> Tensor:
        mask = (tokens > 0).long()
        states = self.model(input_ids=tokens - mask, attention_mask=mask).last_hidden_state
        pooled_mask = (mask * (mask.cumsum(1) > self._unpooled_tokens))[..., None]
        vectors = [POOLINGS[mode](states, pooled_mask) for mode in self.settings.poolings]
        return self.layers(torch.cat(vectors, 1))
