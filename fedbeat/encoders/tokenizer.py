"""A pretrained model's own tokenizer."""

import os
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import torch

from fedbeat.encoders.hub import from_pretrained, guard_loading, split_revision
from fedbeat.encoders.sentences import SentenceSettings, read_settings

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads do not survive a fork.


class PretrainedTokenizer:
    """Turns a text into the model's token ids, with its prompt and its special tokens.

    Args:
        name: The model.
        as_sentence_model: Whether the model's `SentenceSettings` apply.
        max_tokens: Texts are cut here, or sooner if the model takes fewer tokens.
    """

    def __init__(self, name: str, as_sentence_model: bool, max_tokens: int) -> None:
        self._name = name
        with guard_loading(name):
            self.settings = read_settings(name) if as_sentence_model else SentenceSettings()
            self._tokenizer = from_pretrained("AutoTokenizer", name)
            if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
                raise FileNotFoundError("the files of its tokenizer are missing.")
            model_limit = self.settings.max_tokens or self._tokenizer.model_max_length
            self.max_tokens = min(max_tokens, model_limit, _count_positions(name) or max_tokens)

    def __len__(self) -> int:
        return len(self._tokenizer)

    def encode(self, text: str) -> list[int]:
        text = self.settings.prompt + text
        text = text.lower() if self.settings.lower_case else text
        return self._tokenizer.encode(text, truncation=True, max_length=self.max_tokens)

    def count_prompt_tokens(self) -> int:
        """Return how many tokens stand before the text itself, if there is a prompt."""
        ids = self.encode("") if self.settings.prompt else []
        has_end_token = bool(ids) and ids[-1] in self._tokenizer.all_special_ids
        return len(ids) - 1 if has_end_token else len(ids)

    def as_json(self) -> str | None:
        """Return the tokenizer in the format of `tokenizers`, unless it is written in Python."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return None
        backend = deepcopy(self._tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.enable_truncation(self.max_tokens, direction=self._tokenizer.truncation_side)
        return backend.to_str()

    def describe_steps(self) -> dict[str, Any]:
        """Return the instructions by which another program gets the same ids, for an export."""
        encode = (
            "`tokenizers.Tokenizer.from_file(tokenizer_file)`, which adds special tokens, cuts "
            "long texts and does not pad"
            if hasattr(self._tokenizer, "backend_tokenizer")
            else "`transformers.AutoTokenizer.from_pretrained(tokenizer, revision=revision)"
            ".encode(text, truncation=True, max_length=max_tokens)`"
        )
        prompt = "Put `prompt` before each text. " if self.settings.prompt else ""
        lower_case = "Lower the case. " if self.settings.lower_case else ""
        model, revision = split_revision(self._name)
        return {
            "steps": f"{prompt}{lower_case}Encode each text with {encode}. Add 1 to every id, and "
            "only then pad on the right with 0.",
            "prompt": self.settings.prompt,
            "tokenizer": Path(model).name if Path(model).is_absolute() else model,
            "revision": revision,
            "max_tokens": self.max_tokens,
        }


pretrained_tokenizer = cache(PretrainedTokenizer)


def _count_positions(name: str) -> int | None:
    """Return how many positions a model like BERT has learnt, which its tokenizer may not know."""
    from transformers import AutoModel

    config = from_pretrained("AutoConfig", name)
    with torch.device("meta"), torch.random.fork_rng([]):
        model = AutoModel.from_config(config, trust_remote_code=False)
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    if not isinstance(table, torch.nn.Embedding):
        return None
    # RoBERTa and its like count positions from after the padding's id.
    return table.num_embeddings - (0 if table.padding_idx is None else table.padding_idx + 1)
