"""What a coordinator may decide for a site: which options, and which classes and files."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

import fedbeat
from fedbeat.blueprint import Blueprint
from fedbeat.settings import PATH_OPTIONS, class_path
from fedbeat.sites.consent import object_unless

# The options under `data` that the coordinator sets for every site. A site sets all others.
SHARED_DATA_OPTIONS = (
    *("classes", "holdout", "client_test_share", "augment", "text", "image_size", "finetune"),
    *("public_samples", "public_labels", "shared_classes"),
)
# The coordinator's options under `trainer` that a site follows.
SHARED_TRAINER_OPTIONS = ("precision", "compress", "top_share", "personal", "steps", "clip")
# Text that a site accepts from the coordinator. With no dot or slash, it is no module or path.
PLAIN_WORDS = re.compile(r"[\w -]*")

# A class and its arguments, as a config holds them: `class_path` and `init_args`.
ClassSpec = Mapping[str, Any]


def choose_method_and_network(
    method: ClassSpec,
    network: ClassSpec | None,
    site_config: Mapping[str, Any],
    allowed: Collection[str],
) -> tuple[ClassSpec, ClassSpec | None]:
    """Return the coordinator's method and network, once the site has checked them.

    In a method with `personal_options`, such as FedMD, networks never leave their sites. There
    the `method` and `network` of the site's config replace the coordinator's choice of network.
    """
    method_path, arguments = method["class_path"], dict(method["init_args"])
    require_trusted({"class_path": method_path}, allowed)
    personal_options = getattr(Blueprint(method_path).target, "personal_options", None)
    if personal_options is not None:
        site_method = site_config["method"]
        site_arguments = {}
        if site_method["class_path"] == method_path:
            site_arguments = {name: site_method["init_args"][name] for name in personal_options}
        if site_config["network"] or any(site_arguments.values()):
            for name in personal_options:
                arguments.pop(name, None)
            arguments |= {name: value for name, value in site_arguments.items() if value}
            network = site_config["network"] or network
    method = {"class_path": method_path, "init_args": arguments}
    require_trusted([method, network], allowed)
    return method, network


def require_trusted(options: Any, allowed: Collection[str]) -> None:
    """Object to a coordinator's options that name a class or file which the site did not allow.

    fedbeat's own classes, and torch's optimisers and losses, are always allowed.
    """
    trusted = {*allowed, *_built_in_class_paths()}
    for key, text in _walk_strings(options):
        names_code_or_file = key in ("class_path", "pretrained", *PATH_OPTIONS)
        is_harmless = key == "name" or (PLAIN_WORDS.fullmatch(text) and not names_code_or_file)
        object_unless(
            text in trusted or is_harmless,
            f"The coordinator asks for '{text}', which this site does not allow. If you trust "
            f"it, join with --allow {text}.",
        )


def strings_in(options: Any) -> set[str]:
    return {text for _, text in _walk_strings(options)}


def _walk_strings(options: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield every string in nested options, keys included, after the key that it stands under."""
    if isinstance(options, str):
        yield key, options
    elif isinstance(options, Mapping):
        for name, value in options.items():
            yield "", name
            yield from _walk_strings(value, name)
    elif isinstance(options, list):
        for value in options:
            yield from _walk_strings(value, key)


def _built_in_class_paths() -> set[str]:
    public = [getattr(fedbeat, name) for name in fedbeat.__all__ if name[0].isupper()]
    buildable = (torch.nn.Module, fedbeat.Method)
    losses = [loss for name, loss in vars(torch.nn).items() if name.endswith("Loss")]
    optimizers = [name for name in torch.optim.__all__ if name[0].isupper()]
    return {
        *(class_path(cls) for cls in (*public, *losses) if issubclass(cls, buildable)),
        *(f"torch.nn.{loss.__name__}" for loss in losses),
        *(f"torch.optim.{name}" for name in optimizers),
        *(class_path(getattr(torch.optim, name)) for name in optimizers),  # As checkpoints have it.
    }
