"""Pretrained models from timm and Hugging Face, as modules from an input to one vector."""

import inspect
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedbeat.errors import UserError
from fedbeat.extras import install_command

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads do not survive a fork.


class ImageEncoder(nn.Module):
    """From images [N, 1 or 3, H, W] between 0 and 1, of any size, to features [N, F].

    Args:
        name: A model of timm or Hugging Face, or the folder of one.
        size: The side of the square that images are stretched to. By default the model's own.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, size: int | None = None) -> None:
        super().__init__()
        with _loading(name):
            self.model, own_size, *scaling = (_timm if _is_timm(name) else _vision)(name, size)
        self.size = size or own_size
        for key, values in zip(("mean", "deviation"), scaling, strict=True):
            self.register_buffer(key, torch.tensor(values).view(-1, 1, 1), persistent=False)
        takes = inspect.signature(self.model.forward).parameters
        self._options = dict.fromkeys(takes.keys() & {"interpolate_pos_encoding"}, True)
        with _loading(name, f"images of {self.size} pixels"):
            _try(self, torch.zeros(1, 3, self.size, self.size))

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != (self.size, self.size):
            images = nn.functional.interpolate(images, self.size, mode="bicubic")
        options = {**self._options, **self._patch_order(images)}
        output = self.model((images - self.mean) / self.deviation, **options)
        if isinstance(output, Tensor):
            return output
        states = output.last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        return torch.cat([states[:, 0], states.mean(1)], 1)  # The class token, and all patches.

    def _patch_order(self, images: Tensor) -> dict[str, Tensor]:
        """A masked autoencoder shuffles its patches, even in eval mode, unless given an order."""
        config = getattr(self.model, "config", None)
        if config is None or config.model_type != "vit_mae":
            return {}
        order = torch.arange((self.size // config.patch_size) ** 2, device=images.device)
        return {"noise": order.float().expand(images.shape[0], -1)}


class TextEncoder(nn.Module):
    """From token ids [N, L] to the mean of their last states, [N, F].

    The ids are those of the model's tokenizer plus one, so that 0 can be the padding.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        with _loading(name):
            model = _automodel(name)
            model = getattr(model, "text_model", model)  # CLIP has a tower for images too.
            self.model = model.get_encoder() if model.config.is_encoder_decoder else model
            _try(self, torch.ones(1, 2, dtype=torch.long))

    def forward(self, tokens: Tensor) -> Tensor:
        mask = (tokens > 0).long()
        states = self.model(input_ids=tokens - mask, attention_mask=mask).last_hidden_state
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@cache
def frozen_encoder(name: str, is_text: bool, size: int | None) -> ImageEncoder | TextEncoder:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)  # For layers that the stored weights lack, such as a pooler.
        encoder = TextEncoder(name) if is_text else ImageEncoder(name, size)
    return encoder.eval().requires_grad_(False)


@cache
def pretrained_tokenizer(name: str) -> Any:
    with _loading(name):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(located(name), trust_remote_code=False)


def _try(encoder: nn.Module, example: Tensor) -> None:
    modes = {part: part.training for part in encoder.modules()}
    with torch.no_grad():
        if not encoder.eval()(example).allclose(encoder(example), atol=1e-5):
            raise ValueError("it gives other features each time.")
    for part, mode in modes.items():
        part.training = mode


@contextmanager
def _loading(name: str, purpose: str = "this kind of input") -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(
            f"The encoder {name} needs {error.name}: {install_command('encoders')}"
        ) from error
    except Exception as error:  # Two libraries and a hub, each with errors of its own.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot load the encoder {name} for {purpose}: {reason}") from error


def located(name: str) -> str:
    """A folder's absolute path, or else the name as it is."""
    return str(path.absolute()) if (path := Path(name).expanduser()).is_dir() else name


def _is_timm(name: str) -> bool:
    if (config := Path(located(name)) / "config.json").is_file():
        return "pretrained_cfg" in json.loads(config.read_bytes())
    return name.startswith("timm/") or "/" not in name


def _timm(name: str, size: int | None) -> tuple[nn.Module, int, list[float], list[float]]:
    import timm

    is_folder = Path(located(name)).is_dir()
    source = (
        f"local-dir:{located(name)}" if is_folder else f"hf-hub:{name}" if "/" in name else name
    )
    model = timm.create_model(source, pretrained=True, num_classes=0)
    if size and hasattr(model, "set_input_size"):
        model.set_input_size((size, size))  # type: ignore[operator]
    config = timm.data.resolve_model_data_config(model)
    model.to(memory_format=torch.channels_last)
    return model, config["input_size"][-1], config["mean"], config["std"]


def _vision(name: str, size: int | None) -> tuple[nn.Module, int, list[float], list[float]]:
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(located(name), trust_remote_code=False)
    sides = dict(getattr(processor, "crop_size", None) or processor.size)
    model = _automodel(name)
    if model.config.model_type == "vit_mae":
        model.config.mask_ratio = 0.0
    side = sides.get("height") or sides["shortest_edge"]
    return getattr(model, "vision_model", model), side, processor.image_mean, processor.image_std


def _automodel(name: str) -> Any:
    """Safetensors only, and none of the repository's own code."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModel.from_pretrained(
        located(name), use_safetensors=True, trust_remote_code=False, dtype=torch.float32
    )
