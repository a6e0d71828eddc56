"""The kinds of outcome by name, and the plain form in which a run stores and sends a target."""

from collections.abc import Mapping
from typing import Any

from fedbeat.targets.classes import Classes
from fedbeat.targets.labels import Labels
from fedbeat.targets.number import Number
from fedbeat.targets.survival import Survival
from fedbeat.targets.target import Target

KINDS: dict[str, type[Target]] = {
    target.kind: target for target in (Classes, Number, Survival, Labels)
}


def target_to_plain(target: Target) -> dict[str, Any]:
    """Return the target's kind and fields, which JSON can hold."""
    names = target.__dataclass_fields__  # type: ignore[attr-defined]
    return {"kind": target.kind, **{name: getattr(target, name) for name in names}}


def target_from_plain(content: Mapping[str, Any]) -> Target:
    """Build the target that `target_to_plain` was given."""
    fields = dict(content)
    return KINDS[fields.pop("kind")](**fields)
