"""What a coordinator may decide for a site, and what the sites must agree on."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

import fedbeat
from fedbeat.data.source import listed, natural_order
from fedbeat.errors import require
from fedbeat.settings import PATH_OPTIONS, class_path

# The options under `data` that are the same at every site. All others are a site's own affair.
SHARED_DATA_OPTIONS = (
    *("classes", "holdout", "client_test_share", "augment", "text", "image_size", "finetune"),
    *("public_samples", "public_labels", "shared_classes"),
)
# The coordinator's options under `trainer` that a site follows.
SHARED_TRAINER_OPTIONS = ("precision", "compress", "top_share", "personal", "steps", "clip")
SIMULATED = ("noise", "split", "samples_per_client", "test_share", "public_share")
# Text that a site accepts from the coordinator. With no dot or slash, it is no module or path.
WORD = re.compile(r"[\w -]*")


def agreed_classes(
    held: Mapping[str, Sequence[str]], wanted: Sequence[int | str] | None
) -> list[str]:
    """A site may lack classes. One that it alone has is a mistake, unless it is wanted."""
    holders = Counter(name for own in held.values() for name in set(own))
    first = next(iter(held.values()))
    alike = all(list(own) == list(first) for own in held.values())
    known = list(first) if alike else sorted(holders, key=natural_order)
    if wanted:
        unknown = [each for each in wanted if each not in known and each not in range(len(known))]
        require(not unknown, f"No site has the classes {unknown}.")
        return list(dict.fromkeys(known[c] if isinstance(c, int) else c for c in wanted))
    lone = {site: [name for name in own if holders[name] == 1] for site, own in held.items()}
    findings = [
        f"only site {s} has {listed(map(repr, own), len(own))}" for s, own in lone.items() if own
    ]
    require(
        alike or not findings,
        f"The sites disagree on the classes: {'; '.join(findings)}. Correct the labels, or give "
        "the coordinator the list of classes as --data.classes.",
    )
    require(len(known) > 1, f"A classifier needs two classes, and the sites have only {known}.")
    return known


def counted_classes(holders: Mapping[str, int]) -> list[str]:
    """The same from how many sites have each class, which is all that a secure sum tells."""
    lone = [name for name, count in holders.items() if count == 1]
    require(
        not lone,
        f"Only one site has {listed(map(repr, lone), len(lone))}. Correct the labels, or give the "
        "coordinator the list of classes as --data.classes.",
    )
    require(len(holders) > 1, f"A classifier needs two classes, and there is only {[*holders]}.")
    return sorted(holders, key=natural_order)


def require_trusted(options: Any, allowed: Collection[str]) -> None:
    """Refuse a coordinator's options that name any class or file which this site did not allow.

    Allowed anyway are fedbeat's own classes, and torch's optimisers and losses.
    """
    known = {*allowed, *_built_in()}
    for key, text in _texts(options):
        is_name = key == "class_path" or key in (*PATH_OPTIONS, "pretrained")
        require(
            text in known or key == "name" or (WORD.fullmatch(text) and not is_name),
            f"The coordinator asks for '{text}', which this site does not allow. If you trust "
            f"it, join with --allow {text}.",
        )


def mentioned(options: Any) -> set[str]:
    return {text for _, text in _texts(options)}


def _texts(options: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Every string, keys included, with the key that it stands under."""
    if isinstance(options, str):
        yield key, options
    elif isinstance(options, Mapping):
        for name, value in options.items():
            yield from (("", name), *_texts(value, name))
    elif isinstance(options, list):
        for value in options:
            yield from _texts(value, key)


def _built_in() -> set[str]:
    ours = [getattr(fedbeat, name) for name in fedbeat.__all__ if name[0].isupper()]
    buildable = (torch.nn.Module, fedbeat.Method)
    losses = [each for name, each in vars(torch.nn).items() if name.endswith("Loss")]
    optimizers = [name for name in torch.optim.__all__ if name[0].isupper()]
    return {
        *(class_path(each) for each in (*ours, *losses) if issubclass(each, buildable)),
        *(f"torch.nn.{each.__name__}" for each in losses),
        *(f"torch.optim.{name}" for name in optimizers),
    }
