"""A pretrained model that turns images into vectors."""

import inspect
import json
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedbeat.encoders.checks import require_repeatable
from fedbeat.encoders.hub import (
    computed_tensor_names,
    find_repository,
    from_pretrained,
    guard_loading,
    load_tower,
    split_revision,
)


class ImageEncoder(nn.Module):
    """Maps images [N, 1 or 3, H, W] of any size, with values from 0 to 1, to features [N, F].

    Args:
        name: A model of timm or Hugging Face, or the folder of one.
        size: The side of the square that images are stretched to. By default the model's own.

    Attributes:
        computed: The names of the tensors of `model` that were made here, and not read from a file.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, size: int | None = None) -> None:
        super().__init__()
        with guard_loading(name):
            loaded = _load_timm(name, size) if _is_timm(name) else _load_transformers(name)
        self.model = loaded.model
        self.computed = loaded.computed
        self.size = size or loaded.size
        for key, values in {"mean": loaded.mean, "deviation": loaded.deviation}.items():
            self.register_buffer(key, torch.tensor(values).view(-1, 1, 1), persistent=False)
        self._options = {}
        if "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters:
            self._options["interpolate_pos_encoding"] = True
        with guard_loading(name, f"images of {self.size} pixels"):
            require_repeatable(self, torch.zeros(1, 3, self.size, self.size))

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != (self.size, self.size):
            images = nn.functional.interpolate(images, self.size, mode="bicubic")
        options = {**self._options, **self._patch_order(images)}
        output = self.model((images - self.mean) / self.deviation, **options)
        if isinstance(output, Tensor):
            return output
        states = output.last_hidden_state
        if states.ndim == 4:  # A convolutional network's feature maps.
            return states.mean((2, 3))
        return torch.cat([states[:, 0], states.mean(1)], 1)  # The class token, and all patches.

    def _patch_order(self, images: Tensor) -> dict[str, Tensor]:
        """Return the argument that stops a masked autoencoder from shuffling its patches."""
        config = getattr(self.model, "config", None)
        if config is None or config.model_type != "vit_mae":
            return {}
        order = torch.arange((self.size // config.patch_size) ** 2, device=images.device)
        return {"noise": order.float().expand(images.shape[0], -1)}


class _ImageModel(NamedTuple):
    """A model, with the size and the normalisation of the images that it was trained on."""

    model: nn.Module
    computed: set[str]
    size: int
    mean: list[float]
    deviation: list[float]


def _is_timm(name: str) -> bool:
    model, _ = split_revision(name)
    if (config := Path(model) / "config.json").is_file():
        return "pretrained_cfg" in json.loads(config.read_bytes())
    return model.startswith("timm/") or "/" not in model


def _load_timm(name: str, size: int | None) -> _ImageModel:
    import timm

    source, revision = split_revision(name)
    overlay = None
    if Path(source).is_dir():
        source = f"local-dir:{source}"
    elif "/" in source:
        source = f"hf-hub:{name}"
    elif revision:
        overlay = {"hf_hub_id": f"{find_repository(source)}@{revision}"}
    model = timm.create_model(
        source, pretrained=True, num_classes=0, pretrained_cfg_overlay=overlay
    )
    loaded_tensors = model.state_dict(keep_vars=True)
    if size and hasattr(model, "set_input_size"):  # This interpolates new position embeddings.
        model.set_input_size((size, size))  # type: ignore[operator]
    computed = computed_tensor_names(model, set(map(id, loaded_tensors.values())))
    config = timm.data.resolve_model_data_config(model)
    model.to(memory_format=torch.channels_last)
    return _ImageModel(model, computed, config["input_size"][-1], config["mean"], config["std"])


def _load_transformers(name: str) -> _ImageModel:
    processor = from_pretrained("AutoImageProcessor", name)
    sides = dict(getattr(processor, "crop_size", None) or processor.size)
    model, computed = load_tower(name, "vision_model")
    if model.config.model_type == "vit_mae":
        model.config.mask_ratio = 0.0
    side = sides.get("height") or sides["shortest_edge"]
    return _ImageModel(model, computed, side, processor.image_mean, processor.image_std)
