"""Find a model's files: in a folder, on the Hugging Face Hub, or in the Hub's local cache.

A model's name is a folder, a repository such as `owner/model`, or a bare name of timm. The last two
may end in `@revision`.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from fedbeat.errors import UserError, require
from fedbeat.extras import install_command

log = logging.getLogger(__name__)


@contextmanager
def guard_loading(name: str, purpose: str = "this kind of input") -> Iterator[None]:
    """Turn any failure to load a model into a `UserError`. If the Hub is down, use its cache."""
    is_missing_folder = Path(name).is_absolute() and not _is_folder(name)
    require(not is_missing_folder, f"There is no folder {name}, which should hold the encoder.")
    outage = None
    try:
        from huggingface_hub import constants

        was_offline = constants.HF_HUB_OFFLINE
        outage = None if was_offline or _is_folder(name) else _hub_outage()
        # Left online, the libraries would retry for half a minute on each file that they look for.
        constants.HF_HUB_OFFLINE = was_offline or bool(outage)
        try:
            yield
        finally:
            constants.HF_HUB_OFFLINE = was_offline
    except UserError:
        raise
    except ModuleNotFoundError as error:
        raise UserError(
            f"The encoder {name} needs {error.name}: {install_command('encoders')}"
        ) from error
    except Exception as error:  # timm, transformers and the Hub raise many kinds of error.
        reason = str(error).strip().partition("\n")[0]
        if outage and isinstance(error, OSError):
            reason = (
                f"it is not in the cache, and {outage}. Download it on another machine, and give "
                "its folder as --data.encoder."
            )
        raise UserError(f"Cannot load the encoder {name} for {purpose}: {reason}") from error


def resolve_model_name(name: str) -> str:
    """Return a name that always means the same model: an absolute path, or `name@commit`."""
    if _is_folder(name):
        return str(Path(name).expanduser().absolute())
    with guard_loading(name):
        from huggingface_hub import hf_hub_download

        model, revision = split_revision(name)
        if not (repository := find_repository(model)):
            return name
        # Ask for a file that loading needs anyway, so that any earlier download has it.
        file = "config.json" if repository == model else "model.safetensors"
        cached_path = Path(hf_hub_download(repository, file, revision=revision))
        return f"{model}@{cached_path.parent.name}"  # The cache has a folder for each commit.


def split_revision(name: str) -> tuple[str, str | None]:
    """Return the folder or the model that a name stands for, and its revision if it has one."""
    if _is_folder(name):
        return resolve_model_name(name), None
    model, _, revision = name.partition("@")
    return model, revision or None


def find_repository(model: str) -> str | None:
    """Return the Hub's repository for a model. A few bare names of timm have none."""
    if "/" in model:
        return model
    import timm

    config = timm.models.get_pretrained_cfg(model)
    return config.hf_hub_id if config and not config.hf_hub_filename else None


def find_file(name: str, file: str) -> Path | None:
    """Return one file of a model, downloaded if need be, or None if there is no such file.

    Offline, a file that is not in the cache counts as absent.
    """
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    model, revision = split_revision(name)
    if _is_folder(name):
        path = Path(model, file)
        return path if path.is_file() else None
    if cached := try_to_load_from_cache(model, file, revision=revision):
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(model, file, revision=revision))
    except errors.EntryNotFoundError as error:
        # From a mirror, the HTTP error is the cause of this error.
        response = getattr(error.__cause__ or error, "response", None)
        if constants.HF_HUB_OFFLINE or (response is not None and response.status_code == 404):
            return None
        raise


def is_presence_unknown(name: str, file: str) -> bool:
    """Return whether the Hub is offline and its cache cannot tell if the model has this file."""
    from huggingface_hub import constants, try_to_load_from_cache

    model, revision = split_revision(name)
    if _is_folder(name) or not constants.HF_HUB_OFFLINE:
        return False
    return try_to_load_from_cache(model, file, revision=revision) is None


def from_pretrained(class_name: str, name: str, **options: Any) -> Any:
    """Load a class of transformers, such as `AutoTokenizer`. No code of the repository is run."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, revision = split_revision(name)
    return getattr(transformers, class_name).from_pretrained(
        model, revision=revision, trust_remote_code=False, **options
    )


def load_tower(name: str, tower: str) -> tuple[Any, set[str]]:
    """Load a model of transformers from safetensors, for texts or for images.

    Args:
        tower: `text_model` or `vision_model`: the part to take of a model that has both, as CLIP.

    Returns:
        The model, and the names of its tensors that no file holds, such as a random pooler.
    """
    full_model, info = from_pretrained(
        "AutoModel", name, use_safetensors=True, dtype=torch.float32, output_loading_info=True
    )
    model = getattr(full_model, tower, full_model)
    if tower == "text_model" and model.config.is_encoder_decoder:
        model = model.get_encoder()
    tensors = full_model.state_dict(keep_vars=True)
    loaded = {id(tensor) for key, tensor in tensors.items() if key not in info["missing_keys"]}
    return model, computed_tensor_names(model, loaded)


def computed_tensor_names(model: torch.nn.Module, loaded_ids: set[int]) -> set[str]:
    """Return the names of the float parameters and buffers whose `id` is not in `loaded_ids`."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {
        key
        for key, tensor in tensors
        if tensor.is_floating_point() and id(tensor) not in loaded_ids
    }


def _is_folder(name: str) -> bool:
    return Path(name).expanduser().is_dir()


@cache
def _hub_outage() -> str | None:
    """Return why the Hub cannot be reached, or None if it answers. The result is cached."""
    from huggingface_hub import constants, get_session

    try:
        get_session().head(constants.ENDPOINT, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # The Hub's HTTP library differs between its versions.
        outage = f"the Hugging Face Hub cannot be reached ({error})"
        log.info("Only cached models are used, since %s.", outage)
        return outage
    return None
