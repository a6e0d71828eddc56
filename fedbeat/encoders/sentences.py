"""The prompt, the pooling and the last layers of a model in the format of sentence-transformers."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from fedbeat.encoders.hub import find_file, guard_loading, is_presence_unknown

log = logging.getLogger(__name__)


def _weighted_mean(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1)


def _positions(mask: Tensor) -> Tensor:
    """Return the tokens' positions [N, L, 1], counted from 1."""
    return torch.ones_like(mask).cumsum(1)


def _state_at(states: Tensor, scores: Tensor) -> Tensor:
    """Return the state of the token that has the highest score."""
    index = scores.argmax(1, keepdim=True).expand(-1, 1, states.shape[2])
    return states.gather(1, index)[:, 0]


# A pooling maps the tokens' states [N, L, F] and a mask of ones and zeros [N, L, 1] to [N, F].
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: _state_at(states, mask / _positions(mask)),
    "max": lambda states, mask: states.masked_fill(mask == 0, -1e9).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda states, mask: _weighted_mean(states, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: _weighted_mean(states, mask * _positions(mask)),
    "lasttoken": lambda states, mask: _state_at(states, mask * _positions(mask)),
}
# Most published models name their pooling by these flags.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class SentenceSettings:
    """How a text becomes one vector. The defaults are for a model that does not say.

    Args:
        prompt: The text to put before every input.
        lower_case: Whether the text is lower-cased before it is tokenised.
        max_tokens: The number of tokens after which a text is cut.
        poolings: Keys of `POOLINGS`. Their results are concatenated.
        pools_prompt: Whether the prompt's tokens take part in pooling.
        layers: The kind and the subfolder of each layer that follows the pooling.
    """

    prompt: str = ""
    lower_case: bool = False
    max_tokens: int | None = None
    poolings: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    layers: tuple[tuple[str, str], ...] = ()


class Normalize(nn.Module):
    """Scales vectors [N, F] to a length of one."""

    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=1)


def is_sentence_model(name: str) -> bool:
    """Return whether the model's files say how to pool its tokens."""
    with guard_loading(name):
        if is_presence_unknown(name, "modules.json"):
            log.warning(
                "Without the Hub, there is no telling whether %s has a pooling of its own. This "
                "run takes the mean of its tokens.",
                name,
            )
        return any(kind == "Pooling" for kind, _ in _read_modules(name))


@cache
def read_settings(name: str) -> SentenceSettings:
    """Read a sentence model's settings from its files."""
    modules = _read_modules(name)
    if [kind for kind, _ in modules[:2]] != ["Transformer", "Pooling"]:
        raise _unsupported_error(" and ".join(kind for kind, _ in modules))
    _, pooling_folder = modules[1]
    pooling = _read_json(name, f"{pooling_folder}/config.json")
    if not pooling:
        raise FileNotFoundError(f"{pooling_folder}/config.json is missing.")
    flagged = [mode for flag, mode in POOLING_FLAGS.items() if pooling.get(flag)]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if unknown := set(modes) - POOLINGS.keys():
        raise _unsupported_error(f"the pooling {unknown.pop()}")
    transformer = _read_json(name, "sentence_bert_config.json")
    prompts = _read_json(name, "config_sentence_transformers.json")
    return SentenceSettings(
        prompt=prompts.get("prompts", {}).get(prompts.get("default_prompt_name")) or "",
        lower_case=transformer.get("do_lower_case", False),
        max_tokens=transformer.get("max_seq_length"),
        poolings=modes,
        pools_prompt=pooling.get("include_prompt", True),
        layers=tuple(modules[2:]),
    )


def load_layer(name: str, kind: str, folder: str) -> nn.Module:
    """Load one of `SentenceSettings.layers`, which takes and gives vectors [N, F]."""
    if kind in ("Normalize", "Dropout"):
        return Normalize() if kind == "Normalize" else nn.Identity()
    config = _read_json(name, f"{folder}/config.json")
    layer: nn.Module
    if kind == "LayerNorm":
        layer, activation = nn.LayerNorm(config["dimension"]), "Identity"
    elif kind == "Dense" and not config.get("use_residual"):
        layer = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    else:
        raise _unsupported_error(f"the layer {folder}")
    if activation not in (*nn.modules.activation.__all__, "Identity"):
        raise _unsupported_error(f"the activation {activation}")
    if (weights := find_file(name, f"{folder}/model.safetensors")) is None:
        raise _unsupported_error(f"a layer {folder} without safetensors")
    # The stored keys have a prefix, as in `linear.weight`.
    state = {key.partition(".")[2]: tensor for key, tensor in load_file(weights).items()}
    layer.load_state_dict(state)
    return nn.Sequential(layer, getattr(nn, activation)())


def _read_modules(name: str) -> list[tuple[str, str]]:
    """Return the kind and the subfolder of each of the model's steps."""
    modules = _read_json(name, "modules.json")
    return [(module["type"].rpartition(".")[2], module["path"]) for module in modules]


def _read_json(name: str, file: str) -> Any:
    """Return the content of one of the model's JSON files, or an empty dict if it is absent."""
    path = find_file(name, file)
    return json.loads(path.read_bytes()) if path else {}


def _unsupported_error(part: str) -> ValueError:
    return ValueError(
        f"it has {part}, which fedbeat cannot run. To use the mean of its tokens instead, give a "
        "copy of its folder without modules.json."
    )
